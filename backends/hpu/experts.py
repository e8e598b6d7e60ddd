"""Routed experts in shapes that do not depend on the routing: through Habana's fused operator, or expert by expert."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from attnrewrite.backends.dense.attention import absmax_scale
from attnrewrite.backends.hpu import fp8
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, is_cast, operand, shape_of
from attnrewrite.ir.program import Program

_ROUTED = (ops.routed_linear, ops.packed_routed_linear)


class Block(NamedTuple):
    """`down(activation(gate(x)) * up(x))` for each token's experts, summed with the router's weights."""

    x: Node
    choices: Node
    """[tokens, chosen]"""
    shares: Node
    gate_and_up: Node
    down: Node
    activation: str


def find_block(result: Node) -> Block | None:
    """The block that ends in this node, if Habana's operator computes it."""
    if result.target is not aten.sum.dim_IntList or Operands(result).dim not in ([1], [-2]) or Operands(result).keepdim:
        return None
    summed, weighted = shape_of(operand(result)), _source(operand(result))
    if weighted.target is not aten.mul.Tensor or len(weighted.all_input_nodes) != 2 or len(summed) != 3:
        return None
    tokens, chosen, size = summed
    shares, outputs = sorted(weighted.all_input_nodes, key=lambda node: shape_of(node)[-1:])
    down, rows = _source(outputs), (tokens * chosen, size)
    if down.target not in _ROUTED or shape_of(down) != rows or shape_of(outputs) not in (summed, rows):
        return None
    if shape_of(shares) != (*shape_of(outputs)[:-1], 1):
        return None
    gated = _source(operand(down))
    if gated.target is not aten.mul.Tensor or len(gated.all_input_nodes) != 2:
        return None
    up, activated = sorted(gated.all_input_nodes, key=lambda node: _activation(node) is not None)
    if (activation := _activation(activated)) is None:
        return None
    width = shape_of(operand(down))[-1]
    both = _halved(operand(activated), 0, width)
    if both is None or both is not _halved(up, 1, width) or both.target is not down.target:
        return None
    repeated, choices = _source(operand(both)), Operands(both).experts
    if repeated.target is not aten.repeat_interleave.self_int or Operands(down).experts is not choices:
        return None
    is_each_token = shape_of(operand(repeated)) == (tokens, size) and Operands(repeated).dim in (0, -2)
    # The operator takes a list of plain matrices, and rounds whatever meets FP8 ones.
    is_stored = all(operand(product, 1).op == "get_attr" for product in (both, down))
    may_round = down.target is ops.routed_linear or all(operand(x).target is ops.round_to_fp8 for x in (both, down))
    if not (is_each_token and is_stored and may_round):
        return None
    return Block(operand(repeated), choices, shares, both, down, activation)


def _source(node: Node) -> Node:
    """Before any steps that keep the values, up to rounding, and their order."""
    is_passing = node.target in (aten.reshape.default, ops.round_to_fp8) or is_cast(node)
    return _source(operand(node)) if is_passing else node


def _activation(node: Node) -> str | None:
    if node.target is aten.gelu.default and Operands(node).approximate == "tanh":
        return "gelu"
    return {aten.silu.default: "silu", aten.relu.default: "relu"}.get(node.target)


def _halved(node: Node, half: int, width: int) -> Node | None:
    """The product of whose outputs `node` is this half."""
    if node.target is not aten.slice.Tensor or operand(node).target not in _ROUTED:
        return None
    given, size = Operands(node), shape_of(operand(node))[-1]
    is_half = range(size)[given.start : given.end : given.step] == range(half * width, (half + 1) * width)
    return operand(node) if is_half and size == 2 * width and given.dim in (1, -1) else None


def expert_lists(program: Program, block: Block) -> list[list[Node]]:
    """Views of the stacks, made once. Inside a region each would be a copy in every step."""

    def views(stack: Node, is_scales: bool) -> list[Node]:
        held: Tensor = program.attributes[str(stack.target)].detach()
        editor = Editor(program, stack)
        return [editor.constant(stack.name, part) for part in (held.squeeze(-1) if is_scales else held)]

    products = block.gate_and_up, block.down
    scales = [Operands(product).scales for product in products if product.target is ops.packed_routed_linear]
    return [*(views(operand(product, 1), False) for product in products), *(views(stack, True) for stack in scales)]


def fused_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    weights: Sequence[list[Tensor]],
    activation: str,
    largest: float,
    dtype: torch.dtype,
) -> Tensor:
    """`weights` has, for each expert, the gate and up matrices, the down ones, and if they are FP8 their scales."""
    arguments = {
        "expert_routing_table": choices.long().view(x.shape[0], -1),
        "router_weights": shares.reshape(x.shape[0], -1).to(x.dtype),
        "w12": weights[0],
        "w3": weights[1],
        "permuted_weights": True,
        "activation": activation,
        "experts_min": 0,
        "experts_max": len(weights[0]) - 1,
    }
    if len(weights) == 2:
        out: Tensor = torch.ops.hpu.mixture_of_experts.fused_weights(hidden_states=x, **arguments)
        return out.to(dtype)
    scale = absmax_scale(x, largest)
    scales = {"d_scale_hidden_states": scale, "d_scale_w12": weights[2], "d_scale_w3": weights[3]}
    narrow = fp8.quantize(x, scale)
    mixed: Tensor = torch.ops.hpu.mixture_of_experts.fp8_fused_weights_dynamic(
        hidden_states=narrow, **arguments, **scales
    )
    return mixed.to(dtype)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    if x.shape[0] < weight.shape[0]:  # Fetching a matrix for each row reads less than visiting every expert.
        products = weight.index_select(0, experts.clamp(min=0)) @ x[:, :, None]
        return torch.where(experts[:, None] >= 0, products[:, :, 0], 0)
    return _every_expert(x, weight, experts, lambda expert: linear(x, weight[expert]))


def routed_fp8_linear(x: Tensor, codes: Tensor, scales: Tensor, experts: Tensor, largest: float, terms: int) -> Tensor:
    return _every_expert(x, codes, experts, lambda at: fp8.linear(x, codes[at], scales[at], None, largest, terms))


def _every_expert(x: Tensor, weight: Tensor, experts: Tensor, multiply: Callable[[int], Tensor]) -> Tensor:
    out = x.new_zeros(x.shape[0], weight.shape[1])
    for expert in range(weight.shape[0]):
        out = torch.where(experts[:, None] == expert, multiply(expert), out)
    return out
