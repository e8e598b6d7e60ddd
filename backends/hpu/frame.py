"""Where a step's tokens lie in the stores of a cache, or in the pages of a pool.

Stores come flat, as [rows * heads * slots, size]. Gaudi's `index_copy_` takes FP8 and its `index_put_` does not, and
`hpu_backend` writes in place only into an input itself, and not into a view of one. `where` would send FP8 to the CPU,
so all choices are made among indices.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Replay, Step
from attnrewrite.backends.dense.frame import Frame, ring_tokens, vectors_at
from attnrewrite.backends.pages import Numbers, StepTable, spread
from attnrewrite.ir.specs import PAGE, Retention
from attnrewrite.support.devices import to_device


class PageList(NamedTuple):
    """The pages of one KV group that a decode step of a pool reads, in one list for all rows, as in vllm-gaudi."""

    pages: Tensor
    """int64 [3, pages]: each one's number in the store, its row or else -1, and its first slot in that row."""
    writes: Tensor
    """int64 [2, rows]: the row whose new token is written, and the store's slot for it. Spare rows repeat the first."""
    capacity: int


def page_lists(step: Step) -> dict[tuple[int, int], PageList]:
    """For a step whose first rows have one token each.

    The longest list is filled up to a power of two. The others follow from it, so that a warm-up can meet every shape.
    """
    rows, tables = len(step.counts), step.tables.values()
    longest = max([rows, *(int(_pages_read(table).sum()) for table in tables)])
    sizes = (min(longest, rows * -(-table.capacity // PAGE)) for table in tables)
    return {
        (table.spec.sinks, table.spec.reach): _page_list(table, 1 << (size - 1).bit_length())
        for table, size in zip(tables, sizes, strict=True)
    }


def _pages_read(table: StepTable) -> Numbers:
    return -(-np.where(table.counts, np.add(table.starts, table.counts).clip(max=table.capacity), 0) // PAGE)


def _page_list(table: StepTable, size: int) -> PageList:
    counts = np.array(table.counts)
    rows, numbers = spread(np.zeros_like(counts), _pages_read(table))
    pages = np.tile([[table.firsts[0, 0] // PAGE], [-1], [0]], size)
    pages[:, : len(rows)] = table.firsts[rows, numbers] // PAGE, rows, numbers * PAGE
    sources = np.arange(len(counts)) * counts
    slots = table.locate(sources, np.array(table.starts)[sources])
    return PageList(to_device(pages, table.device), to_device(np.stack([sources, slots]), table.device), table.capacity)


class Placement(NamedTuple):
    """Where a step's tokens belong. Only its numbers and its tensors' shapes are fixed in compiled code."""

    extents: Tensor
    width: int
    bucket: int = 0
    page_lists: Mapping[tuple[int, int], PageList] = {}
    """By the stores' sinks and reach, if they are a pool's."""
    replays: dict[int, Replay] | None = None
    """The step's. Compiled code never sees them."""

    @property
    def shapes(self) -> Any:
        lists = ((x.pages.shape, x.capacity) for x in self.page_lists.values())
        return self.extents.shape, self.width, self.bucket, *lists

    def frame(self) -> Frame:
        return PoolFrame(self) if self.page_lists else CacheFrame(self)


class CacheFrame(Frame):
    """Each row has equally many slots. A chunk is appended before it attends."""

    has_sinks_first = True

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement.extents[0], placement.extents[1], placement.width)
        self.bucket = placement.bucket

    def append(self, stores: Sequence[Tensor], chunks: Sequence[Tensor], spec: Retention) -> None:
        # Padding repeats its row's newest token, and a row of nothing but padding repeats another row. Equal values
        # then go to one slot, so their order is of no account.
        rows = torch.where(self.real[:, 0], self.arange(self.batch), self.count.argmax())
        positions = self.positions.index_select(0, rows)
        rows, columns = rows[:, None, None], (positions - self.start.index_select(0, rows))[:, None]
        for store, chunk in zip(stores, chunks, strict=True):
            heads = self.arange(chunk.shape[1])[:, None]
            slots = len(store) // (self.batch * len(heads))
            # A young store can be smaller than its sinks.
            own = spec.slots(positions, slots).clamp(max=slots - 1)
            places = (rows * len(heads) + heads) * slots + own[:, None]
            new = vectors_at(chunk, (heads * self.batch + rows) * self.width + columns)
            store.index_copy_(0, places.flatten(), new.flatten(0, 2))

    def read(self, store: Tensor, heads: int, spec: Retention) -> Tensor:
        """Until a ring may have gone round, token t is in slot t, and the first `bucket` slots hold them all."""
        slots = store.view(self.batch, heads, -1, store.shape[1])
        return slots if self.bucket >= spec.sinks + spec.reach else slots[:, :, : self.bucket]

    def tokens(self, slots: int, spec: Retention) -> Tensor:
        return ring_tokens(self.arange(slots), self.last, spec.sinks, slots)


class PoolFrame(Frame):
    """A decode step on a pool's pages. What it reads has a page where a `CacheFrame` has a row."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement.extents[0], placement.extents[1], 1)
        self.page_lists = placement.page_lists

    def pages(self, spec: Retention) -> "PageFrame":
        return PageFrame(self, self.page_lists[spec.sinks, spec.reach])

    def append(self, stores: Sequence[Tensor], chunks: Sequence[Tensor], spec: Retention) -> None:
        rows, slots = self.page_lists[spec.sinks, spec.reach].writes
        for store, chunk in zip(stores, chunks, strict=True):
            heads = self.arange(chunk.shape[1])[:, None]
            new = vectors_at(chunk, (heads * self.batch + rows).flatten())
            store.index_copy_(0, (heads * (len(store) // len(heads)) + slots).flatten(), new)

    def read(self, store: Tensor, heads: int, spec: Retention) -> Tensor:
        """A slot that no query sees may hold anything, so the row's newest token is read in its place."""
        pages, writes = self.pages(spec), self.page_lists[spec.sinks, spec.reach].writes
        newest = writes[1].index_select(0, pages.rows)[:, None]
        slots = torch.where(pages.is_read(PAGE, spec), pages.numbers[:, None] * PAGE + self.arange(PAGE), newest)
        return vectors_at(store, slots[:, None] + self.arange(heads)[:, None] * (len(store) // heads))

    def is_read(self, slots: int, spec: Retention) -> Tensor:
        return self.pages(spec).is_read(slots, spec)


class PageFrame(Frame):
    """Takes each page of a list for a row, whose query is that of the page's owner."""

    def __init__(self, pool: PoolFrame, listed: PageList) -> None:
        self.numbers, self.owners, self.first_slots = listed.pages
        self.rows = self.owners.clamp(min=0)
        self.capacity = listed.capacity
        super().__init__(pool.start[:, 0].index_select(0, self.rows), (self.owners >= 0).long(), 1)

    def tokens(self, slots: int, spec: Retention) -> Tensor:
        own = self.first_slots[:, None] + self.arange(slots)
        return torch.where(own < self.capacity, ring_tokens(own, self.last, spec.sinks, self.capacity), self.last + 1)

    def unpacked(self, x: Tensor) -> Tensor:
        return x.transpose(0, 2).index_select(0, self.rows)
