"""Finds the layers whose keys or values are much larger than what attention learns from them.

A vector is rounded in steps that follow its size. A bias adds to the size and tells no token from another, and so does
a channel that a norm's weight enlarges and no query reads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.analysis.products import find_products
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator, random_like
from attnrewrite.ir.nodes import (
    Varies,
    ancestors,
    aten,
    inputs_of,
    is_activation,
    is_tensor,
    op_name,
    operand,
    shape_of,
    value_of,
    varies,
)
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import tree_map_only

_TOKENS = 64


def rounding_gains(program: Program) -> list[float | None]:
    """For each layer, how many times more its rounding costs than a plain layer's. None if that takes the weights."""
    products = {product.node: product for product in find_products(program)}
    gains: list[float | None] = []
    for attention in program.attentions():
        q, k, v = (operand(attention, place) for place in range(3))
        after = ancestors([k, v], stop=lambda node: node in products or _is_source(node))
        read = [products[node] for node in (*inputs_of(after), k, v) if node in products]
        has_bias = any(product.bias or op_name(product.x) == "layer_norm" for product in read)
        # The bias of an opaque projection cannot be seen.
        if not has_bias and not any(varies(node) is Varies.WITH_WEIGHTS or node.op == "call_module" for node in after):
            gains.append(1.0)
            continue
        region = ancestors([q, k, v], stop=_is_source)
        held = program.read_by(region).values()
        gains.append(None if any(x.is_meta for x in held) else _measured(program, region, q, k, v))
    return gains


def _is_source(node: Node) -> bool:
    """Whether it is the residual stream, or mixes tokens."""
    if not is_activation(node) or not is_tensor(node):
        return False
    if node.target is aten.add.Tensor:
        return len(shape_of(node)) == 3 and [*map(varies, node.all_input_nodes)] == [Varies.WITH_TOKENS] * 2
    return node.op == "placeholder" or node.target in (aten.embedding.default, ops.attention, *ops.MIXERS)


class _WithModules(Evaluator):
    def compute(self, node: Node) -> Any:
        if node.op != "call_module":
            return super().compute(node)
        given = tree_map_only(Tensor, lambda x: x.to(self.program.device), map_arg(node.args, self))
        return tree_map_only(Tensor, Tensor.cpu, self.program.attributes[str(node.target)](*given))


def _measured(program: Program, region: set[Node], *operands: Node) -> float:
    """On random tokens that all stand at position 0, so that RoPE does not pass a bias off as a difference."""
    given = {node: random_like(value_of(node), _TOKENS, seed) for seed, node in enumerate(sorted(inputs_of(region)))}
    evaluate = _WithModules(program, _TOKENS, given | {program.input("positions"): torch.zeros(_TOKENS).long()})
    q, k, v = (evaluate(node)[0].double() for node in operands)
    k = k.repeat_interleave(len(q) // len(k), 0)
    in_scores = q.square().mean((1, 2)) * k.square().sum(2).mean(1) / (q @ k.mT).var(2).mean(1)
    in_values = v.square().mean((1, 2)) / v.var(1).mean(1)
    return max(float(squares.nan_to_num(1).mean().sqrt()) for squares in (in_scores, in_values))
