"""How torch's kernels reach a step's rows: as views where their pages lie side by side, and else as copies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import StepTable, gather, scatter
from attnrewrite.backends.torch.tiles import Holding, Tile
from attnrewrite.ir.specs import PAGE, Retention
from attnrewrite.support.devices import to_device


class TorchAppend:
    def __init__(self, spec: Retention) -> None:
        self.spec = spec

    def __call__(self, stores: Sequence[Tensor], chunks: Sequence[Tensor], step: Step) -> None:
        table = step.tables[self.spec]
        for store, chunk in zip(stores, chunks, strict=True):
            self.write(store, chunk, table)
            if table.has_deferred:
                step.defer(table, store, chunk)

    def write(self, store: Tensor, chunk: Tensor, table: StepTable) -> None:
        if not table.has_deferred:
            return scatter(store, table.slots, chunk)
        sources, targets = table.early
        scatter(store, targets, gather(chunk, sources))


@dataclass
class Rows:
    """Neighbouring rows in the same state that lie equally far apart, so that one call serves them all."""

    table: StepTable
    first: int
    offset: int
    slot: int | None
    """Where the first row begins in a store. None for a row whose pages are scattered, which is on its own."""
    size: int = 1
    stride: int = 0
    exact: "Rows | None" = None
    """The same row in the exact store, beside a store of codes. Such a row is on its own."""
    _places: dict[Tile, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.start = self.table.starts[self.first]
        self.count = self.table.counts[self.first]
        self.stored = self.start if self.table.is_deferred[self.first] else self.start + self.count
        """Tokens from this one on are in the chunk alone."""

    @property
    def holdings(self) -> tuple[Holding, ...]:
        return (Holding(self.table.capacity, self.stored), *(self.exact.holdings if self.exact else ()))

    def take(self, row: int, slot: int | None) -> bool:
        """Adds the row if it fits."""
        if slot is None or self.slot is None or row != self.first + self.size:
            return False
        stride = self.stride if self.size > 1 else slot - self.slot
        is_alike = (self.table.starts[row], self.table.counts[row]) == (self.start, self.count)
        if fits := is_alike and stride > 0 and slot == self.slot + stride * self.size:
            self.size, self.stride = self.size + 1, stride
        return fits

    def unpacked(self, packed: Tensor) -> Tensor:
        """Their part of [1, heads, N, size], as [rows, heads, count, size]."""
        if self.size == 1 and self.count == packed.shape[2]:
            return packed
        return _strided(packed, self.size, self.offset, self.count, self.count)

    def read(self, store: Tensor, tile: Tile, step: Step) -> Tensor:
        """A tile of a store, or of a static scale [1, heads, 1, 1], as [rows, heads, keys, size]."""
        source = step.deferred(store) if tile.is_new else store
        if source.shape[2] == 1:
            return source.expand(self.size, -1, tile.keys, -1)
        if tile.is_new:
            return _strided(source, self.size, self.offset + tile.slot, self.count, tile.keys)
        if self.slot is not None:
            return _strided(store, self.size, self.slot + tile.slot, self.stride, tile.keys)
        if tile not in self._places:
            slots = np.arange(tile.slot, tile.slot + tile.keys)
            self._places[tile] = to_device(self.table.place(np.full_like(slots, self.first), slots), step.device)
        return gather(store, self._places[tile])


def rows_of(step: Step, spec: Retention, least: int = 1, exact: Retention | None = None) -> list[Rows]:
    """The rows that have `least` tokens or more in this step."""
    if (key := (Rows, spec, least, exact)) not in step.memo:
        table, found = step.tables[spec], list[Rows]()
        for row in (row for row, count in enumerate(step.counts) if count >= least):
            slot = _beginning(table, row)
            if step.blocks or exact or not (found and found[-1].take(row, slot)):
                found.append(Rows(table, row, step.offsets[row], slot))
            if exact:
                found[-1].exact = Rows(step.tables[exact], row, step.offsets[row], _beginning(step.tables[exact], row))
        step.memo[key] = found
    return step.memo[key]  # type: ignore[no-any-return]


def _beginning(table: StepTable, row: int) -> int | None:
    pages = table.pages.rows[row][: -(-(table.starts[row] + table.counts[row]) // PAGE)]
    return pages[0] if list(pages) == list(range(pages[0], pages[0] + len(pages) * PAGE, PAGE)) else None


def _strided(packed: Tensor, rows: int, first: int, apart: int, count: int) -> Tensor:
    """`count` entries from `first` on, and as many at each step of `apart`, as [rows, heads, count, size]."""
    if rows == 1:
        return packed.narrow(2, first, count)
    return packed[0].narrow(1, first, (rows - 1) * apart + count).unfold(1, count, apart).permute(1, 0, 3, 2)
