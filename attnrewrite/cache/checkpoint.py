"""A state that a cache can go back to, at the price of the slots that are overwritten meanwhile."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from attnrewrite.cache.seats import Held, Tensors, alike, cloned
from attnrewrite.cache.state import Repair, Saved
from attnrewrite.ir.specs import StoreSpec

if TYPE_CHECKING:
    from attnrewrite.cache.cache import Cache


class Checkpoint:
    """It shares the cache's stores, and follows them as they grow. Going back to it voids any later checkpoint."""

    def __init__(self, cache: "Cache") -> None:
        self.cache = cache
        state = cache._state
        self.state = replace(state, stores=())
        self.stores = list(state.stores)
        self.seats = [held.seats for held in state.stores]
        self.saved: dict[int, tuple[list[int], tuple[Saved, ...]]] = {}
        """For a store whose ring went on: the token of each row up to which the oldest ones are saved, and those."""
        # Weak references, so that a checkpoint ends with the call that holds it, wherever that is interrupted.
        cache._checkpoints = [*(alive for alive in cache._checkpoints if alive()), weakref.ref(self)]

    def follow(self, index: int, old: Held, new: Held) -> None:
        """Let go of a store that has moved, if its new place has all that the old one had for us."""
        if self.stores[index] is old and new.seats.holds(self.seats[index]):
            self.stores[index] = new

    def protect_states(self, written: Tensors) -> None:
        """Called before a step changes the mixers' states. The cache keeps its tensors, and we take a copy."""
        if self.state.mixers is written:
            self.state = replace(self.state, mixers=cloned(written))

    def protect(self, written: Sequence[Held], starts: Sequence[int], ends: Sequence[int]) -> None:
        """Called before each row's tokens from `starts` to `ends` are written."""
        for spec, indices in self.cache._layout.kinds.items():
            if not (shared := [index for index in indices if self.stores[index] is written[index]]):
                continue
            if any(
                start < min(length, end) for length, start, end in zip(self.state.lengths, starts, ends, strict=True)
            ):
                for index in shared:  # A crop or a reset has gone back past this checkpoint.
                    self.stores[index] = self.stores[index].cloned()
            elif max(ends) > (capacity := written[shared[0]].seats.capacity):
                oldest, lost = self._threatened(spec, capacity, ends)
                if any(first < stop for first, stop in zip(oldest, lost, strict=True)):
                    for index in shared:
                        self._save(index, spec, oldest, lost)

    def restore(self) -> None:
        """One assignment decides it. The cache does the repairs, and takes them up again if it is interrupted."""
        repairs = (Repair(seats, self.saved.get(index, ((), ()))[1]) for index, seats in enumerate(self.seats))
        self.cache._state = replace(self.state, stores=tuple(self.stores), repairs=tuple(repairs))
        self.cache._repair()

    def _threatened(self, spec: StoreSpec, capacity: int, ends: Sequence[int]) -> tuple[list[int], list[int]]:
        """For each row, the oldest token that we need after the sinks, and the oldest that will stay in the ring."""
        state = self.state
        # Until a ring has gone round, a crop can go back to any token.
        firsts = (mark - spec.reach + 1 if state.overwritten else 0 for mark in state.mark or state.lengths)
        lost = [min(length, end - capacity + spec.sinks) for length, end in zip(state.lengths, ends, strict=True)]
        return [max(first, spec.sinks) for first in firsts], lost

    def _save(self, index: int, spec: StoreSpec, oldest: list[int], lost: list[int]) -> None:
        held, (firsts, saved) = self.stores[index], self.saved.get(index, (oldest, ()))
        if all(first >= stop for first, stop in zip(firsts, lost, strict=True)):
            return
        # Twice as much each time, so that a long answer copies seldom.
        stops = [
            max(first, min(length, max(stop, 2 * first - low)))
            for low, first, stop, length in zip(oldest, firsts, lost, self.state.lengths, strict=True)
        ]
        for rows in alike(held.seats.slots, firsts, stops):
            for _, slot, count in spec.runs(firsts[rows.start], stops[rows.start], held.seats.capacity):
                tensors = (held.seats.view(tensor, rows).narrow(2, slot, count).clone() for tensor in held.tensors)
                saved += (Saved(rows, slot, tuple(tensors)),)
        self.saved[index] = stops, saved
