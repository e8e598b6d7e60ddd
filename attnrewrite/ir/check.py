"""Checks that a graph is still well formed. A failure here is our fault, not the user's."""

from collections.abc import Collection
from typing import Any

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import operand, shape_of
from attnrewrite.ir.program import Program


def check(program: Program, allowed_ops: Collection[Any], culprit: str) -> None:
    program.graph.lint()
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", None) == "attnrewrite" and node.target not in allowed_ops:
            raise AssertionError(f"{culprit} added {node.target} without declaring it")
    for node in program.attentions():
        spec = ops.spec_of(node)
        found = [shape_of(operand(node, index))[1::2] for index in range(3)]
        expected = [(spec.heads, spec.key_size), (spec.kv_heads, spec.key_size), (spec.kv_heads, spec.value_size)]
        per_head = {len(values) for values in (spec.spans, spec.head_ids) if values}
        if found != expected or spec.heads % spec.kv_heads or per_head - {spec.heads}:
            raise AssertionError(f"{culprit} left layer {spec.layer} with operands {found} that do not fit {spec}")
