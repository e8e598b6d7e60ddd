"""What the runtime and a backend expect of each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.devices import to_device
from attnrewrite.ir.program import Program
from attnrewrite.ir.reference import FP8_MAX


@dataclass
class Step:
    """One run of the graph: `width` columns a row, of which the first `counts[row]` follow `starts[row]` tokens."""

    starts: Sequence[int]
    counts: Sequence[int]
    width: int
    bucket: int
    """The longest row after this step, rounded up to its bucket."""
    device: torch.device
    memo: dict[Any, Any] = field(default_factory=dict)
    """For what all layers can share, such as a tile's mask."""

    @cached_property
    def extents(self) -> Tensor:
        """`starts` and `counts` on the device, as int64 [2, batch]."""
        return to_device([self.starts, self.counts], self.device)

    @cached_property
    def runs(self) -> list[tuple[slice, int, int]]:
        """Neighbouring rows in the same state, as (rows, start, count). Rows of padding are left out."""
        runs, row = [], 0
        for (start, count), equal in groupby(zip(self.starts, self.counts, strict=True)):
            rows = slice(row, row := row + len(list(equal)))
            runs += [(rows, start, count)] if count else []
        return runs


class Executable(Protocol):
    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        """Logits [1, K, vocabulary] from packed tokens [1, N], their positions [N] and the indices to keep [K]."""


class Backend:
    name: str
    fp8_max = FP8_MAX
    """The largest FP8 value on this hardware, from which static scales are worked out."""
    compiles_store_shapes = False
    """Whether a store of another size means another compilation."""

    def lower(self, program: Program, fuse: bool) -> Executable:
        """Raises BackendUnavailable for anything in the program that it cannot honour."""
        raise NotImplementedError

    def describe(self, attention: Node) -> str:
        """How one attention op is lowered, in a few words."""
        raise NotImplementedError

    def padded_width(self, width: int, chunk: int) -> int:
        """The width at which a chunk of `width` columns runs. Backends that compile each shape round it up."""
        return width

    def width_class(self, width: int) -> int:
        """Widths of one class share their compiled code."""
        return min(width, 2)
