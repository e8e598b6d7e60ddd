"""The attention layers that the rules found."""

from dataclasses import dataclass

import torch

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Varies, ancestors, dtype_of, module_of, operand, shape_of, varies
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.passes.gqa import shared_group


@dataclass(frozen=True)
class Layer:
    module: str
    rule: str
    spec: AttentionSpec
    kv_heads: int
    dtype: torch.dtype
    rope: str | None
    sink_logits: bool


def find_layers(program: Program) -> list[Layer]:
    layers = []
    for node in program.attentions():
        spec = ops.spec_of(node)
        # The walk ends at the projection: a rope further back belongs to another layer.
        near = ancestors(
            [operand(node)], stop=lambda used: varies(used) is not Varies.WITH_TOKENS or used.target is ops.attention
        )
        ropes = [used for used in near if used.target is ops.rope]
        rope = None
        if ropes:
            rotated = sum(shape_of(used)[-1] for used in ropes)
            rope = str(ropes[0].args[3]) + (f" {rotated}/{spec.key_size}" if rotated < spec.key_size else "")
        kv_heads = spec.heads // shared_group(node)
        layers.append(
            Layer(
                module_of(node), node.meta["rule"], spec, kv_heads, dtype_of(node), rope, "sink_logits" in node.kwargs
            )
        )
    return layers
