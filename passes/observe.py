"""Observers for calibration: each attention records the largest magnitudes that pass through it."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Phase, Planning, Silent
from attnrewrite.plan.calibration import Calibration
from attnrewrite.support import ranks
from attnrewrite.support.files import PathLike


@dataclass(frozen=True)
class Observe(Silent, name="observe", phase=Phase.OBSERVE):
    stats: Path | None = None
    """Where a MEASURE run writes what it has seen."""

    exact = True
    makes = (ops.observe,)

    def apply(self, program: Program) -> None:
        written = program.new_tokens()
        for node in program.attentions():
            editor, attention = Editor(program, node), Operands(node)
            if attention.k not in written or attention.v not in written:
                raise PlanError("calibration measures unrounded keys and values. Leave the cache's format out of it.")
            largest = editor.constant("largest", torch.zeros(4, ops.spec_of(node).heads, dtype=torch.float32))
            new = [attention.q, written[attention.k], written[attention.v]]
            # Without the bias and the sink logits that go with it, the largest probability counts as 1.
            spec = ops.spec_of(node)
            extras = {name: node.kwargs[name] for name in ("start", "count")} if spec.distances else node.kwargs
            editor.emit(ops.observe, largest, new, attention.k, replace(spec, distances=0).dumps(), **extras)

    def after_call(self, planning: Planning, program: Program) -> None:
        if self.stats:
            save_calibration(planning, program, self.stats)


def save_calibration(planning: Planning, observing: Program, path: PathLike) -> None:
    """What the observers in `observing` have seen on any rank. Every rank calls this, and the first writes."""
    is_parallel = bool(observing.calls(ops.all_reduce))
    tables = [torch.zeros(4, x.spec.heads, dtype=torch.float32, device=observing.device) for x in planning.layers]
    for node in observing.calls(ops.observe):
        spec = ops.spec_of(node)
        tables[spec.layer][:, spec.model_heads] = observing.attributes[Operands(node).largest.target]
    largest = [(ranks.largest(table) if is_parallel else table).cpu() for table in tables]
    calibration = Calibration.of(planning.model, planning.layers, largest)
    if planning.rank == 0:
        calibration.save(path)
    if is_parallel:
        ranks.from_first(torch.zeros(1, device=observing.device))  # Nobody goes on before the file exists.
