"""Checks that a graph is still well formed."""

from collections.abc import Collection
from typing import Any

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, shape_of
from attnrewrite.ir.program import Program


def check(program: Program, allowed_ops: Collection[Any], culprit: str) -> None:
    program.graph.lint()
    for node in program.graph.nodes:
        if node.op != "output" and "val" not in node.meta:
            raise AssertionError(f"{culprit} added {node.name} without its shape. Add nodes with an Editor.")
        if ops.is_ours(node) and node.target not in allowed_ops:
            raise AssertionError(f"{culprit} added {node.target} without declaring it in `makes`")
    for node in program.attentions():
        spec, given = ops.spec_of(node), Operands(node)
        found = [shape_of(x)[1::2] for x in (given.q, given.k, given.v)]
        expected = [(spec.heads, spec.key_size), (spec.kv_heads, spec.held_key_size), (spec.kv_heads, spec.value_size)]
        if spec.latent_size:
            expected[1:] = [(1, spec.absorbed.key_size)] * 2
        per_head = {len(values) for values in (spec.spans, spec.head_ids) if values}
        if found != expected or spec.heads % spec.kv_heads or per_head - {spec.heads}:
            raise AssertionError(
                f"{culprit} left layer {spec.layer} with q, k and v of (heads, size) {found}, "
                f"which do not fit {expected}"
            )
