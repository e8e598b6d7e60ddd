"""Where the rows of a step lie in the stores. The host works all of it out, so that no kernel picks a slot to write.

A store is packed as the tokens are: [1, heads, slots, size] for all rows together. Each row numbers its own slots
from 0, as `StoreSpec` says, and its page table turns those into slots of the store.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnrewrite.ir.specs import StoreSpec
from attnrewrite.support.devices import to_device

PAGE = 64
Numbers = NDArray[np.int64]


class Pages(NamedTuple):
    """The memory of some rows, in all stores that have one `StoreSpec`."""

    capacity: int
    """A row's tokens go round its ring once they pass this many slots. FULL if they never do."""
    rows: Sequence[Sequence[int]]
    """For each row, the store's slot at which each of its pages begins. A last page may be shorter than PAGE."""
    is_regular: bool = False
    """For a backend that pads: the stores are [rows, heads, slots, size], and their slots count on from row to row."""


@dataclass
class StepTable:
    """`Pages` for one step, in which each row gets `counts[row]` tokens after `starts[row]`."""

    spec: StoreSpec
    pages: Pages
    starts: Sequence[int]
    counts: Sequence[int]
    bucket: int
    device: torch.device

    @property
    def capacity(self) -> int:
        return self.pages.capacity

    @cached_property
    def waits(self) -> list[bool]:
        """The rows whose new tokens would overwrite keys that the step still reads. Never a row with one token.

        Attention reads those tokens from the chunk, and they go into the ring when the step has ended.
        """
        spare = self.capacity - self.spec.sinks - self.spec.reach + 1
        return [start + count > self.capacity and count > spare for start, count in self._extents]

    @cached_property
    def has_deferred(self) -> bool:
        return any(self.waits)

    @cached_property
    def firsts(self) -> Numbers:
        """`pages.rows` as [rows, pages], with zeros after a row's last. One bucket gives one shape."""
        longest = max(self.bucket, *(start + count for start, count in self._extents))
        firsts = np.zeros((len(self.starts), -(-min(longest, self.capacity) // PAGE)), np.int64)
        for into, own in zip(firsts, self.pages.rows, strict=True):
            into[: len(own)] = own[: len(into)]
        return firsts

    @cached_property
    def on_device(self) -> Tensor:
        return to_device(self.firsts, self.device)

    @cached_property
    def slots(self) -> Tensor:
        """The store's slot for each of the step's packed tokens, on the device. -1 in a row that waits."""
        if self.counts == [1]:  # After a step the processor's caches are cold, and each call of numpy costs dearly.
            page, offset = divmod(self.spec.runs(self.starts[0], self.starts[0] + 1, self.capacity)[0][1], PAGE)
            return to_device(self.firsts[:, page] + offset, self.device)
        rows, tokens = self.tokens
        return to_device(np.where(np.array(self.waits)[rows], -1, self.locate(rows, tokens)), self.device)

    @cached_property
    def early(self) -> tuple[Tensor, Tensor]:
        """The packed tokens that are written before attention, and their slots."""
        return self._moves(~np.array(self.waits)[self.tokens[0]])

    @cached_property
    def late(self) -> tuple[Tensor, Tensor]:
        """The packed tokens that are written after the step, and their slots. No two of them share one."""
        return self._moves(np.array(self.waits)[self.tokens[0]] & self.lasting)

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

    def past(self) -> tuple[Numbers, Numbers]:
        """The row and the number of each earlier token that the step may read."""
        starts = np.where(self.counts, self.starts, 0)
        recent = (starts - self.spec.reach + 1).clip(min=self.spec.sinks)
        sinks = spread(np.zeros_like(starts), starts.clip(max=self.spec.sinks))
        rows, tokens = np.concatenate([sinks, spread(recent, (starts - recent).clip(min=0))], 1)
        return rows, tokens

    def locate(self, rows: Numbers, tokens: Numbers) -> Numbers:
        """The store's slot of each of these tokens, which belong to these rows."""
        return self.place(rows, self.spec.slots_on_host(tokens, self.capacity))

    def place(self, rows: Numbers, slots: Numbers) -> Numbers:
        """The store's slot for each of the rows' own."""
        placed: Numbers = self.firsts[rows, slots // PAGE] + slots % PAGE
        return placed

    @cached_property
    def _extents(self) -> list[tuple[int, int]]:
        return list(zip(self.starts, self.counts, strict=True))

    def _moves(self, chosen: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        rows, tokens = self.tokens
        places = np.stack([np.flatnonzero(chosen), self.locate(rows[chosen], tokens[chosen])])
        sources, targets = to_device(places, self.device)
        return sources, targets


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
