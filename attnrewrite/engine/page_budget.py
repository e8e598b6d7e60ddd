"""Divides a budget of bytes into pages."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from attnrewrite.cache.allocator import STATES, Ring
from attnrewrite.cache.layout import Layout
from attnrewrite.ir.specs import PAGE

_MOST_BYTES = 2**62
_USUAL_BYTES, _SHARE_OF_A_CARD = 2**31, 0.75
"""The rest of a card is for activations, logits and CUDA graphs."""


def usual_budget(device: torch.device) -> int:
    if device.type != "cuda":
        return _USUAL_BYTES
    torch.cuda.empty_cache()  # What loading has left with torch's allocator is free too.
    return int(torch.cuda.mem_get_info(device)[0] * _SHARE_OF_A_CARD)


def rings_of(layout: Layout) -> list[Ring]:
    """That of each entry of a pool. All the stores that no job can fill have the same, endless one."""
    return [ring if ring.keep or ring.capacity < layout.most_tokens else Ring() for ring in layout.rings]


def page_bytes(layout: Layout) -> dict[Ring, int]:
    """What one page takes in all the stores of each ring."""
    sizes = Counter[Ring]()
    for ring, size in zip(rings_of(layout), layout.slot_bytes, strict=True):
        sizes[ring] += ring.page_size * size
    return sizes


@dataclass(frozen=True)
class PageBudget:
    costs: Sequence[Mapping[Ring, int]]
    """The `page_bytes` of each rank. They differ where the ranks' heads have different spans."""
    longest: int
    """The most tokens that the model allows."""
    sequences: int
    """Pages for more jobs and prefixes than this, each as long as can be, are of no use."""

    @cached_property
    def rings(self) -> list[Ring]:
        return sorted({ring for cost in self.costs for ring in cost})

    def nbytes(self, counts: Sequence[int]) -> int:
        """What these many pages of each ring take, on the rank where that is most."""
        pages = dict(zip(self.rings, counts, strict=True))
        return max(sum(size * pages[ring] for ring, size in cost.items()) for cost in self.costs)

    def divide(self, budget: int) -> list[int]:
        """The pages of each ring.

        Short jobs need equally many of every ring, and a long one needs few of a small ring. So half of the budget is
        laid out for one long job, and the rest evens out the counts. Before that, a hybrid's states get up to half.
        """
        if STATES in self.rings:
            return self._divide_with_states(budget)
        one = [ring.pages(self.longest) for ring in self.rings]
        for_one = self._level(budget // 2, [0] * len(one), one)
        return self._level(budget, for_one, [pages * self.sequences for pages in one])

    def most_tokens(self, counts: Sequence[int]) -> int:
        pages = zip(self.rings, counts, strict=True)
        return min((count * PAGE for ring, count in pages if count < ring.pages(self.longest)), default=self.longest)

    def least_budget(self, length: int) -> int:
        return bisect_left(range(_MOST_BYTES), length, key=lambda budget: self.most_tokens(self.divide(budget)))

    def _divide_with_states(self, budget: int) -> list[int]:
        state = max(cost[STATES] for cost in self.costs)
        costs = [{ring: size for ring, size in cost.items() if ring != STATES} for cost in self.costs]
        stores = replace(self, costs=costs)
        if not stores.rings:
            return [min(budget // state, self.sequences)]
        for_states = min(max(budget // 2, state), self.sequences * state, budget)
        counts = stores.divide(budget - for_states)
        return [min((budget - stores.nbytes(counts)) // state, self.sequences), *counts]

    def _level(self, budget: int, least: Sequence[int], most: Sequence[int]) -> list[int]:
        """The largest counts within the budget that are as equal as their bounds allow."""

        def counts(level: int) -> list[int]:
            return [min(max(level, low), high) for low, high in zip(least, most, strict=True)]

        return counts(bisect_right(range(max(most) + 1), budget, key=lambda level: self.nbytes(counts(level))) - 1)
