"""Where tokens lie in a store, worked out from tensors so that one compiled graph serves every position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnrewrite.ir.specs import StoreSpec


class Frame:
    """A step as the compiled graph sees it. Only its shapes and `bucket` are fixed."""

    def __init__(self, extents: Tensor, width: int, bucket: int) -> None:
        self.extents, self.bucket = extents, bucket
        start, count = extents[0, :, None], extents[1, :, None]
        columns = torch.arange(width, device=extents.device)
        self.real = columns < count
        """[batch, width]"""
        self.last = (start + count - 1).clamp(min=0)
        """[batch, 1]: each row's newest token."""
        self.tokens = torch.minimum(start + columns, self.last)
        """[batch, width]: padding repeats the newest token, so that every query has a key to see."""
        self.columns = (self.tokens - start).clamp(min=0)
        """[batch, width]: the column that each of `tokens` comes from."""
        self.masks: dict[Any, Tensor] = {}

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


def _index(store: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, heads = (torch.arange(size, device=store.device) for size in store.shape[:2])
    return rows[:, None, None], heads[:, None], slots[:, None]


def read(spec: StoreSpec, store: Tensor, tokens: Tensor) -> Tensor:
    """Tokens [batch, count] of a store, as [batch, heads, count, size]."""
    return store[_index(store, _slots(spec, store, tokens))]


def write(spec: StoreSpec, store: Tensor, values: Tensor, frame: Frame) -> None:
    """Put `values` where `frame.tokens` belong. Repeated tokens carry equal values, so their order is of no account."""
    index = _index(store, _slots(spec, store, frame.tokens))
    store.index_put_(index, torch.where(frame.real[:, :1, None, None], values, store[index]))


def _slots(spec: StoreSpec, store: Tensor, tokens: Tensor) -> Tensor:
    # A young store can be smaller than its sinks.
    return spec.slots(tokens, store.shape[2]).clamp(max=store.shape[2] - 1)


class Append:
    def __init__(self, spec: StoreSpec) -> None:
        self.spec = spec

    def __call__(self, stores: Sequence[Tensor], chunks: Sequence[Tensor], frame: Frame) -> None:
        for store, chunk in zip(stores, chunks, strict=True):
            write(self.spec, store, frame.unpacked(chunk)[_index(store, frame.columns)], frame)
