"""Runs a ragged step on a graph that needs rows of one width, and stores of the shape [rows, heads, slots, size].

Every shape here follows from the number of rows, the width and the bucket, so a device that compiles each meets few.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Executable, Step
from attnrewrite.backends.pages import Numbers, Pages, Table, movable, spread
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import ring_slots
from attnrewrite.support.devices import to_device


class Padded:
    def __init__(self, execute: Executable, program: Program, paged: Executable | None = None) -> None:
        """`paged` can run a pool's decoding rows on its stores as they are. Its tokens are padded too."""
        self.execute = execute
        self.paged = paged
        self.specs = [store.spec for store in program.stores for _ in store.parts]

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        # Copies are ordinary tensors whatever the caller's mode, so that it is no reason to compile again.
        with torch.inference_mode(False), torch.no_grad():
            if all(pages.is_regular for pages in step.pages.values()):
                return self._run(tokens, positions, keep, step, stores)
            return self._run_pooled(tokens, positions, keep.cpu().numpy(), step, stores)

    def _run_pooled(
        self, tokens: Tensor, positions: Tensor, keep: Numbers, step: Step, stores: Sequence[Tensor]
    ) -> Tensor:
        """A pool's step mixes any number of prompts and decodes. They run apart, so that no decode is padded."""
        counts, pieces, order = np.array(step.counts), [], []
        for rows, width in ((np.flatnonzero(counts == 1), 1), (np.flatnonzero(counts > 1), step.width)):
            if not len(rows):
                continue
            _, own = spread(np.array(step.offsets)[rows], counts[rows])
            order.append(np.flatnonzero(np.isin(keep, own)))
            kept = to_device(np.searchsorted(own, keep[order[-1]]) if len(order[-1]) else [0], step.device)
            index, part = to_device(own, step.device), _part(step, rows.tolist(), width)
            logits = self._run(tokens.index_select(1, index), positions.index_select(0, index), kept, part, stores)
            pieces.append(logits[:, : len(order[-1])])
        return torch.cat(pieces, 1).index_select(1, to_device(np.concatenate(order).argsort(), step.device))

    def _run(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, stores: Sequence[Tensor]) -> Tensor:
        if len(positions) < len(step.counts) * step.width:
            tokens, positions, keep = _padded(tokens, positions, keep, step)
        if self.paged and step.width == 1 and not any(pages.is_regular for pages in step.pages.values()):
            return self.paged(tokens, positions, keep, step, *stores)
        stores, states = stores[: len(self.specs)], stores[len(self.specs) :]
        copiers = {spec: _Copier(table, step.width) for spec, table in step.tables.items()}
        regular = [copiers[spec].regular(store) for spec, store in zip(self.specs, stores, strict=True)]
        logits = self.execute(tokens, positions, keep, step, *regular, *states)
        for spec, copy, store in zip(self.specs, regular, stores, strict=True):
            if copy is not store:
                copiers[spec].write_back(copy, store)
        return logits


def _part(step: Step, rows: list[int], width: int) -> Step:
    """Some rows of a step. Empty ones round their number up to a power of two."""
    spare = (1 << (len(rows) - 1).bit_length()) - len(rows)
    starts, counts = ([numbers[row] for row in rows] + [0] * spare for numbers in (step.starts, step.counts))
    pages = {
        spec: Pages(own.capacity, [own.rows[row] for row in rows] + [()] * spare) for spec, own in step.pages.items()
    }
    return Step(starts, counts, width, step.bucket, step.device, pages)


def _padded(tokens: Tensor, positions: Tensor, keep: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """Padding repeats a real token, whose position is sure to be inside any table."""
    columns = np.minimum(np.arange(step.width), np.array(step.counts)[:, None] - 1)
    sources = to_device((np.array(step.offsets)[:, None] + columns).clip(min=0).ravel(), step.device)
    _, places = spread(np.arange(len(step.counts)) * step.width, step.counts)
    return tokens.index_select(1, sources), positions.index_select(0, sources), to_device(places, step.device)[keep]


class _Copier:
    """Moves tokens between the stores of one table and regular copies of them."""

    def __init__(self, table: Table, width: int) -> None:
        self.table = table
        self.width = width
        self.reads: dict[int, tuple[Tensor, Tensor]] = {}
        self.writes: dict[int, Tensor] = {}

    def regular(self, store: Tensor) -> Tensor:
        """The store itself if it will do. A copy holds the tokens that the step reads, and zeros elsewhere."""
        slots, (_, heads, _, size) = self._slots(store), store.shape
        if self.table.pages.is_regular and slots == store.shape[2]:
            return store
        if heads not in self.reads:
            self.reads[heads] = self._reading(store, slots)
        vectors, is_held = self.reads[heads]
        copy = store.view(-1, size).index_select(0, vectors).view(-1, heads, slots, size)
        return torch.where(is_held, copy, copy.new_zeros(()))

    def write_back(self, copy: Tensor, store: Tensor) -> None:
        _, heads, _, size = store.shape
        if heads not in self.writes:
            self.writes[heads] = self._writing(copy, store)
        sources, targets = self.writes[heads]
        values, memory = copy.view(-1, size).index_select(0, sources), store.view(-1, size)
        movable(memory).index_copy_(0, targets, movable(values))

    def _slots(self, store: Tensor) -> int:
        """A chunk is appended before it attends, so its ring needs room for both."""
        spec, table = self.table.spec, self.table
        if self.width > 1 and table.bucket >= spec.sinks + spec.reach:
            return ring_slots(spec.sinks, spec.reach - 1 + self.width)
        return min(store.shape[2] if table.pages.is_regular else table.bucket, ring_slots(spec.sinks, spec.reach))

    def _reading(self, store: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        table, batch = self.table, len(self.table.starts)
        rows, tokens = table.past()
        own = table.spec.slots_on_host(tokens, slots)
        places, is_held = np.zeros((batch, slots), np.int64), np.zeros((batch, 1, slots, 1), np.bool_)
        places[rows, own] = table.locate(rows, tokens)
        is_held[rows, 0, own, 0] = True
        return to_device(_vectors(places, store.shape), table.device), to_device(is_held, table.device)

    def _writing(self, copy: Tensor, store: Tensor) -> Tensor:
        table, slots = self.table, copy.shape[2]
        # Repeats fill the shape. They carry equal values, so their order is of no account.
        rows, tokens = (np.resize(x[table.lasting], (len(copy), self.width)) for x in table.tokens)
        sources = _vectors(rows * slots + table.spec.slots_on_host(tokens, slots), copy.shape)
        return to_device(np.stack([sources, _vectors(table.locate(rows, tokens), store.shape)]), table.device)


def _vectors(places: Numbers, shape: Sequence[int]) -> Numbers:
    """Where slots [rows, count] lie in `store.view(-1, size)`, for each row, head and count in turn.

    Gaudi's `index_select` and `index_copy_` take FP8 on this one axis.
    """
    _, heads, slots, _ = shape
    blocks, inside = np.divmod(places[:, None], slots)
    vectors: Numbers = (blocks * heads + np.arange(heads)[:, None]) * slots + inside
    return vectors.ravel()
