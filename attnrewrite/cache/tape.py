"""Lets a hybrid's cache be cropped while drafts are being checked.

A state cannot give a token back. So the tape keeps an earlier copy of the states, and what the mixers have been given
since. A crop runs the mixers alone again, on the tokens that stay.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.base import Replay, Step
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.cache.seats import Tensors, cloned

LONGEST_CROP = 256
"""The tape always reaches back this many tokens. It drops older ones, since a long prompt's would fill the memory."""


class _Frame(NamedTuple):
    state_rows: StateRows
    before: Tensors | None
    """The states before the step, on some frames and always on the first."""
    replays: list[Replay]


@dataclass
class Tape:
    mixers: int
    frames: list[_Frame] = field(default_factory=list)

    def copy(self) -> "Tape":
        return Tape(self.mixers, list(self.frames))

    @contextmanager
    def recording(self, step: Step, stores: Sequence[Tensor]) -> Iterator[None]:
        """Adds the step that runs meanwhile. `stores` ends with the mixers' states."""
        states, width = tuple(stores[-self.mixers :]), max(step.counts)
        copies = [index for index, frame in enumerate(self.frames) if frame.before is not None]
        is_due = not copies or width >= LONGEST_CROP or self._tokens_from(copies[-1]) >= LONGEST_CROP
        enough = [index for index in copies if self._tokens_from(index) + width >= LONGEST_CROP]
        del self.frames[: len(self.frames) if width >= LONGEST_CROP else max(enough, default=0)]
        before = cloned(states) if is_due else None
        step.replays = {}
        yield
        self.frames.append(_Frame(step.state_rows, before, [step.replays[id(state)] for state in states]))

    @torch.no_grad()
    def states_at(self, lengths: Sequence[int]) -> Tensors | None:
        """New tensors with the states of rows that have these lengths, or None if the tape begins later."""
        for index, frame in reversed(list(enumerate(self.frames))):
            if frame.before is not None and all(map(int.__le__, frame.state_rows.starts, lengths)):
                states = cloned(frame.before)
                for state_rows, _, replays in self.frames[index:]:
                    kept = state_rows.up_to(lengths)
                    for state, replay in zip(states, replays, strict=True):
                        replay(kept, state)
                return states
        return None

    def _tokens_from(self, index: int) -> int:
        return sum(max(frame.state_rows.counts) for frame in self.frames[index:])
