"""Where tokens lie in a store, worked out from tensors so that one compiled graph serves every position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnrewrite.ir.specs import StoreSpec


class Frame:
    """A step as the compiled graph sees it. Only its shapes and `bucket` are fixed."""

    def __init__(self, extents: Tensor, width: int, bucket: int, memory: Sequence[Tensor] = ()) -> None:
        self.bucket = bucket
        self.memory = memory
        """Each of the graph's stores, `flat`."""
        start, count = extents[0, :, None], extents[1, :, None]
        columns = torch.arange(width, device=extents.device)
        self.real = columns < count
        """[batch, width]"""
        self.last = (start + count - 1).clamp(min=0)
        """[batch, 1]: each row's newest token."""
        self.tokens = torch.minimum(start + columns, self.last)
        """[batch, width]: padding repeats the newest token, so that it writes nothing else to a store."""
        self.columns = (self.tokens - start).clamp(min=0)
        """[batch, width]: the column that each of `tokens` comes from."""
        self.masks: dict[Any, Any] = {}

    def unpacked(self, packed: Tensor) -> Tensor:
        """[1, heads, batch * width, size] as [batch, heads, width, size]."""
        return packed.reshape(packed.shape[1], *self.real.shape, -1).transpose(0, 1)


def packed(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).reshape(1, rows.shape[1], -1, rows.shape[3])


def may_wrap(spec: StoreSpec, bucket: int) -> bool:
    """Otherwise token t is in slot t, and the first `bucket` slots hold them all."""
    return bucket >= spec.sinks + spec.reach


def held_tokens(spec: StoreSpec, last: Tensor, slots: int) -> Tensor:
    """The token in each slot, as [batch, slots]. A slot not yet written gives the one still to come."""
    slot = torch.arange(slots, device=last.device)
    ring = max(slots - spec.sinks, 1)
    turns = (last - slot).clamp(min=0) // ring
    return torch.where(slot < spec.sinks, slot, slot + turns * ring)


def flat(store: Tensor) -> Tensor:
    """The same memory as [batch * heads * slots, size].

    Gaudi's `index_select` and `index_copy_` take FP8, and they index one axis. Its `index_put_` takes none.
    """
    return store.view(-1, store.shape[3])


def read(spec: StoreSpec, store: Tensor, tokens: Tensor) -> Tensor:
    """Tokens [batch, count] of a store, as [batch, heads, count, size]."""
    return _selected(flat(store), _places(spec, tokens, store.shape[1], store.shape[2]))


def write(spec: StoreSpec, memory: Tensor, values: Tensor, frame: Frame) -> None:
    """Put `values` [batch, heads, width, size] into a `flat` store, where `frame.tokens` belong."""
    batch, heads, _, size = values.shape
    places = _places(spec, frame.tokens, heads, memory.shape[0] // (batch * heads))
    # A row of nothing but padding writes back what is there.
    values = torch.where(frame.real[:, :1, None, None], values, _selected(memory, places))
    # Repeated tokens carry equal values, so their order is of no account.
    memory.index_copy_(0, places.flatten(), values.reshape(-1, size))


def _places(spec: StoreSpec, tokens: Tensor, heads: int, slots: int) -> Tensor:
    """Where tokens [batch, count] lie in a `flat` store, as [batch, heads, count]."""
    batch = tokens.shape[0]
    firsts = torch.arange(batch * heads, device=tokens.device).view(batch, heads, 1) * slots
    # A young store can be smaller than its sinks.
    return firsts + spec.slots(tokens, slots).clamp(max=slots - 1)[:, None]


def _selected(vectors: Tensor, places: Tensor) -> Tensor:
    return vectors.index_select(0, places.flatten()).view(*places.shape, vectors.shape[1])


class Append:
    """Writes chunks to the stores that have these numbers in `frame.memory`."""

    def __init__(self, spec: StoreSpec, stores: Sequence[int]) -> None:
        self.spec = spec
        self.stores = stores

    def __call__(self, chunks: Sequence[Tensor], frame: Frame) -> None:
        batch, width = frame.tokens.shape
        for store, chunk in zip(self.stores, chunks, strict=True):
            _, heads, _, size = chunk.shape
            firsts = torch.arange(heads * batch, device=chunk.device).view(heads, batch, 1).transpose(0, 1) * width
            values = _selected(chunk.reshape(-1, size), firsts + frame.columns[:, None])
            write(self.spec, frame.memory[store], values, frame)
