"""Remembers which columns of a cache were masked, so that a later mask cannot silently say otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnrewrite.errors import InputError

Gaps = tuple[tuple[int, int], ...]
"""Runs of masked columns in one row, as (first, stop), in order."""


@dataclass(frozen=True)
class Padding:
    rows: tuple[Gaps, ...] = ()
    """Empty until some column is masked."""
    unplaced: int = 0
    """Among this many first columns only the number of masked ones is known, and they are listed as if on the left."""

    def extended(self, real: Tensor | None, first: int) -> "Padding":
        """After a chunk that starts at column `first`, whose real tokens are `real` [batch, columns]."""
        if real is None:
            return self
        rows = [list(gaps) for gaps in self.rows or [()] * len(real)]
        edges = torch.nn.functional.pad(real, (1, 1), value=True).diff().nonzero().reshape(-1, 4).tolist()
        for row, start, _, stop in edges:
            joins = rows[row] and rows[row][-1][1] == first + start
            rows[row].append((rows[row].pop()[0] if joins else first + start, first + stop))
        return replace(self, rows=tuple(map(tuple, rows)))

    def reordered(self, rows: Sequence[int]) -> "Padding":
        return replace(self, rows=tuple(self.rows[row] for row in rows)) if self.rows else self

    def check(self, past: Tensor, columns: int) -> None:
        """`past` is what a mask says of the last of the cache's `columns`. It must say what was said then."""
        first = columns - past.shape[1]
        given = past.cpu() != 0
        if self.unplaced > first:
            given[:, : self.unplaced - first] = given[:, : self.unplaced - first].sort().values
        cached = torch.ones_like(given)
        for row, gaps in enumerate(self.rows):
            for start, stop in gaps:
                cached[row, max(start - first, 0) : max(stop - first, 0)] = False
        if torch.equal(given, cached):
            return
        row, column = (given != cached).nonzero()[0].tolist()
        where = f"column {first + column} of row {row}"
        if cached[row, column]:
            raise InputError(
                f"attention_mask hides {where}, which is already in the cache and has shaped the tokens after it. "
                "Mask a token when it is first fed, or crop or reset the cache and feed the sequence again. "
                "If generate made this mask from the pad token, pass one yourself."
            )
        raise InputError(
            f"attention_mask shows {where}, which was masked when it was fed and so is not in the cache. "
            "Pass the same mask for the earlier columns, or reset the cache and feed the sequence again."
        )
