"""Gaudi's lowerings of products with FP8 weights, and of experts."""

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.experts import Block, find_block, fused_experts, routed_fp8_linear, routed_linear
from attnrewrite.backends.lowering import Lowering, Table
from attnrewrite.backends.table import Lowers
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import FP8
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, dtype_of, operand
from attnrewrite.ir.program import Program

_TERMS = {torch.bfloat16: 2, torch.float32: 5}
"""How many FP8 terms hold a number about as precisely as its own dtype does."""


class Products:
    """It reads the graph before any op is lowered."""

    def __init__(self, program: Program, largest: float) -> None:
        self.largest = largest
        self.rounded = {node: operand(node) for node in program.calls(ops.round_to_fp8)}
        self.blocks = {
            node: (block, _expert_lists(program, block))
            for node in program.calls(aten.sum.dim_IntList)
            if (block := find_block(node))
        }

    def table(self) -> Table:
        return {
            aten.sum.dim_IntList: Lowers(self._block),
            ops.routed_linear: Lowers(lambda lowering, node: lowering.inline(node, routed_linear, *node.args)),
            ops.round_to_fp8: Lowers(self._round),
            **dict.fromkeys(ops.PACKED_PRODUCTS, Lowers(self._packed, "zeros bias")),
        }

    def _block(self, lowering: Lowering, node: Node) -> None:
        if node in self.blocks:
            block, weights = self.blocks[node]
            operands = block.x, block.choices, block.shares, weights, block.activation
            lowering.inline(node, fused_experts, *operands, self.largest, dtype_of(node))

    def _round(self, lowering: Lowering, node: Node) -> None:
        lowering.inline(node, fp8.round_to_fp8, operand(node), self.largest)

    def _packed(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        if dtype_of(given.codes) != FP8:
            raise PlanError('the hpu backend has no weights of integers. Use weights.format = "fp8" on wide weights.')
        x, terms = (self.rounded[given.x], 1) if given.x in self.rounded else (given.x, _TERMS[dtype_of(node)])
        if node.target is ops.packed_linear:
            lowering.inline(node, fp8.linear, x, given.codes, given.scales, given.bias, self.largest, terms)
        else:
            lowering.inline(node, routed_fp8_linear, x, given.codes, given.scales, given.experts, self.largest, terms)


def _expert_lists(program: Program, block: Block) -> list[list[Node]]:
    """Views of the stacks, made once. Inside a region each would be a copy in every step."""

    def views(stack: Node, is_scales: bool) -> list[Node]:
        held: Tensor = program.attributes[str(stack.target)].detach()
        editor = Editor(program, stack)
        return [editor.constant(stack.name, part) for part in (held.squeeze(-1) if is_scales else held)]

    products = block.gate_and_up, block.down
    scales = [Operands(product).scales for product in products if product.target is ops.packed_routed_linear]
    return [*(views(operand(product, 1), False) for product in products), *(views(stack, True) for stack in scales)]
