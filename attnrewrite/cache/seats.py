"""Where the rows of a cache lie in a store's tensors. Each row has one region of slots, as long as it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.pages import PAGE, Pages, gather, spread
from attnrewrite.ir.specs import StoreSpec
from attnrewrite.support.devices import to_device

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Seats:
    capacity: int
    """A row's ring goes round once it passes this many slots. Until then the row may have fewer."""
    slots: tuple[int, ...]
    """Those of each row."""
    is_regular: bool = False
    """All rows have equally many, and the tensors are [rows, heads, slots, size]."""

    @cached_property
    def firsts(self) -> list[int]:
        return list(accumulate(self.slots, initial=0))

    @cached_property
    def pages(self) -> Pages:
        return Pages(self.capacity, [range(*ends, PAGE) for ends in pairwise(self.firsts)], self.is_regular)

    def shape(self, heads: int, size: int) -> tuple[int, int, int, int]:
        return (len(self.slots), heads, self.slots[0], size) if self.is_regular else (1, heads, self.firsts[-1], size)

    def view(self, tensor: Tensor, rows: slice) -> Tensor:
        """Neighbouring rows that have equally many slots, as [rows, heads, slots, size]."""
        if self.is_regular:
            return tensor[rows]
        own = tensor[0, :, self.firsts[rows.start] : self.firsts[rows.stop]]
        return torch.unflatten(own, 1, (rows.stop - rows.start, self.slots[rows.start])).transpose(0, 1)

    def holds(self, other: "Seats") -> bool:
        """Whether every slot of `other` is one of these, with the same token in it."""
        return self.capacity == other.capacity and all(a >= b for a, b in zip(self.slots, other.slots, strict=True))


class Held(NamedTuple):
    """The tensors of one store."""

    tensors: Tensors
    seats: Seats

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def cloned(self) -> "Held":
        return Held(cloned(self.tensors), self.seats)

    def write(self, rows: slice, slot: int, values: Tensors) -> None:
        """Put [rows, heads, count, size] into each tensor, from the rows' own `slot` on."""
        for tensor, own in zip(self.tensors, values, strict=True):
            for row, piece in enumerate(own, rows.start):  # The rows need not have equally many slots any more.
                self.seats.view(tensor, slice(row, row + 1))[0].narrow(1, slot, piece.shape[1]).copy_(piece)

    def reordered(self, rows: Sequence[int]) -> "Held":
        """A copy whose row i is row `rows[i]` of this one."""
        old, device = self.seats, self.tensors[0].device
        seats = Seats(old.capacity, tuple(old.slots[row] for row in rows), old.is_regular)
        with torch.inference_mode(False):
            if old.is_regular:
                index = to_device(rows, device)
                return Held(tuple(tensor.index_select(0, index) for tensor in self.tensors), seats)
            index = to_device(spread([old.firsts[row] for row in rows], seats.slots)[1], device)
            return Held(tuple(gather(tensor, index) for tensor in self.tensors), seats)

    def moved(
        self, seats: Seats, spec: StoreSpec, lengths: Sequence[int], device: torch.device | None = None
    ) -> "Held":
        """A copy with other seats. A smaller ring holds the sinks and as many of the latest tokens as it can."""
        old = self.seats
        with torch.inference_mode(False):
            new = tuple(x.new_zeros(seats.shape(x.shape[1], x.shape[3]), device=device) for x in self.tensors)
        for rows in alike(old.slots, seats.slots, lengths):
            if seats.capacity == old.capacity:
                moves = [(0, 0, min(old.slots[rows.start], seats.slots[rows.start]))]
            else:
                moves = list(_moves(spec, lengths[rows.start], old.capacity, seats.capacity))
            for into, out_of in zip(new, self.tensors, strict=True):
                into, out_of = seats.view(into, rows), old.view(out_of, rows)
                for source, target, count in moves:
                    into.narrow(2, target, count).copy_(out_of.narrow(2, source, count))
        return Held(new, seats)


def cloned(tensors: Tensors) -> Tensors:
    with torch.inference_mode(False):
        return tuple(tensor.clone() for tensor in tensors)


def alike(*columns: Sequence[int]) -> Iterator[slice]:
    """The runs of neighbouring rows that agree in every column."""
    row = 0
    for _, equal in groupby(zip(*columns, strict=True)):
        yield slice(row, row := row + len(list(equal)))


def _moves(spec: StoreSpec, length: int, old: int, new: int) -> Iterator[tuple[int, int, int]]:
    """From one capacity to another, as runs of (old slot, new slot, count)."""
    kept = min(old, new)
    for first, stop in [(0, length)] if length <= kept else [(0, spec.sinks), (length - kept + spec.sinks, length)]:
        for token, source, count in spec.runs(first, stop, old):
            for moved, target, run in spec.runs(token, token + count, new):
                yield source + moved - token, target, run
