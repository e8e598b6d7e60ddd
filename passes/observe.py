"""Observers for calibration: each attention records the largest magnitudes that pass through it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import operand
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass


@dataclass(frozen=True)
class Observe(Pass):
    name = "observe"
    follows = ("buckets",)
    makes = (ops.observe,)

    def apply(self, program: Program) -> None:
        appends: list[Any] = [node.args for node in program.calls(ops.append)]
        written = {store: chunk for stores, chunks, *_ in appends for store, chunk in zip(stores, chunks, strict=True)}
        for node in program.attentions():
            editor, keys = Editor(program, node), operand(node, 1)
            largest = editor.constant("largest", torch.zeros(4, ops.spec_of(node).heads))
            chunks = [operand(node), written[keys], written[operand(node, 2)]]
            editor.emit(ops.observe, largest, chunks, keys, node.args[3], **node.kwargs)


def observed(program: Program) -> list[Tensor]:
    """For each layer, the largest q, k, v and probability so far, as [4, query heads]."""
    by_layer: dict[int, dict[int, Tensor]] = {}
    for node in program.calls(ops.observe):
        spec, largest = ops.spec_of(node), program.attributes[str(operand(node).target)].cpu()
        by_layer.setdefault(spec.layer, {}).update(zip(spec.head_ids or range(spec.heads), largest.T, strict=True))
    return [torch.stack([heads[head] for head in sorted(heads)], 1) for heads in by_layer.values()]
