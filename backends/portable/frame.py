"""A step that changes no input, for any batch, width and length.

A chunk attends to the cache as it was and to itself, and is written afterwards. So it may be wider than the ring.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.dense.frame import Frame, T, ring_tokens, vectors_at
from attnrewrite.ir.specs import Retention


@dataclass
class Carried:
    """A store's tensor [batch, heads, slots, size], or a mixer's state. The graph fills in all but `past`."""

    past: Tensor
    present: Tensor = field(init=False)
    joined: Tensor = field(init=False)
    """For a store: its slots before the step, followed by the chunk."""


class PortableFrame(Frame):
    has_fixed_shapes = False

    def __init__(self, start: Tensor, count: Tensor, width: int, capacities: dict[Retention, int]) -> None:
        """A ring goes round at its capacity. Its tensors may have fewer slots until they are needed."""
        super().__init__(start, count, width)
        self.capacities = capacities
        self.shared: dict[Any, Any] = {}

    def append(self, stores: Sequence[Carried], chunks: Sequence[Tensor], spec: Retention) -> None:
        """Each slot fetches its token, so no two writes can meet in one slot."""
        _, heads, slots, _ = stores[0].past.shape
        sources = self.once((spec, heads), lambda: self._sources(heads, slots, spec))
        for store, chunk in zip(stores, chunks, strict=True):
            # A format may carry a part in a wider dtype than its own.
            store.joined = torch.cat([store.past.to(chunk.dtype), self.unpacked(chunk)], 2)
            store.present = vectors_at(store.joined, sources).to(store.past.dtype)

    def read(self, store: Carried, heads: int, spec: Retention) -> Tensor:
        return store.joined

    def tokens(self, slots: int, spec: Retention) -> Tensor:
        # A padding column's key lies past every real query's position, so causality hides it.
        past = self._held(slots - self.width, self.start, spec)
        return torch.cat([torch.where(past < 0, self.end, past), self.start + self.arange(self.width)], 1)

    def once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self.shared:
            self.shared[key] = make()
        shared: T = self.shared[key]
        return shared

    def _held(self, slots: int, lengths: Tensor, spec: Retention) -> Tensor:
        """The token in each slot, as [batch, slots], when rows hold `lengths` [batch, 1] tokens. -1 is empty."""
        own, capacity = self.arange(slots), self.capacities[spec]
        return torch.where(own < lengths.clamp(max=capacity), ring_tokens(own, lengths - 1, spec.sinks, capacity), -1)

    def _sources(self, heads: int, slots: int, spec: Retention) -> Tensor:
        """[batch, heads, slots]: the vector of `joined` that each slot holds after the step."""
        column = self._held(slots, self.end, spec) - self.start
        firsts = (self.arange(self.batch)[:, None] * heads + self.arange(heads)) * (slots + self.width)
        return firsts[..., None] + torch.where(column >= 0, slots + column, self.arange(slots))[:, None]
