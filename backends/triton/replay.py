"""Replays a step that decodes, or checks drafts, as a CUDA graph. A step is hundreds of tiny launches.

There is one graph for each bucket and rounded size, whatever the cache. Lengths, page tables, slots and the places of
the stores are its inputs.
"""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from attnrewrite.backends.base import Executable, Step, no_faults, numbers_of, with_numbers
from attnrewrite.backends.pages import Numbers
from attnrewrite.backends.triton.capturing import Capturer, NeedsHost
from attnrewrite.backends.triton.copier import StatesByToken, TritonCopier
from attnrewrite.backends.triton.moves import NO_TOKEN, Moves
from attnrewrite.backends.triton.tuning import LONGEST_SHORT_ROW
from attnrewrite.ir.specs import Retention

_MOST_GRAPHS, _MOST_TOKENS = 4096, 512
_MOST_TRIES = 3
"""For each shape. A capture can fail for a passing reason, such as a lack of memory."""
_FAULTS = (no_faults,)

Recipe = tuple[Any, ...]
"""The arguments of a `Step.derive`."""


def replayed_rows(rows: int) -> int:
    """1, 2 and 4, and then the multiples of 8."""
    return _power_of_two(rows) if rows <= 8 else -(-rows // 8) * 8


@dataclass
class _Captured:
    graph: Any
    inputs: list[Tensor]
    moves: Moves
    logits: Tensor


@dataclass
class _StepShape:
    """One that has run, which compiles its kernels and shows what it derives."""

    recipes: list[Recipe]
    captured: _Captured | None = None
    tries: int = 0


class CudaGraphs:
    def __init__(self, execute: Executable, device: torch.device, copier: TritonCopier, takes_drafts: bool) -> None:
        self.execute, self.copier = execute, copier
        self.capturer = Capturer(device)
        self.shapes = OrderedDict[Any, _StepShape]()
        self.widest = LONGEST_SHORT_ROW if takes_drafts else 1
        """Of the steps that are captured. It falls once such a step is known to need the host."""
        self.outputs: dict[int, Tensor] = {}
        """By size. Graphs share them, since each would otherwise keep its own logits."""
        # The graphs share one pool of memory, so one at a time runs, and its logits are copied before the next.
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        rows, size = _rounded(step)
        # A replay would overwrite the operands that the mixers keep for taking tokens back.
        if step.width > self.widest or not len(keep) <= size <= _MOST_TOKENS or step.replays is not None:
            return self.execute(tokens, positions, keep, step, *stores)
        own = _filled_up(step, rows, size)
        inputs = [_filled(tokens, size, axis=1), _filled(positions, size), _filled(keep, size), *numbers_of(own)]
        tables = ((table.capacity, table.has_deferred) for table in own.tables.values())
        with self.lock:
            logits = self._run((own.width, own.bucket, *(x.shape for x in inputs), *tables), inputs, own, stores)
        if _FAULTS in own.derived:
            step.derived[_FAULTS] = own.derived[_FAULTS]
        return logits[:, : len(keep)]

    def _run(self, key: Any, inputs: list[Tensor], step: Step, stores: Sequence[Tensor]) -> Tensor:
        if (shape := self.shapes.get(key)) is None:
            logits = self._launch(inputs, step.derived, step, stores, Moves(stores))
            self.shapes[key] = _StepShape(list(step.derived))
            if len(self.shapes) > _MOST_GRAPHS:
                self.shapes.popitem(last=False)
            return logits
        self.shapes.move_to_end(key)
        derived = {recipe: step.derive(*recipe) for recipe in shape.recipes}
        if shape.captured is None and shape.tries < _MOST_TRIES:
            self._try_capture(shape, inputs, derived, step, stores)
        if (captured := shape.captured) is None:
            return self._launch(inputs, derived, step, stores, Moves(stores))
        self.finished.wait()
        for fixed, given in zip(captured.inputs, [*inputs, *derived.values()], strict=True):
            fixed.copy_(given)
        captured.moves.move_to(stores)
        captured.graph.replay()
        logits = captured.logits.clone()
        if _FAULTS in derived:
            derived[_FAULTS].copy_(captured.inputs[len(inputs) + shape.recipes.index(_FAULTS)])
        self.finished.record()
        return logits

    def _launch(
        self, inputs: list[Tensor], derived: dict[Recipe, Tensor], step: Step, stores: Sequence[Tensor], moves: Moves
    ) -> Tensor:
        step = with_numbers(step, inputs[3:])
        step.derived, step.memo[Moves], step.state_rows = derived, moves, StatesByToken(step, self.copier)
        logits = self.execute(inputs[0], inputs[1], inputs[2], step, *stores)
        for table, store, chunk in step.deferred_writes:
            self.copier.put(step, store, step.derive(_late_slots, table.spec), chunk)
        del step.state_rows  # It refers to the step, whose chunks should be freed at once.
        return logits

    def _try_capture(
        self,
        shape: _StepShape,
        inputs: list[Tensor],
        derived: dict[Recipe, Tensor],
        step: Step,
        stores: Sequence[Tensor],
    ) -> None:
        """A capture runs nothing, so one that fails leaves the stores as they were."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                fixed, moves = [tensor.clone() for tensor in (*inputs, *derived.values())], Moves(stores)
                own = dict(zip(derived, fixed[len(inputs) :], strict=True))
                with self.capturer.capturing() as graph:
                    logits = self._in_shared_output(self._launch(fixed[: len(inputs)], own, step, stores, moves))
            shape.captured = _Captured(graph, fixed, moves, logits)
        except RuntimeError as error:
            shape.tries += 1
            if isinstance(error, NeedsHost):
                self.widest = int(step.width > 1)
            warnings.warn(f"a step is slower, since it cannot be a CUDA graph: {error}", stacklevel=1)

    def _in_shared_output(self, logits: Tensor) -> Tensor:
        if (size := _power_of_two(logits.numel())) not in self.outputs:
            self.outputs[size] = logits.new_empty(size)
        return self.outputs[size][: logits.numel()].view(logits.shape).copy_(logits)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _rounded(step: Step) -> tuple[int, int]:
    """The rows and the tokens of its graph. With drafts both vary, so both are rounded coarsely."""
    if step.width == 1:
        return (rows := replayed_rows(len(step.counts))), rows
    return _power_of_two(len(step.counts)), _power_of_two(max(step.size, LONGEST_SHORT_ROW))


def _filled_up(step: Step, rows: int, size: int) -> Step:
    """With empty rows at the end, and with tokens at the end that belong to no row."""
    zeros = [0] * (rows - len(step.counts))
    step = replace(
        step,
        starts=[*step.starts, *zeros],
        counts=[*step.counts, *zeros],
        evicted=step.evicted and [*step.evicted, *zeros],
        pages={spec: own._replace(rows=[*own.rows, *[()] * len(zeros)]) for spec, own in step.pages.items()},
        width=1 if step.width == 1 else LONGEST_SHORT_ROW,
        filler=size - step.size,
    )
    for table in step.tables.values():
        table.slots = _filled(table.slots, size, value=NO_TOKEN)
    return step


def _filled(x: Tensor, size: int, axis: int = 0, value: int = 0) -> Tensor:
    missing = size - x.shape[axis]
    return pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, missing], value=value) if missing else x


def _late_slots(step: Step, spec: Retention) -> Numbers:
    """As `StepTable.late`, with an entry for every token."""
    table = step.tables[spec]
    is_late = np.array(table.is_deferred)[table.tokens[0]] & table.lasting
    return step.filled(np.where(is_late, table.locate(*table.tokens), -1), -1)
