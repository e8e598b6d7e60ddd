"""One cache for a talk whose earlier tokens can change from turn to turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from attnrewrite.cache.cache import Cache, CacheCheckpoint
from attnrewrite.cache.image_spans import ImageSpan, block_around
from attnrewrite.errors import InputError
from attnrewrite.hf.text import shared_start
from attnrewrite.ir.specs import FULL
from attnrewrite.model import CompiledModel, parts_of

_PROMPT_END = 32
"""How many of its last tokens a prompt may not share with the next one, such as those that open the reasoning."""
_MOST_READ_AGAIN = 256
"""A hybrid's cache cannot be cropped, so it reads again all that has come since its checkpoint."""


@dataclass(frozen=True)
class _Turn:
    """The cache and the checkpoint each hold a start of `prompt + said`, wherever a turn is interrupted."""

    prompt: list[int]
    said: list[int]
    surplus: int
    """How many more tokens the cache has seen than it stands for, since a part that it dropped was rewritten."""
    checkpoint: CacheCheckpoint
    """A ring that has gone round cannot be cropped, but it can go back here.

    As a rule it is where the prompt parts from the turn before, since a template's rewriting moves on with the talk.
    """

    def held(self, length: int) -> list[int]:
        """The tokens that a cache of this length stands for."""
        return (self.prompt + self.said)[: length - self.surplus] if length else []


class ChatCache:
    """Keeps what it can of the last turn's tokens for the next turn."""

    def __init__(self, fast: CompiledModel, cache: Cache | None = None, held: Sequence[int] = ()) -> None:
        """`cache` and `held` are what `settle` left, to go on from there."""
        self.fast = fast
        self.cache = fast.new_cache() if cache is None else cache
        self._begin_at(list(held))
        specs = [store.spec for store in parts_of(fast).layout.stores]
        self.sinks = max((spec.sinks for spec in specs), default=0)
        self.reach = max((spec.reach for spec in specs), default=FULL)
        self.has_states = bool(parts_of(fast).layout.mixers or parts_of(fast).layout.evictor)
        """Then what the cache holds depends on all earlier tokens, and cannot be cropped."""

    def turn_to(self, tokens: list[int], said: list[int], image_spans: Sequence[ImageSpan] = ()) -> int:
        """Makes the cache stand for a start of the prompt `tokens`, and returns the length of that.

        The caller feeds the rest, and adds each token of the reply to `said` before it feeds that.
        """
        prompt = _told_apart(tokens, image_spans)
        common = shared_start(self._held(), prompt[:-1])
        cached = self._go_back(prompt, common)
        self.turn = _Turn(prompt, said, self.cache.lengths[0] - cached, CacheCheckpoint(self.cache))
        settled = max(cached, common)
        # The window is about to drop that place, or going back there would cost too much.
        if len(prompt) - settled > min(self.reach, _MOST_READ_AGAIN if self.has_states else self.reach):
            settled = len(prompt) - min(_PROMPT_END, self.reach)
        if block := block_around(image_spans, settled):
            settled = max(cached, block.first)
        if cached < settled:
            ids = torch.tensor([tokens[cached:settled]], device=self.fast.device)
            self.fast(ids, cache=self.cache, logits_to_keep=1, _image_spans=[self.placed(image_spans)])
            self.turn = replace(self.turn, checkpoint=CacheCheckpoint(self.cache))
        return settled

    def settle(self) -> list[int]:
        """Makes the cache all that the next turn needs, and returns the tokens that it then stands for.

        A cache that cannot be cropped goes back to its checkpoint, since the next prompt may rewrite the last reply.
        """
        if self.has_states or self.cache.lengths[0] > parts_of(self.fast).layout.least_capacity:
            self.turn.checkpoint.restore()
        self._begin_at(self._held())
        return self.turn.prompt

    def _begin_at(self, held: list[int]) -> None:
        self.turn = _Turn(held, [], self.cache.lengths[0] - len(held), CacheCheckpoint(self.cache))

    def placed(self, image_spans: Sequence[ImageSpan]) -> list[ImageSpan]:
        """The prompt's images, where the cache counts them."""
        return [span.moved(self.turn.surplus) for span in image_spans]

    def _held(self) -> list[int]:
        return self.turn.held(self.cache.lengths[0])

    def _go_back(self, prompt: list[int], common: int) -> int:
        """Undoes what the prompt contradicts, in the cheapest way. Returns how many tokens still count."""
        if self._crop_to(common):
            return common
        checkpoint = self.turn.checkpoint
        if len(self.turn.held(checkpoint.state.lengths[0])) > common and (end := self._window_in(prompt, common)):
            return end
        checkpoint.restore()
        if self._crop_to(common):
            return len(self._held())
        if end := self._window_in(prompt, common):
            return end
        self.cache.reset()
        return 0

    def _crop_to(self, length: int) -> bool:
        try:
            self.cache.crop(min(length - len(self._held()), 0))
        except InputError:
            return False
        return True

    def _window_in(self, prompt: list[int], common: int) -> int | None:
        """If the prompt differs only in tokens that every layer has dropped, the place in it where the window ends."""
        held = self._held()
        if self.has_states or not self.sinks <= common <= len(held) - self.reach:
            return None
        window = held[-self.reach :]
        ends = (end for end in range(len(prompt) - 1, common + self.reach - 1, -1) if prompt[end - 1] == window[-1])
        return next((end for end in ends if prompt[end - self.reach : end] == window), None)


def _told_apart(tokens: list[int], image_spans: Sequence[ImageSpan]) -> list[int]:
    """All images have the same ids. For comparing prompts, their tokens get numbers that no other has."""
    marked = list(tokens)
    for span in image_spans:
        assert span.content is not None
        number = -int.from_bytes(span.content.digest)
        marked[span.first : span.stop] = range(number + span.first - span.stop, number)
    return marked
