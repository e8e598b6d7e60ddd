"""One step's rows and stores, worked out from tensors so that one graph serves any batch, width and length.

A chunk attends to the cache as it was and to itself, and is written afterwards. So it may be wider than the ring.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ring:
    """`sinks` fixed slots, then a ring up to `capacity`. A tensor may have fewer slots until they are needed."""

    sinks: int
    capacity: int

    def tokens(self, lengths: Tensor, slots: int) -> Tensor:
        """The token in each slot, as [batch, slots], when rows hold `lengths` [batch, 1] tokens. -1 is empty."""
        slot = torch.arange(slots)
        size = max(self.capacity - self.sinks, 1)
        later = (lengths - 1 - slot).clamp(min=0)
        token = torch.where(slot < self.sinks, slot, slot + later - later % size)
        return torch.where(slot < lengths.clamp(max=self.capacity), token, -1)


@dataclass
class Stored:
    """A cache tensor [batch, heads, slots, size] as it was before the step."""

    past: Tensor
    ring: Ring
    chunk: Tensor = field(init=False)
    """The packed tokens [1, heads, N, size] that follow it, once the graph has come to its `append`."""


def append(stores: Sequence[Stored], chunks: Sequence[Tensor]) -> None:
    for stored, chunk in zip(stores, chunks, strict=True):
        stored.chunk = chunk


class Frame:
    """One call: each row has `count` real tokens at the front of its `width` columns, after `start` earlier ones."""

    def __init__(self, start: Tensor, count: Tensor, width: int) -> None:
        self.start = start[:, None]
        self.count = count[:, None]
        self.batch = start.shape[0]
        self.width = width
        self._shared: dict[Any, Any] = {}

    @cached_property
    def end(self) -> Tensor:
        return self.start + self.count

    @cached_property
    def positions(self) -> Tensor:
        """[batch, width]. Padding repeats its row's last position, which is sure to be inside any table."""
        return torch.minimum(self.start + torch.arange(self.width), (self.end - 1).clamp(min=0))

    def present(self, stored: Stored) -> Tensor:
        """The cache tensor after this step. Each slot fetches its token, so no two writes can meet in one slot."""
        past, chunk = stored.past, stored.chunk
        _, heads, slots, size = past.shape

        def sources() -> tuple[Tensor, Tensor]:
            column = (stored.ring.tokens(self.end, slots) - self.start)[:, None]
            firsts = torch.arange(heads)[:, None] * self.batch + torch.arange(self.batch)[:, None, None]
            return (column >= 0)[..., None], firsts * self.width + column.clamp(min=0)

        is_new, source = self.once((stored.ring, heads), sources)
        return torch.where(is_new, torch.nn.functional.embedding(source, chunk.reshape(-1, size)), past)

    def unpacked(self, packed: Tensor) -> Tensor:
        """[1, heads, batch * width, size] as [batch, heads, width, size]."""
        return packed.reshape(packed.shape[1], self.batch, self.width, packed.shape[3]).transpose(0, 1)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Layers that are alike share their masks and indices."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]
