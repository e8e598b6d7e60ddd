"""The one way back, for a call that fails, a crop, and drafts that are rejected.

Most stores only need a shorter length. But a ring overwrites its oldest tokens, so those are copied before the write.
So is what an eviction changes. And a mixer's state cannot give a token back, so it is copied too, and the mixers alone
run again on what stays.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from attnrewrite.backends.base import Replay
from attnrewrite.backends.pages import Numbers, Slots, spread
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.cache.pool import Pool, Tensors
from attnrewrite.ir.specs import FULL, PAGE, Retention
from attnrewrite.support.devices import without_autocast

LONGEST_CROP = 256
"""A cache's recording reaches back this many tokens. A long prompt's older ones would fill the memory."""


class _Overwritten(NamedTuple):
    """Some tokens of some rows, as each store with this spec held them."""

    spec: Retention
    rows: Numbers
    tokens: Numbers
    stores: list[Tensors]


class _Evicted(NamedTuple):
    """Some of a row's own slots in one store, as they were before it evicted at `length`."""

    store: int
    row: int
    length: int
    slots: Numbers
    tensors: Tensors


class _MixerStep(NamedTuple):
    rows: StateRows
    replays: Mapping[int, Replay]
    """The step fills this in as it runs."""
    keys: list[int]


@dataclass(frozen=True, eq=False)
class Undo:
    """What takes the rows of a pool back to `lengths`. It names tokens, so the rows may move meanwhile."""

    lengths: Sequence[int]
    shortest: Sequence[int] = ()
    """If given, the rings come back so far that the rows can then go on back to these lengths."""
    unsaved: Mapping[Retention, Sequence[int]] = field(default_factory=dict)
    """Each row's oldest token that is not yet in `overwritten`."""
    overwritten: tuple[_Overwritten, ...] = ()
    states: Tensors = ()
    steps: tuple[_MixerStep, ...] = ()
    evictions: tuple[_Evicted, ...] = ()

    def protecting(self, pool: Pool, ends: Sequence[int], written: Sequence[int] = ()) -> "Undo":
        """Call it before the rows grow to `ends`. It keeps the tokens up to `written`, or else up to `lengths`."""
        undo = self
        for spec, indices in pool.layout.kinds.items():
            if not spec.keep and max(ends) > pool.stores[indices[0]].tables.ring.capacity:
                undo = undo._saving(pool, spec, ends, written or self.lengths)
        if pool.states and not self.states:
            undo = replace(undo, states=tuple(map(_state_slots(pool).read, pool.states)))
        return undo

    def recording(self, pool: Pool, rows: StateRows, replays: Mapping[int, Replay]) -> "Undo":
        """Call it before a step, to go back to any of its tokens as well. No row may have more than a ring holds."""
        undo = self.protecting(pool, np.add(rows.starts, rows.counts).tolist(), rows.starts)
        step = _MixerStep(rows, replays, list(map(id, pool.states)))
        return replace(undo, steps=(*self.steps, step)) if pool.states else undo

    def before_eviction(self, pool: Pool, store: int, row: int, length: int, slots: Numbers) -> "Undo":
        """To go back to any length below this one."""
        saved = tuple(map(_own_slots(pool, store, row, slots).read, pool.stores[store].tensors))
        return replace(self, evictions=(*self.evictions, _Evicted(store, row, length, slots, saved)))

    def before_any_eviction(self, pool: Pool, store: int, row: int, evicted: int) -> "Undo":
        """To go back to `lengths` alone. One copy then serves for all later evictions."""
        if any((saved.store, saved.row) == (store, row) for saved in self.evictions):
            return self
        held = pool.stores[store].tables.ring.held(self.lengths[row], evicted)
        return self.before_eviction(pool, store, row, FULL, np.arange(held))

    @torch.no_grad()
    def truncate(self, pool: Pool, lengths: Sequence[int]) -> None:
        """Makes the rings and the states what they were at these lengths. Doing it twice does no harm."""
        for store, row, length, own, copies in reversed(self.evictions):
            if length > lengths[row]:
                for tensor, values in zip(pool.stores[store].tensors, copies, strict=True):
                    _own_slots(pool, store, row, own).write(tensor, values)
        for spec, rows, tokens, stores in self.overwritten:
            indices = pool.layout.kinds[spec]
            tables = pool.stores[indices[0]].tables
            ages = np.array(lengths)[rows] - tokens
            if len(back := np.flatnonzero((ages > 0) & (ages <= tables.ring.capacity - spec.sinks))):
                sources, targets = Slots(back), tables.slots_of(rows[back], tokens[back])
                for index, saved in zip(indices, stores, strict=True):
                    for tensor, values in zip(pool.stores[index].tensors, saved, strict=True):
                        targets.write(tensor, sources.read(values))
        if self.states:
            slots = _state_slots(pool)
            for state, before in zip(pool.states, self.states, strict=True):
                slots.write(state, before)
        for step in self.steps:
            kept = replace(step.rows.up_to(lengths), indices=pool.state_indices)
            for state, key in zip(pool.states, step.keys, strict=True):
                with without_autocast(state.device):
                    step.replays[key](kept, state)

    def _saving(self, pool: Pool, spec: Retention, ends: Sequence[int], written: Sequence[int]) -> "Undo":
        indices = pool.layout.kinds[spec]
        tables = pool.stores[indices[0]].tables
        turn = tables.ring.capacity - spec.sinks
        firsts = self.unsaved.get(spec) or [
            max(spec.sinks, length - turn, shortest - spec.reach + 1)
            for length, shortest in zip(self.lengths, self.shortest or self.lengths, strict=True)
        ]
        lost = [min(end - turn, most) for end, most in zip(ends, written, strict=True)]
        if all(first >= stop for first, stop in zip(firsts, lost, strict=True)):
            return self
        ahead = PAGE if spec in self.unsaved else 0  # So that a long answer copies seldom.
        stops: Numbers = np.maximum(firsts, np.minimum(np.add(lost, ahead), written))
        rows, tokens = spread(firsts, stops - firsts)
        slots = tables.slots_of(rows, tokens)
        saved = _Overwritten(spec, rows, tokens, [tuple(map(slots.read, pool.stores[x].tensors)) for x in indices])
        return replace(self, unsaved={**self.unsaved, spec: stops.tolist()}, overwritten=(*self.overwritten, saved))


def recorded(undos: Sequence[Undo], pool: Pool, rows: StateRows, replays: Mapping[int, Replay]) -> tuple[Undo, ...]:
    """A cache's recording with one more step. Once its latest part is long enough, the one before it can go."""
    if max(np.subtract(rows.starts, undos[-1].lengths)) >= LONGEST_CROP:
        undos = undos[-1], Undo(rows.starts)
    return tuple(undo.recording(pool, rows, replays) for undo in undos)


def _own_slots(pool: Pool, store: int, row: int, slots: Numbers) -> Slots:
    return Slots(pool.stores[store].tables.place(np.full_like(slots, row), slots))


def _state_slots(pool: Pool) -> Slots:
    return Slots(np.array(pool.state_indices), are_states=True)
