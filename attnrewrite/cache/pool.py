"""The tensors behind the pages, and the page tables of the rows that lie in them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.pages import Numbers, Pages, Slots, spread
from attnrewrite.cache.allocator import STATES, Copy, KvGroup, Ring
from attnrewrite.cache.layout import Layout, Room
from attnrewrite.ir.specs import Retention

Tensors = tuple[Tensor, ...]
_LEAST_SHARED = 512
"""Rows with fewer slots are copied and not shared. That costs little, and their pages stay side by side."""


@dataclass(frozen=True)
class PageTables:
    """Those of some rows, in one KV group."""

    ring: Ring
    rows: Sequence[Sequence[int]]
    slots: tuple[int, ...] = ()
    """How many each row has room for, where the tensors hold these rows and no others."""
    is_regular: bool = False
    """All rows have equally many, and the tensors are [rows, heads, slots, size]."""

    @classmethod
    def side_by_side(cls, ring: Ring, slots: Sequence[int], is_regular: bool = False) -> "PageTables":
        """Each row follows the one before, with nothing between them. So its last page may be short."""
        rows = [range(*ends, ring.page_size) for ends in pairwise(accumulate(slots, initial=0))]
        return cls(ring, rows, tuple(slots), is_regular)

    @classmethod
    def tight(cls, sinks: int, capacity: int, lengths: Sequence[int]) -> "PageTables":
        """As in a file, where the rows have no slot to spare."""
        return cls.side_by_side(Ring(sinks, max(capacity, 1)), [min(length, capacity) for length in lengths])

    @cached_property
    def pages(self) -> Pages:
        return Pages(self.ring.capacity, self.rows, self.is_regular)

    @cached_property
    def has_shared_pages(self) -> bool:
        return len(set(chain.from_iterable(self.rows))) < sum(map(len, self.rows))

    def shape(self, each: Sequence[int]) -> tuple[int, ...]:
        """Of a tensor that holds `each` in every slot: [heads, size], or a mixer's state."""
        if self.ring == STATES:
            return sum(self.slots), *each
        blocks = len(self.slots) if self.is_regular else 1
        return blocks, each[0], sum(self.slots) // blocks, each[1]

    def place(self, rows: Numbers, slots: Numbers) -> Numbers:
        """The tensors' slot for each of these rows' own."""
        pages, inside = np.divmod(slots, self.ring.page_size)
        offsets = np.cumsum([0, *map(len, self.rows)])
        placed: Numbers = np.fromiter(chain.from_iterable(self.rows), np.int64)[offsets[rows] + pages] + inside
        return placed

    def slots_of(self, rows: Numbers, tokens: Numbers) -> "Slots":
        return Slots(self.place(rows, Retention(self.ring.sinks).slots_on_host(tokens, self.ring.capacity)))

    def tokens(self, lengths: Sequence[int]) -> tuple[Numbers, Numbers]:
        """For each slot, its row and the token that it holds, or else the first that it will."""
        rows, slots = spread([0] * len(self.slots), self.slots)
        later, turn = (np.array(lengths)[rows] - 1 - slots).clip(min=0), max(self.ring.capacity - self.ring.sinks, 1)
        return rows, slots + (slots >= self.ring.sinks) * later // turn * turn


def slots_of_pages(ring: Ring, pages: Sequence[int]) -> Slots:
    return Slots(spread(pages, [ring.page_size] * len(pages))[1], ring == STATES)


class Paged(NamedTuple):
    """The tensors of one store, or the states of all mixers."""

    tensors: Tensors
    tables: PageTables


class Move:
    """Copies rows from tensors with the `old` tables into new ones, whose rows lie side by side."""

    def __init__(self, old: PageTables, new: PageTables, rows: Sequence[int] = (), lengths: Sequence[int] = ()) -> None:
        """New row i is old row `rows[i]`. Only for another capacity does it need their `lengths`."""
        self._new, self._is_blank = new, not any(old.slots)
        if self._is_blank:
            return
        row, own = spread([0] * len(new.slots), new.slots)
        exists = np.ones(len(own), np.bool_)
        if old.ring[:2] != new.ring[:2]:
            _, tokens = new.tokens(lengths)
            exists = tokens < np.array(lengths)[row]
            own = Retention(new.ring.sinks).slots_on_host(tokens, old.ring.capacity)
        row = np.array(rows)[row] if rows else row
        exists &= own < np.array(old.slots)[row]
        sources = np.zeros_like(own)
        sources[exists] = old.place(row[exists], own[exists])
        self._sources = Slots(sources.reshape(len(new.slots) if new.is_regular else 1, -1), new.ring == STATES)
        self._added = None if exists.all() else Slots(np.flatnonzero(~exists), new.ring == STATES)

    def __call__(self, tensors: Iterable[Tensor]) -> Paged:
        with torch.inference_mode(False):
            return Paged(tuple(map(self._moved, tensors)), self._new)

    def _moved(self, tensor: Tensor) -> Tensor:
        if self._is_blank:
            return torch.zeros(self._new.shape(tensor.shape[1::2]), dtype=tensor.dtype, device=tensor.device)
        moved = self._sources.read(tensor)
        if self._added is not None:
            self._added.clear(moved)
        return moved


def tables_for(layout: Layout, room: Room, lengths: Sequence[int]) -> dict[Ring, PageTables]:
    """Those of a new pool, if the device has the memory for it."""
    layout.check_room(room, lengths)
    return {ring: PageTables.side_by_side(ring, slots, layout.is_regular) for ring, slots in room.items()}


class Pool:
    """Has an entry for each store of the layout, and in a hybrid a last one for the states.

    The engine's pool has a fixed size, and each step sees it through the tables of its jobs. That of a `Cache` is just
    as large as its rows' buckets.
    """

    def __init__(self, layout: Layout, stores: Iterable[Paged]) -> None:
        self.layout, self.stores = layout, list(stores)

    @classmethod
    def allocate(
        cls, layout: Layout, tables: Sequence[PageTables], make: Callable[..., Tensor] = torch.zeros
    ) -> "Pool":
        """`tables` has those of each entry."""
        parts: list[list[tuple[tuple[int, ...], torch.dtype]]]
        parts = [[((store.heads, size), dtype) for _, size, dtype in store.parts] for store in layout.stores]
        parts += [[(mixer.shape, mixer.dtype) for mixer in layout.mixers]] if layout.mixers else []
        # Ordinary tensors even under inference_mode, so that they can be used on both sides of it.
        with torch.inference_mode(False):
            stores = [
                Paged(tuple(make(own.shape(each), dtype=dtype, device=layout.device) for each, dtype in entry), own)
                for entry, own in zip(parts, tables, strict=True)
            ]
        return cls(layout, stores)

    @classmethod
    def for_rows(cls, layout: Layout, lengths: Sequence[int]) -> "Pool":
        tables = tables_for(layout, room := layout.room(lengths), lengths)
        with suppress(IndexError):  # Another thread may take the spare first.
            if (spare := cls(layout, layout.spares.pop())).room == room:
                return spare.with_tables(tables)
            del spare
        return cls.allocate(layout, [tables[ring] for ring in layout.rings])

    @property
    def tensors(self) -> list[Tensor]:
        """In the order in which the graph takes them."""
        return [tensor for store in self.stores for tensor in store.tensors]

    @property
    def tables(self) -> dict[Ring, PageTables]:
        return {tables.ring: tables for _, tables in self.stores}

    @property
    def room(self) -> Room:
        return {tables.ring: tables.slots for _, tables in self.stores}

    @property
    def pages(self) -> dict[Retention, Pages]:
        return {spec: self.stores[indices[0]].tables.pages for spec, indices in self.layout.kinds.items()}

    @property
    def states(self) -> Tensors:
        return self.stores[-1].tensors if self.layout.mixers else ()

    @property
    def state_indices(self) -> list[int]:
        return [index for (index,) in self.stores[-1].tables.rows] if self.layout.mixers else []

    def tensors_of(self, ring: Ring) -> list[Tensor]:
        return [tensor for store in self.stores if store.tables.ring == ring for tensor in store.tensors]

    def with_tables(self, tables: Mapping[Ring, PageTables]) -> "Pool":
        """The same tensors, as other rows see them."""
        return Pool(self.layout, (Paged(store.tensors, tables[store.tables.ring]) for store in self.stores))

    def copy_pages(self, ring: Ring, copies: Sequence[Copy]) -> None:
        if copies:
            sources, targets = (slots_of_pages(ring, pages) for pages in zip(*copies, strict=True))
            # All are read before any is written: one copy's source may already be another's target.
            for tensor in self.tensors_of(ring):
                targets.write(tensor, sources.read(tensor))

    # For a pool that holds the rows of its tables and no others.

    def prepare(self, starts: Sequence[int], ends: Sequence[int], evicted: Sequence[int]) -> None:
        """Gives each row pages of its own for its tokens from `starts` to `ends`."""
        tables = self.tables
        peaks = ((x, map(x.peak, starts, ends, evicted or repeat(0))) for x in tables)
        if any(min(peak, x.capacity) > has for x, own in peaks for peak, has in zip(own, tables[x].slots, strict=True)):
            # A crop gives no memory back, since the next tokens would want it again.
            room = self.layout.room(ends, evicted)
            room = {ring: tuple(map(max, own, tables[ring].slots)) for ring, own in room.items()}
            self.layout.check_room(room, ends)
            self.resize(room)
            tables = self.tables
        for own in tables.values():
            if own.has_shared_pages:
                self._copy_on_write(own, starts, ends)

    def resize(self, room: Room) -> None:
        """One store at a time moves and is let go, so the pool is never there twice. It can be taken up again."""
        for ring, slots in room.items():
            olds = {index: tables for index, (_, tables) in enumerate(self.stores) if tables.ring == ring}
            if any(old.slots != slots or old != olds[min(olds)] for old in olds.values()):
                new = PageTables.side_by_side(ring, slots, self.layout.is_regular)
                for old, indices in groupby(olds, olds.__getitem__):
                    move = Move(old, new)
                    for index in indices:
                        self.stores[index] = move(self.stores[index].tensors)

    def cloned(self) -> "Pool":
        with torch.inference_mode(False):
            return Pool(self.layout, (Paged(tuple(map(Tensor.clone, own)), tables) for own, tables in self.stores))

    def selected(self, rows: Sequence[int], lengths: Sequence[int]) -> "Pool":
        """A copy whose row i, of `lengths[i]` tokens, is row `rows[i]` of this one."""
        room = {ring: tuple(slots[row] for row in rows) for ring, slots in self.room.items()}
        moves = {x: Move(self.tables[x], new, rows) for x, new in tables_for(self.layout, room, lengths).items()}
        return Pool(self.layout, (moves[tables.ring](tensors) for tensors, tables in self.stores))

    def sharing(self, rows: Sequence[int]) -> "Pool | None":
        """As `selected`, in the same tensors: only the tables are copied. None unless the pages are all alike."""
        room = self.room
        are_alike = all(x == (x[0],) * len(rows) and x[0] % ring.page_size == 0 for ring, x in room.items())
        is_small = max(slots[0] for slots in room.values()) < _LEAST_SHARED
        if self.layout.is_regular or self.layout.evictor or not are_alike or is_small:
            return None
        return self.with_tables({x.ring: replace(x, rows=[x.rows[row] for row in rows]) for x in self.tables.values()})

    def _copy_on_write(self, tables: PageTables, starts: Sequence[int], ends: Sequence[int]) -> None:
        """The references are counted anew from the tables, so that an interrupt cannot leave a count wrong."""
        rows = list(map(list, tables.rows))
        group = KvGroup(tables.ring, sum(map(len, rows)), chain.from_iterable(rows))
        writes = ((row, start, end) for row, start, end in zip(rows, starts, ends, strict=True) if start < end)
        copies = [copy for row, start, end in writes for copy in group.prepare(row, start, end, end)]
        self.copy_pages(tables.ring, copies)
        self.stores = self.with_tables(self.tables | {tables.ring: replace(tables, rows=rows)}).stores
