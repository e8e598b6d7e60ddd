"""Divides a budget of bytes into pages."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from attnrewrite.backends.pages import PAGE
from attnrewrite.cache.layout import Layout
from attnrewrite.ir.specs import FULL, StoreSpec

_MOST_BYTES = 2**62


class Ring(NamedTuple):
    """How a job's tokens go round its slots. Stores that agree on this share one page table for each job."""

    sinks: int = 0
    capacity: int = FULL

    @classmethod
    def of(cls, spec: StoreSpec, layout: Layout) -> "Ring":
        """All the stores that no job can fill have the same, endless one."""
        capacity = layout.capacity(spec)
        return cls(spec.sinks, capacity) if capacity < layout.most_tokens else cls()

    def pages(self, length: int) -> int:
        """The pages of a job with `length` tokens."""
        return -(-min(length, self.capacity or 1) // PAGE)


STATES = Ring(capacity=0)
"""A hybrid's states are like a ring that has always gone round. A job has one page of it, which is its seat."""


def page_bytes(layout: Layout) -> dict[Ring, int]:
    """What one page takes in all the stores of each ring."""
    sizes = {STATES: layout.state_bytes} if layout.mixers else {}
    for store in layout.stores:
        ring = Ring.of(store.spec, layout)
        sizes[ring] = sizes.get(ring, 0) + PAGE * store.slot_bytes
    return sizes


@dataclass(frozen=True)
class Geometry:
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
        seat = max(cost[STATES] for cost in self.costs)
        costs = [{ring: size for ring, size in cost.items() if ring != STATES} for cost in self.costs]
        stores = replace(self, costs=costs)
        for_states = min(max(budget // 2, seat), self.sequences * seat, budget)
        counts = stores.divide(budget - for_states)
        return [min((budget - stores.nbytes(counts)) // seat, self.sequences), *counts]

    def _level(self, budget: int, least: Sequence[int], most: Sequence[int]) -> list[int]:
        """The largest counts within the budget that are as equal as their bounds allow."""

        def counts(level: int) -> list[int]:
            return [min(max(level, low), high) for low, high in zip(least, most, strict=True)]

        return counts(bisect_right(range(max(most) + 1), budget, key=lambda level: self.nbytes(counts(level))) - 1)
