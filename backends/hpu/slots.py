"""Where tokens lie in a store, worked out from tensors so that one compiled graph serves every position."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnrewrite.ir.specs import StoreSpec


class Blocks(NamedTuple):
    """The pages of one kind of store that a decode step of a pool reads, for all rows in one list."""

    pages: Tensor
    """int64 [3, blocks]: each one's number in the store, its row or else -1, and its first slot in that row."""
    writes: Tensor
    """int64 [2, rows]: the row whose new token is written, and the store's slot for it. Spare rows repeat the first."""
    capacity: int


class Placement(NamedTuple):
    """Where a step's tokens belong. Only its numbers and its tensors' shapes are fixed in compiled code."""

    extents: Tensor
    width: int
    bucket: int
    blocks: tuple[Blocks, ...] = ()
    """For each kind of store, if they are a pool's."""

    @property
    def shapes(self) -> Any:
        return self.extents.shape, self.width, self.bucket, *((x.pages.shape, x.capacity) for x in self.blocks)


class Frame:
    """A step as a compiled region sees it."""

    def __init__(self, placement: Placement) -> None:
        extents, width = placement.extents, placement.width
        self.extents = extents
        self.bucket = placement.bucket
        self.blocks = placement.blocks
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


def shaped(memory: Tensor, heads: int, frame: Frame) -> Tensor:
    """A `flat` store as [batch, heads, slots, size], or a pool's as [1, heads, slots, size]."""
    return memory.view(1 if frame.blocks else frame.tokens.shape[0], heads, -1, memory.shape[1])


class Append:
    def __init__(self, spec: StoreSpec, kind: int) -> None:
        """`kind` is the stores' place in `frame.blocks`."""
        self.spec = spec
        self.kind = kind

    def __call__(self, stores: Sequence[Tensor], chunks: Sequence[Tensor], frame: Frame) -> None:
        """The stores are `flat`, since `hpu_backend` writes in place only into an input itself, and not into a view."""
        batch, width = frame.tokens.shape
        for memory, chunk in zip(stores, chunks, strict=True):
            _, heads, _, size = chunk.shape
            if frame.blocks:
                rows, slots = frame.blocks[self.kind].writes
                each = torch.arange(heads, device=chunk.device)[:, None]
                values = chunk.reshape(-1, size).index_select(0, (each * batch + rows).flatten())
                memory.index_copy_(0, (each * (memory.shape[0] // heads) + slots).flatten(), values)
                continue
            firsts = torch.arange(heads * batch, device=chunk.device).view(heads, batch, 1).transpose(0, 1) * width
            write(self.spec, memory, _selected(chunk.reshape(-1, size), firsts + frame.columns[:, None]), frame)
