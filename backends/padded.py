"""Runs a ragged step on a graph that needs rows of one width, and stores of the shape [rows, heads, slots, size].

Every shape here follows from the number of rows, the width and the bucket, so a device that compiles each meets few.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Executable, Replay, Step
from attnrewrite.backends.pages import Numbers, Pages, Slots, StepTable, spread
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import PAGE, ring_slots
from attnrewrite.support.devices import to_device


class _Replayed(NamedTuple):
    """One mixer's run on some rows of a step."""

    offsets: list[int]
    """Where each of the rows begins among the whole step's tokens."""
    rows: StateRows
    replay: Replay


class Padded:
    def __init__(self, execute: Executable, program: Program, paged: Executable | None = None) -> None:
        """`paged` can run a pool's decoding rows on its stores as they are. Its tokens are padded too.

        Both get a state for each row, in the order of the rows, and so do their replays.
        """
        self.execute = execute
        self.paged = paged
        self.specs = [store.spec for store in program.stores for _ in store.parts]

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *tensors: Tensor) -> Tensor:
        stores, states = tensors[: len(self.specs)], tensors[len(self.specs) :]
        replayed: dict[int, list[_Replayed]] = defaultdict(list)

        def run(tokens: Tensor, positions: Tensor, keep: Tensor, part: Step, offsets: list[int]) -> Tensor:
            part.replays = None if step.replays is None else {}
            with _in_order(part.state_rows, states) as own:
                logits = self._run(tokens, positions, keep, part, stores, own)
            if part.replays:
                for state, copy in zip(states, own, strict=True):
                    replayed[id(state)].append(_Replayed(offsets, part.state_rows, part.replays[id(copy)]))
            return logits

        is_regular = all(x.is_regular for x in step.pages.values()) and _are_in_order(step.state_rows, states)
        # Copies are ordinary tensors whatever the caller's mode, so that it is no reason to compile again.
        with torch.inference_mode(False), torch.no_grad():
            if is_regular:
                logits = run(tokens, positions, keep, replace(step), step.offsets)
            else:
                parts = self._parts(step, max((store.shape[2] for store in stores), default=0))
                logits = _in_parts(run, parts, tokens, positions, keep.cpu().numpy(), step)
        if step.replays is not None:
            step.replays.update({key: partial(_replay, parts) for key, parts in replayed.items()})
        return logits

    def _parts(self, step: Step, slots: int) -> Iterator[tuple[list[int], int]]:
        """The rows and the width of each part of a step on a pool of this many slots.

        Each prompt runs alone, which keeps the shapes few. The decoding rows run together while they read about as
        much as the pool holds. Rows that share a prefix could otherwise gather many times that.
        """
        most = 1 << max(slots // PAGE - 1, 0).bit_length()
        capacity, rows, read = max((x.capacity for x in step.pages.values()), default=0), list[int](), 0
        for row, (start, count) in enumerate(zip(step.starts, step.counts, strict=True)):
            if count > 1:
                yield [row], step.width
            elif count:
                pages = -(-min(start + 1 if self.paged else step.bucket, capacity) // PAGE)
                if rows and read + pages > most:
                    yield rows, 1
                    rows, read = [], 0
                rows.append(row)
                read += pages
        if rows:
            yield rows, 1

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        keep: Tensor,
        step: Step,
        stores: Sequence[Tensor],
        states: Sequence[Tensor],
    ) -> Tensor:
        if len(positions) < len(step.counts) * step.width:
            tokens, positions, keep = _padded(tokens, positions, keep, step)
        if self.paged and step.width == 1 and not any(pages.is_regular for pages in step.pages.values()):
            return self.paged(tokens, positions, keep, step, *stores, *states)
        one_of_each = dict(zip(self.specs, stores, strict=True))
        copiers = {spec: _Copier(step.tables[spec], step.width, store) for spec, store in one_of_each.items()}
        regular = [copiers[spec].regular(store) for spec, store in zip(self.specs, stores, strict=True)]
        logits = self.execute(tokens, positions, keep, step, *regular, *states)
        for spec, copy, store in zip(self.specs, regular, stores, strict=True):
            if copy is not store:
                copiers[spec].write_back(copy, store)
        return logits


def _in_parts(
    run: Callable[..., Tensor],
    parts: Iterable[tuple[list[int], int]],
    tokens: Tensor,
    positions: Tensor,
    keep: Numbers,
    step: Step,
) -> Tensor:
    counts, pieces, order = np.array(step.counts), [], []
    for rows, width in parts:
        offsets = [step.offsets[row] for row in rows]
        _, own = spread(offsets, counts[rows])
        order.append(np.flatnonzero(np.isin(keep, own)))
        kept = to_device(np.searchsorted(own, keep[order[-1]]) if len(order[-1]) else [0], step.device)
        index, part = to_device(own, step.device), _part(step, rows, width)
        logits = run(tokens.index_select(1, index), positions.index_select(0, index), kept, part, offsets)
        pieces.append(logits[:, : len(order[-1])])
    return torch.cat(pieces, 1).index_select(1, to_device(np.concatenate(order).argsort(), step.device))


def _part(step: Step, rows: list[int], width: int) -> Step:
    """Some rows of a step. Empty ones round their number up to a power of two."""
    spare = (1 << (len(rows) - 1).bit_length()) - len(rows)
    columns = step.starts, step.counts, step.state_rows.indices
    starts, counts, indices = ([numbers[row] for row in rows] + [0] * spare for numbers in columns)
    pages = {
        spec: Pages(own.capacity, [own.rows[row] for row in rows] + [()] * spare) for spec, own in step.pages.items()
    }
    return Step(starts, counts, width, step.bucket, step.device, pages, state_indices=indices)


def _are_in_order(rows: StateRows, states: Sequence[Tensor]) -> bool:
    return not states or list(rows.indices) == list(range(len(states[0])))


@contextmanager
def _in_order(rows: StateRows, states: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """The rows' own states. If those are copies, the ones of rows that have tokens are written back."""
    if _are_in_order(rows, states):
        yield states
        return
    # Repeats fill the shape. They carry equal values, so their order is of no account.
    real = np.resize(np.flatnonzero(rows.counts), len(rows.counts))
    indices, sources, targets = to_device(np.stack([rows.indices, real, np.take(rows.indices, real)]), rows.device)
    yield (copies := [state.index_select(0, indices) for state in states])
    for state, copy in zip(states, copies, strict=True):
        state.index_copy_(0, targets, copy.index_select(0, sources))


def _replay(parts: list[_Replayed], wanted: StateRows, state: Tensor) -> None:
    """Each part runs again in its own shape, on as many of its tokens as are wanted."""
    kept = {
        offset: (count, at)
        for offset, count, at in zip(wanted.offsets, wanted.counts, wanted.indices, strict=True)
        if count
    }
    for offsets, rows, replay in parts:
        counts, indices = [0] * len(rows.counts), [0] * len(rows.counts)
        for row, offset in enumerate(offsets):
            if rows.counts[row] and offset in kept:
                counts[row], indices[row] = kept[offset]
        if any(counts):
            own = replace(rows, counts=counts, indices=indices)
            with torch.inference_mode(False), torch.no_grad(), _in_order(own, [state]) as (copy,):
                replay(own, copy)


def _padded(tokens: Tensor, positions: Tensor, keep: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """Padding repeats a real token, whose position is sure to be inside any table."""
    columns = np.minimum(np.arange(step.width), np.array(step.counts)[:, None] - 1)
    sources = to_device((np.array(step.offsets)[:, None] + columns).clip(min=0).ravel(), step.device)
    _, places = spread(np.arange(len(step.counts)) * step.width, step.counts)
    return tokens.index_select(1, sources), positions.index_select(0, sources), to_device(places, step.device)[keep]


class _Copier:
    """Moves tokens between the stores of one table and regular copies of them."""

    def __init__(self, table: StepTable, width: int, store: Tensor) -> None:
        self.table = table
        self.width = width
        sinks, reach = table.spec.sinks, table.spec.reach
        self.slots = min(store.shape[2] if table.pages.is_regular else table.bucket, ring_slots(sinks, reach))
        if width > 1 and table.bucket >= sinks + reach:
            # A chunk is appended before it attends, so its ring needs room for both.
            self.slots = ring_slots(sinks, reach - 1 + width)

    def regular(self, store: Tensor) -> Tensor:
        """The store itself if it will do. A copy holds the tokens that the step reads, and zeros elsewhere."""
        if self.table.pages.is_regular and self.slots == store.shape[2]:
            return store
        past, others = self._reading
        others.clear(copy := past.read(store))  # Gaudi's `where` would send FP8 to the CPU.
        return copy

    def write_back(self, copy: Tensor, store: Tensor) -> None:
        sources, targets = self._writing
        targets.write(store, sources.read(copy))

    @cached_property
    def _reading(self) -> tuple[Slots, Slots]:
        places = self.table.past(self.slots)
        return Slots(places.clip(min=0)), Slots(np.resize(np.flatnonzero(places < 0), places.size))

    @cached_property
    def _writing(self) -> tuple[Slots, Slots]:
        table = self.table
        # Repeats fill the shape. They carry equal values, so their order is of no account.
        rows, tokens = (np.resize(x[table.lasting], (len(table.starts), self.width)) for x in table.tokens)
        sources = rows * self.slots + table.spec.slots_on_host(tokens, self.slots)
        return Slots(sources), Slots(table.locate(rows, tokens))
