"""The tensors behind the pages, and the page tables of the rows that lie in them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.pages import Numbers, Pages, movable, spread
from attnrewrite.cache.allocator import STATES, Copy, Ring
from attnrewrite.cache.layout import Layout
from attnrewrite.ir.specs import StoreSpec
from attnrewrite.support.devices import to_device

Tensors = tuple[Tensor, ...]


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

    @cached_property
    def pages(self) -> Pages:
        return Pages(self.ring.capacity, self.rows, self.is_regular)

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


class Slots:
    """Some slots of a KV group, to read or write in any of its tensors."""

    def __init__(self, ring: Ring, numbers: Numbers) -> None:
        """`numbers` [blocks, count] are read as [blocks, heads, count, size]. One block needs no axis."""
        self._are_states, self._numbers = ring == STATES, np.atleast_2d(numbers)
        self._indices: dict[tuple[int, ...], Tensor] = {}

    @classmethod
    def of_pages(cls, ring: Ring, pages: Sequence[int]) -> "Slots":
        return cls(ring, spread(pages, [ring.page_size] * len(pages))[1])

    def read(self, tensor: Tensor) -> Tensor:
        values = self._vectors(tensor).index_select(0, self._index(tensor)).view(tensor.dtype)
        blocks, count = self._numbers.shape
        return values if self._are_states else values.view(blocks, tensor.shape[1], count, tensor.shape[3])

    def write(self, tensor: Tensor, values: Tensor) -> None:
        self._vectors(tensor).index_copy_(0, self._index(tensor), self._vectors(values))

    def clear(self, tensor: Tensor) -> None:
        vectors, index = self._vectors(tensor), self._index(tensor)
        vectors.index_copy_(0, index, vectors.new_zeros(()).expand(len(index), *vectors.shape[1:]))

    def _vectors(self, tensor: Tensor) -> Tensor:
        """Gaudi moves FP8 along the first axis alone."""
        return movable(tensor if self._are_states else tensor.flatten(0, 2))

    def _index(self, tensor: Tensor) -> Tensor:
        heads, slots = key = (1, 1) if self._are_states else tuple(tensor.shape[1:3])
        if key not in self._indices:
            blocks, inside = np.divmod(self._numbers[:, None], max(slots, 1))
            index = (blocks * heads + np.arange(heads)[:, None]) * slots + inside
            self._indices[key] = to_device(index.ravel(), tensor.device)
        return self._indices[key]


class Paged(NamedTuple):
    """The tensors of one store, or the states of all mixers."""

    tensors: Tensors
    tables: PageTables


class Pool:
    """Has an entry for each store of the layout, and in a hybrid a last one for the states."""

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

    @property
    def tensors(self) -> list[Tensor]:
        """In the order in which the graph takes them."""
        return [tensor for store in self.stores for tensor in store.tensors]

    @property
    def tables(self) -> dict[Ring, PageTables]:
        return {store.tables.ring: store.tables for store in self.stores}

    @property
    def pages(self) -> dict[StoreSpec, Pages]:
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
            sources, targets = (Slots.of_pages(ring, pages) for pages in zip(*copies, strict=True))
            # All are read before any is written: one copy's source may already be another's target.
            for tensor in self.tensors_of(ring):
                targets.write(tensor, sources.read(tensor))
