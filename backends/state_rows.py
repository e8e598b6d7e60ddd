"""Where the rows of a step have their tokens, and their states in a hybrid model.

A mixer's state is one tensor [states, ...] for all rows together, and each row has a *state index* into it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attnrewrite.backends.pages import spread
from attnrewrite.support.devices import to_device


@dataclass
class StateRows:
    """Row r has `counts[r]` tokens from `offsets[r]` on among the packed ones. They follow `starts[r]` earlier ones."""

    starts: Sequence[int]
    counts: Sequence[int]
    offsets: Sequence[int]
    indices: Sequence[int]
    device: torch.device

    @cached_property
    def by_count(self) -> dict[int, "StateRows"]:
        """The rows that have tokens, in groups that have equally many."""
        groups = defaultdict(list)
        for row, count in enumerate(self.counts):
            if count:
                groups[count].append(row)
        return {count: self.only(rows) for count, rows in groups.items()}

    @cached_property
    def on_device(self) -> Tensor:
        """`starts`, `offsets` and `indices`, as int64 [3, rows]."""
        return to_device([self.starts, self.offsets, self.indices], self.device)

    @cached_property
    def tokens(self) -> slice | Tensor:
        """Selects the rows' packed tokens."""
        return self._selector(spread(self.offsets, self.counts)[1].tolist())

    @cached_property
    def places(self) -> slice | Tensor:
        """Selects the rows' states."""
        return self._selector(list(self.indices))

    def only(self, rows: Sequence[int]) -> "StateRows":
        columns = self.starts, self.counts, self.offsets, self.indices
        starts, counts, offsets, indices = ([column[row] for row in rows] for column in columns)
        return StateRows(starts, counts, offsets, indices, self.device)

    def up_to(self, lengths: Sequence[int]) -> "StateRows":
        """Without the tokens that take a row past its length."""
        rows = zip(self.starts, self.counts, lengths, strict=True)
        counts = [max(min(count, length - start), 0) for start, count, length in rows]
        return StateRows(self.starts, counts, self.offsets, self.indices, self.device)

    def read(self, state: Tensor) -> Tensor:
        """The rows' states, to change and then `write`. A row that begins here gets zeros, whatever its state held."""
        own = state[self.places]
        if 0 in self.starts:
            own.masked_fill_((self.on_device[0] == 0).view(-1, *[1] * (state.dim() - 1)), 0)
        return own

    def write(self, state: Tensor, own: Tensor) -> None:
        if isinstance(self.places, Tensor):
            state.index_copy_(0, self.places, own)

    def _selector(self, numbers: list[int]) -> slice | Tensor:
        """A slice gives a view, which saves a copy."""
        first, stop = numbers[0], numbers[0] + len(numbers)
        return slice(first, stop) if numbers == list(range(first, stop)) else to_device(numbers, self.device)
