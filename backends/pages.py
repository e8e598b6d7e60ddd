"""Where the rows of a step lie in the stores. The host works all of it out, so that no kernel picks a slot to write.

A store is packed as the tokens are: [1, heads, slots, size] for all rows together. Each row numbers its own slots
from 0, as `Retention` says, and its page table turns those into slots of the store.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnrewrite.ir.specs import PAGE, Retention
from attnrewrite.support.devices import to_device

Numbers = NDArray[np.int64]


class Pages(NamedTuple):
    """The memory of some rows, in all stores that have one `Retention`."""

    capacity: int
    """A row's tokens go round its ring once they pass this many slots. FULL if they never do."""
    rows: Sequence[Sequence[int]]
    """For each row, the store's slot at which each of its pages begins. A last page may be shorter than PAGE."""
    is_regular: bool = False
    """For a backend that pads: the stores are [rows, heads, slots, size], and their slots count on from row to row."""


@dataclass
class StepTable:
    """`Pages` for one step, in which each row gets `counts[row]` tokens after `starts[row]`."""

    spec: Retention
    pages: Pages
    starts: Sequence[int]
    counts: Sequence[int]
    bucket: int
    device: torch.device

    @property
    def capacity(self) -> int:
        return self.pages.capacity

    @cached_property
    def is_deferred(self) -> list[bool]:
        """The rows whose new tokens would overwrite keys that the step still reads. Never a row with one token.

        Attention reads those tokens from the chunk, and they go into the ring when the step has ended.
        """
        spare = self.capacity - self.spec.sinks - self.spec.reach + 1
        rows = zip(self.starts, self.counts, strict=True)
        return [start + count > self.capacity and count > spare for start, count in rows]

    @cached_property
    def has_deferred(self) -> bool:
        return any(self.is_deferred)

    @cached_property
    def firsts(self) -> Numbers:
        """`pages.rows` as [rows, pages], with zeros after a row's last. One bucket gives one shape."""
        longest = max(self.bucket, *map(operator.add, self.starts, self.counts))
        firsts = np.zeros((len(self.starts), -(-min(longest, self.capacity) // PAGE)), np.int64)
        for into, own in zip(firsts, self.pages.rows, strict=True):
            into[: len(own)] = own[: len(into)]
        return firsts

    @cached_property
    def on_device(self) -> Tensor:
        return to_device(self.firsts, self.device)

    @cached_property
    def slots(self) -> Tensor:
        """The store's slot for each of the step's packed tokens, on the device. -1 where the write is deferred."""
        if self.counts == [1]:  # After a step the processor's caches are cold, and each call of numpy costs dearly.
            page, offset = divmod(self.spec.runs(self.starts[0], self.starts[0] + 1, self.capacity)[0][1], PAGE)
            return to_device(self.firsts[:, page] + offset, self.device)
        rows, tokens = self.tokens
        return to_device(np.where(np.array(self.is_deferred)[rows], -1, self.locate(rows, tokens)), self.device)

    @cached_property
    def early(self) -> tuple[Tensor, Tensor]:
        """The packed tokens that are written before attention, and their slots."""
        return self._moves(~np.array(self.is_deferred)[self.tokens[0]])

    @cached_property
    def late(self) -> tuple[Tensor, Tensor]:
        """The packed tokens that are written after the step, and their slots. No two of them share one."""
        return self._moves(np.array(self.is_deferred)[self.tokens[0]] & self.lasting)

    @cached_property
    def tokens(self) -> tuple[Numbers, Numbers]:
        """The row and the number of each packed token."""
        return spread(self.starts, self.counts)

    @cached_property
    def lasting(self) -> NDArray[np.bool_]:
        """The packed tokens that no later one of this step replaces."""
        rows, tokens = self.tokens
        oldest = np.add(self.starts, self.counts) - (self.capacity - self.spec.sinks)
        lasting: NDArray[np.bool_] = (tokens < self.spec.sinks) | (tokens >= oldest[rows])
        return lasting

    def past(self, slots: int) -> Numbers:
        """[rows, slots]: where rings of this size would find the earlier tokens that the step may read. -1 for none."""
        starts = np.where(self.counts, self.starts, 0)
        recent = (starts - self.spec.reach + 1).clip(min=self.spec.sinks)
        sinks = spread(np.zeros_like(starts), starts.clip(max=self.spec.sinks))
        rows, tokens = np.concatenate([sinks, spread(recent, (starts - recent).clip(min=0))], 1)
        places = np.full((len(starts), slots), -1, np.int64)
        places[rows, self.spec.slots_on_host(tokens, slots)] = self.locate(rows, tokens)
        return places

    def locate(self, rows: Numbers, tokens: Numbers) -> Numbers:
        """The store's slot of each of these tokens, which belong to these rows."""
        return self.place(rows, self.spec.slots_on_host(tokens, self.capacity))

    def place(self, rows: Numbers, slots: Numbers) -> Numbers:
        """The store's slot for each of the rows' own."""
        placed: Numbers = self.firsts[rows, slots // PAGE] + slots % PAGE
        return placed

    def _moves(self, chosen: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        rows, tokens = self.tokens
        places = np.stack([np.flatnonzero(chosen), self.locate(rows[chosen], tokens[chosen])])
        sources, targets = to_device(places, self.device)
        return sources, targets


class Slots:
    """Some slots of a KV group, to read or write in any of its tensors."""

    def __init__(self, numbers: Numbers, are_states: bool = False) -> None:
        """`numbers` [blocks, count] are read as [blocks, heads, count, size]. One block needs no axis."""
        self._are_states, self._numbers = are_states, np.atleast_2d(numbers)
        self._indices: dict[tuple[int, ...], Tensor] = {}

    def read(self, tensor: Tensor) -> Tensor:
        values = self._vectors(tensor).index_select(0, self._index(tensor)).view(tensor.dtype)
        blocks, count = self._numbers.shape
        return values if self._are_states else values.view(blocks, tensor.shape[1], count, tensor.shape[3])

    def write(self, tensor: Tensor, values: Tensor) -> None:
        self._vectors(tensor).index_copy_(0, self._index(tensor), self._vectors(values))

    def clear(self, tensor: Tensor) -> None:
        vectors, index = self._vectors(tensor), self._index(tensor)
        zero = torch.zeros((), dtype=vectors.dtype, device=vectors.device)  # Gaudi's `new_zeros` may lack FP8.
        vectors.index_copy_(0, index, zero.expand(len(index), *vectors.shape[1:]))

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


def spread(starts: Sequence[int] | Numbers, counts: Sequence[int] | Numbers) -> tuple[Numbers, Numbers]:
    """`counts[row]` numbers from `starts[row]` on, row after row: the row of each, and the numbers."""
    if len(counts) == 1:
        return np.zeros(counts[0], np.int64), np.arange(starts[0], starts[0] + counts[0], dtype=np.int64)
    sizes = np.asarray(counts, np.int64)
    rows = np.repeat(np.arange(len(sizes)), sizes)
    return rows, np.arange(len(rows)) + (np.asarray(starts, np.int64) - (sizes.cumsum() - sizes))[rows]


def gather(store: Tensor, slots: Tensor) -> Tensor:
    """A copy of some slots of a store, as [1, heads, slots, size]."""
    return movable(store).index_select(2, slots).view(store.dtype)


def scatter(store: Tensor, slots: Tensor, values: Tensor) -> None:
    movable(store).index_copy_(2, slots, movable(values))


def movable(x: Tensor) -> Tensor:
    """On CPUs and CUDA, torch does not index FP8."""
    return x.view(torch.uint8) if x.itemsize == 1 and x.device.type in ("cpu", "cuda") else x
