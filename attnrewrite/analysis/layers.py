"""The attention layers that the rules found."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, ancestors, dtype_of, is_activation, module_of, operand, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec, ChoiceSpec


@dataclass(frozen=True)
class Layer:
    module: str
    rule: str
    spec: AttentionSpec
    kv_heads: int
    dtype: torch.dtype
    rope: str | None
    sink_logits: bool
    choice: ChoiceSpec | None = None
    """That of the model's own indexer."""


def find_layers(program: Program) -> list[Layer]:
    layers = []
    for node in program.attentions():
        spec = ops.spec_of(node)
        # The walk ends at the projection: a rope further back belongs to another layer.
        near = ancestors([operand(node)], stop=lambda used: not is_activation(used) or used.target is ops.attention)
        ropes = [used for used in near if used.target is ops.rope]
        rope = None
        if ropes:
            rotated = sum(shape_of(used)[-1] for used in ropes)
            rope = Operands(ropes[0]).pairing + (f" {rotated}/{spec.key_size}" if rotated < spec.key_size else "")
        kv_heads = spec.heads // shared_group(node)
        rule = program.rules[spec.layer]
        choice = ops.choice_of(node.kwargs["chosen"]) if spec.page else None  # type: ignore[arg-type]
        has_sinks = "sink_logits" in node.kwargs
        layers.append(Layer(module_of(node), rule, spec, kv_heads, dtype_of(node), rope, has_sinks, choice))
    return layers


def shared_group(attention: Node) -> int:
    """How many query heads can share one KV head, in a graph whose KV heads are still repeated."""
    given = Operands(attention)
    return math.gcd(*(Operands(x).group if x.target is ops.expand_heads else 1 for x in (given.k, given.v)))
