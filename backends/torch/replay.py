"""Under `fuse` on a CPU, a step in which each row decodes is recorded once, and then repeated from native code."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Executable, Step, no_faults, numbers_of, with_numbers
from attnrewrite.backends.kernels import may_skip
from attnrewrite.backends.torch.recording import Recording
from attnrewrite.ir.program import Program

_MOST_BYTES = 2**27
"""Of all recordings' intermediate results. A step that needs over a quarter has too many rows to gain much."""
_MOST_SHAPES = 256


@dataclass
class _Recorded:
    recording: Recording
    inputs: list[Tensor]
    derived: dict[tuple[Any, ...], Tensor]
    logits: Tensor
    nbytes: int

    def results(self, step: Step) -> Tensor:
        if (faults := self.derived.get((no_faults,))) is not None:
            step.derive(no_faults).copy_(faults)
        return self.logits.clone()


class RecordedDecode:
    """One recording serves every cache whose tensors have the same shapes."""

    def __init__(self, execute: Executable, program: Program) -> None:
        self.execute = execute
        self.has_mixers = bool(program.mixers)
        self.weights = [x for x in program.attributes.values() if isinstance(x, Tensor)]
        self.revision = 0
        self.recorded: OrderedDict[Any, _Recorded | None] = OrderedDict()
        """None for a shape that cannot be recorded."""
        self.latest: Any = None
        """The shape of the last step that ran to its end in the usual way. Only that shape is recorded, since many
        come only once, and the first step of a shape compiles."""
        self.derived: list[tuple[Any, ...]] = []
        """What such a step derives from its rows."""
        self.lock = threading.Lock()

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        if step.width != 1 or 0 in step.counts or step.replays is not None or may_skip():
            return self.execute(tokens, positions, keep, step, *stores)
        inputs = [tokens, positions, keep, *numbers_of(step), *([step.state_rows.on_device] if self.has_mixers else [])]
        capacities = (pages.capacity for pages in step.pages.values())
        key = (torch.get_num_threads(), *capacities, *[x.shape for x in (*inputs, *stores)])
        if self.lock.acquire(blocking=False):  # A recording has one set of tensors.
            try:
                if (logits := self._replay(key, inputs, step, stores)) is not None:
                    return logits
            finally:
                self.lock.release()
        logits = self.execute(tokens, positions, keep, step, *stores)
        self.latest, self.derived = key, list(step.derived)
        return logits

    def _replay(self, key: Any, inputs: list[Tensor], step: Step, stores: Sequence[Tensor]) -> Tensor | None:
        if step.revision != self.revision:
            self.revision, self.latest = step.revision, None
            self.recorded.clear()
        if key not in self.recorded:
            return self._record(key, inputs, step, stores) if key == self.latest else None
        self.recorded.move_to_end(key)
        if (recorded := self.recorded[key]) is None:
            return None
        for fixed, new in zip(recorded.inputs, inputs, strict=True):
            fixed.copy_(new)
        for recipe, fixed in recorded.derived.items():
            fixed.copy_(step.derive(*recipe))
        recorded.recording.repeat(stores)
        return recorded.results(step)

    def _record(self, key: Any, inputs: list[Tensor], step: Step, stores: Sequence[Tensor]) -> Tensor:
        recording = Recording(stores)
        with torch.inference_mode(False), torch.no_grad():
            tokens, positions, keep, *numbers = fixed = [tensor.clone() for tensor in inputs]
            state_rows = numbers.pop() if self.has_mixers else None
            watched = _watched(with_numbers(step, numbers), state_rows, recording.spoil)
            watched.derived = {recipe: step.derive(*recipe).clone() for recipe in self.derived}
            with recording.running():
                logits = self.execute(tokens, positions, keep, watched, *stores)
        nbytes = recording.bytes_beside(self.weights)
        is_kept = recording.is_whole and nbytes <= _MOST_BYTES // 4
        recorded = _Recorded(recording, fixed, watched.derived, logits, nbytes)
        self.recorded[key] = recorded if is_kept else None
        while len(self.recorded) > _MOST_SHAPES or sum(x.nbytes for x in self.recorded.values() if x) > _MOST_BYTES:
            self.recorded.popitem(last=False)
        return recorded.results(step)


def _watched(step: Step, state_rows: Tensor | None, notice: Callable[[], None]) -> Step:
    """The step, changed so that a lowering cannot read the rows' lengths or places from the host unnoticed."""
    for table in step.tables.values():
        # The first is false in every such step, and of the second the shape counts.
        _ = table.has_deferred, table.firsts
        table.starts = _Watched(table.starts, notice)
        table.pages = table.pages._replace(rows=_Watched(table.pages.rows, notice))
    if state_rows is not None:
        rows = step.state_rows.by_count[1]
        rows.on_device = state_rows
        rows.starts = _Watched(rows.starts, notice)
        rows.indices = _Watched(rows.indices, notice)
    step.starts = _Watched(step.starts, notice)
    return step


class _Watched(Sequence[Any]):
    def __init__(self, values: Sequence[Any], notice: Callable[[], None]) -> None:
        self.values = values
        self.notice = notice

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        self.notice()
        return self.values[index]
