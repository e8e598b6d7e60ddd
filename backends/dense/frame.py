"""One step's rows, worked out from tensors so that one graph serves every position."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnrewrite.ir.specs import Retention

T = TypeVar("T")


class Frame:
    """Each row has `count` real tokens at the front of its `width` columns, after `start` earlier ones.

    A subclass says how the stores are written and read.
    """

    has_fixed_shapes = True
    """Otherwise the batch, the width and the slots are symbols, and nothing may branch on them."""
    has_sinks_first = False
    """Whether the first slots that are read are those of the sinks."""

    def __init__(self, start: Tensor, count: Tensor, width: int) -> None:
        self.batch = start.shape[0]
        self.width = width
        self.start = start[:, None]
        self.count = count[:, None]
        self.end = self.start + self.count
        self.last = (self.end - 1).clamp(min=0)
        columns = self.arange(width)
        self.real = columns < self.count
        self.positions = torch.minimum(self.start + columns, self.last)
        """Padding repeats its row's last position, which is sure to be inside any table."""

    @property
    def extents(self) -> tuple[Tensor, Tensor]:
        """As in a `Step`, for an op that reads `start` or `count` itself."""
        return self.start[:, 0], self.count[:, 0]

    def append(self, stores: Sequence[Any], chunks: Sequence[Tensor], spec: Retention) -> None:
        raise NotImplementedError

    def read(self, store: Any, heads: int, spec: Retention) -> Tensor:
        """The slots that this step attends to, its own tokens among them, as [batch, heads, slots, size]."""
        raise NotImplementedError

    def tokens(self, slots: int, spec: Retention) -> Tensor:
        """The token in each slot that is read, as [batch, slots]. An empty one has a token that is still to come."""
        raise NotImplementedError

    def is_read(self, slots: int, spec: Retention) -> Tensor:
        """[batch, slots]: those that some real query may see. The others may hold anything."""
        tokens = self.tokens(slots, spec)
        return (tokens < self.end) & (self.count > 0) & ((tokens < spec.sinks) | (tokens > self.start - spec.reach))

    def once(self, key: Any, make: Callable[[], T]) -> T:
        """A frame that spans several layers keeps what they can share."""
        return make()

    def arange(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.start.device)

    def unpacked(self, x: Tensor) -> Tensor:
        """[1, heads, batch * width, size] as [batch, heads, width, size]."""
        return x.reshape(x.shape[1], self.batch, self.width, x.shape[3]).transpose(0, 1)


def packed(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).reshape(1, rows.shape[1], -1, rows.shape[3])


def ring_tokens(slots: Tensor, last: Tensor, sinks: int, capacity: int) -> Tensor:
    """The tokens in these slots of rows whose newest is `last`. A slot not yet written gives the one still to come."""
    later = (last - slots).clamp(min=0)
    return torch.where(slots < sinks, slots, slots + later - later % max(capacity - sinks, 1))


def vectors_at(x: Tensor, places: Tensor) -> Tensor:
    """The vectors of `x`, counted through all its other axes. Gaudi's `index_select` takes FP8, on this one axis."""
    return x.reshape(-1, x.shape[-1]).index_select(0, places.reshape(-1)).reshape(*places.shape, x.shape[-1])
