"""A batch as documents: runs of real tokens that attend to nothing outside themselves."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from attnrewrite.errors import InputError
from attnrewrite.ir.nodes import TOKENS
from attnrewrite.runtime.inputs import real_tokens


@dataclass(frozen=True)
class Documents:
    batch: int
    columns: int
    places: Tensor
    """Where each real token lies in the flattened batch."""
    positions: Tensor
    """Its number in its document."""
    lengths: list[int]

    @staticmethod
    def of(tokens: Tensor, mask: Tensor | None, position_ids: Any, device: torch.device) -> "Documents":
        """Each row is one, unless its `position_ids` restart at 0."""
        batch, columns = tokens.shape[:2]
        real = real_tokens(mask, batch, columns)
        real = torch.ones(batch, columns, dtype=torch.bool, device="cpu") if real is None else real
        positions = counted = (real.cumsum(1) - 1)[real]
        if not len(counted):
            raise InputError("attention_mask hides every token. Give at least one real token.")
        if position_ids is not None:
            if not isinstance(position_ids, Tensor) or position_ids.shape not in ((1, columns), (batch, columns)):
                raise InputError(f"position_ids must be a tensor of the shape [{batch}, {columns}], as the tokens are")
            positions = position_ids.cpu().long().expand(batch, columns)[real]
            if not ((positions == 0) | ((positions == positions.roll(1) + 1) & (counted > 0))).all():
                raise InputError(
                    "position_ids must number each row's real tokens in order, from 0 for each document in it"
                )
        starts = (positions == 0).nonzero()[:, 0].tolist()
        lengths = [stop - start for start, stop in pairwise([*starts, len(positions)])]
        return Documents(batch, columns, real.flatten().nonzero()[:, 0].to(device), positions.to(device), lengths)

    @cached_property
    def starts(self) -> Tensor:
        """For each token, the first of its document."""
        return torch.arange(len(self.positions), device=self.positions.device) - self.positions

    @property
    def share_rows(self) -> bool:
        return len(self.lengths) > len((self.places // self.columns).unique())

    def each(self) -> list["Documents"]:
        spans = (slice(*ends) for ends in pairwise(accumulate(self.lengths, initial=0)))
        return [
            replace(self, places=self.places[x], positions=self.positions[x], lengths=[x.stop - x.start]) for x in spans
        ]

    def packed(self, x: Tensor) -> Tensor:
        """From [batch, columns, ...] to the real tokens [1, N, ...]."""
        return x.to(self.places.device).flatten(0, 1).index_select(0, self.places)[None]

    def unpacked(self, x: Tensor, traced: tuple[int, ...] = (1, TOKENS)) -> Tensor:
        """The other way, with zeros for padding. `traced` is the shape of `x` in the graph."""
        axis, size = traced.index(TOKENS), self.batch * self.columns
        if len(self.places) < size:
            x = x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]).index_copy(axis, self.places, x)
        return x.reshape(*x.shape[: axis - 1], self.batch, self.columns, *x.shape[axis + 1 :]) if axis else x
