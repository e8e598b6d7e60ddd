"""Observers for calibration: each attention records the largest magnitudes that pass through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnrewrite import ranks
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import operand
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass


@dataclass(frozen=True)
class Observe(Pass):
    name = "observe"
    follows = ("buckets", "rows")
    makes = (ops.observe,)

    def apply(self, program: Program) -> None:
        appends: list[Any] = [node.args for node in program.calls(ops.append)]
        written = {store: chunk for stores, chunks, *_ in appends for store, chunk in zip(stores, chunks, strict=True)}
        for node in program.attentions():
            editor, keys = Editor(program, node), operand(node, 1)
            largest = editor.constant("largest", torch.zeros(4, ops.spec_of(node).heads, dtype=torch.float32))
            chunks = [operand(node), written[keys], written[operand(node, 2)]]
            editor.emit(ops.observe, largest, chunks, keys, node.args[3], **node.kwargs)


def share_observations(program: Program, source: Program) -> None:
    """Make `program` record into the tables of `source`, another graph of the same model and plan."""
    for own, other in zip(program.calls(ops.observe), source.calls(ops.observe), strict=True):
        program.attributes[str(operand(own).target)] = source.attributes[str(operand(other).target)]


def observed(program: Program, heads: Sequence[int]) -> list[Tensor]:
    """For each layer, the largest q, k, v and probability on any rank so far, as [4, its number of `heads`]."""
    tables = [torch.zeros(4, count, dtype=torch.float32, device=program.device) for count in heads]
    for node in program.calls(ops.observe):
        spec = ops.spec_of(node)
        tables[spec.layer][:, spec.model_heads] = program.attributes[str(operand(node).target)]
    return [(ranks.largest(table) if program.calls(ops.all_reduce) else table).cpu() for table in tables]
