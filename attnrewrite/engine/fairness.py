"""Divides a step's tokens among requests, so that a large one slows a small one only by a small factor."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_MEMORY = 64
"""For so many steps after a small request, more are expected. They would wait for a whole step that has begun."""


class Claim(NamedTuple):
    request: Hashable
    pending: int
    """The tokens that a job has yet to compute."""
    served: int
    """Grows with each token that it has been given."""


class Fairness:
    """A request that is alone gets all of a step. Beside small ones, it gets `share` tokens a step for each of them.

    A request is small if it decodes, or has little to read. A long prompt gains nothing from short steps. It takes its
    tokens in every second step, since a step that only decodes is much quicker.
    """

    def __init__(self, share: int) -> None:
        self.share = share
        self._crowded: dict[Hashable, int] = {}
        """The steps for which each request still counts as having a neighbour."""
        self._small: set[Hashable] = set()
        self._left: dict[Hashable, float] = {}
        """In tokens of a prompt. A decode counts twice, since it does not rest."""
        self._has_read = self._rests = False

    def divide(self, running: Sequence[Claim], waiting: Sequence[Claim], prompt_tokens: int) -> list[int]:
        """The tokens of each running job, oldest first. Those of prompts come to at most `prompt_tokens`."""
        self._small = {claim.request for claim in (*running, *waiting) if claim.pending <= self.share}
        self._crowded = {claim.request: self._crowded.get(claim.request, 0) - 1 for claim in running}
        self._left, self._rests, self._has_read = {}, self._has_read and bool(self._small), False
        sizes = [0] * len(running)

        def give(index: int, most: int) -> int:
            size = self.grant(running[index], min(running[index].pending - sizes[index], most))
            sizes[index] += size
            return size

        prompts = [index for index, claim in enumerate(running) if claim.pending > 1]
        if waiting:
            prompt_tokens -= min(self.share, prompt_tokens // 2)
        # The oldest job always advances. After it, the shortest prompts go first.
        if running and running[0].pending == 1:
            give(0, 1)
        elif running:
            prompt_tokens -= give(0, min(self.share, -(-prompt_tokens // 2)))
        for index in sorted(range(len(running)), key=lambda index: running[index].served):
            give(index, int(running[index].pending == 1))
        for index in sorted(prompts, key=lambda index: running[index].pending):
            prompt_tokens -= give(index, prompt_tokens)
        return sizes

    def grant(self, claim: Claim, wanted: int) -> int:
        """As many of these tokens as the job's request may still put into the step that was divided last."""
        request, cost = claim.request, 2 if claim.pending == 1 else 1
        if request not in self._left:
            if others := len(self._small) - (request in self._small):
                self._crowded[request] = _MEMORY
            self._left[request] = 2 * self.share * max(others, 1) if self._crowded.get(request, 0) > 0 else math.inf
        is_throttled = claim.pending > self.share and self._left[request] < math.inf
        size = 0 if is_throttled and self._rests else int(min(wanted, self._left[request] / cost))
        self._left[request] -= cost * size
        self._has_read |= is_throttled and size > 0
        return size
