"""Packed weights as ONNX Runtime's `MatMulNBits`, which reads the same codes in blocks of a power of two."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from attnrewrite.backends.lowering import Lowering, Lowers, Table
from attnrewrite.backends.portable.functions import routed
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, dtype_of, module_of, shape_of
from attnrewrite.ir.packed import Packed
from attnrewrite.ir.program import Program

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 256


class Blocks(NamedTuple):
    codes: Node
    """[outputs, blocks, bytes]"""
    scales: Node
    zeros: Node | None


def refuse_other_weights(program: Program) -> None:
    for node in (node for node in program.graph.nodes if node.target in ops.PACKED_PRODUCTS):
        given = Operands(node)
        if dtype_of(given.codes).is_floating_point:
            raise PlanError('an ONNX export cannot hold FP8 weights. Use weights.format = "int8", or the pt2 format.')
        if (group := shape_of(given.x)[-1] // shape_of(given.scales)[-1]) % _SMALLEST_BLOCK:
            raise PlanError(
                f"ONNX Runtime needs a multiple of {_SMALLEST_BLOCK} inputs for each scale, and {module_of(node)} has "
                f"{group}. Change weights.group, or use the pt2 format."
            )


def block_table() -> Table:
    converted = cache(_convert)

    def lower(lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        weights = converted(lowering, given.codes, given.scales, given.zeros, given.bits, dtype_of(node))
        if node.target is ops.packed_linear:
            lowering.call(node, _linear, given.x, given.bits, *weights[0], given.bias)
        else:
            lowering.call(node, _routed_linear, given.x, given.bits, list(map(list, weights)), given.experts)

    return dict.fromkeys(ops.PACKED_PRODUCTS, Lowers(lower, "zeros bias"))


def _convert(
    lowering: Lowering, codes: Node, scales: Node, zeros: Node | None, bits: int, dtype: torch.dtype
) -> list[Blocks]:
    """One for each expert. An embedding that shares the codes reads them from the blocks, so they are stored once."""
    held: list[Any] = [x and lowering.program.attributes[str(x.target)].detach() for x in (codes, scales, zeros)]
    packed, editor = Packed(held[0], held[1], bits, held[2]), Editor(lowering.program, codes)
    matrices = [packed] if packed.codes.dim() == 2 else map(packed.part, range(len(packed.codes)))
    found = []
    for matrix in matrices:
        parts = zip((codes, scales, zeros), _in_blocks(matrix, dtype), strict=True)
        found.append(Blocks(*(node and editor.constant(node.name, x) for node, x in parts)))  # type: ignore[arg-type]
    for lookup in [user for user in codes.users if user.target is aten.embedding.default]:
        Operands(lookup).weight = editor.reshape(found[0].codes, shape_of(codes))
    for lookup in [user for user in scales.users if user.target is aten.embedding.default]:
        Operands(lookup).weight = found[0].scales
    return found


def _in_blocks(packed: Packed, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    repeats = packed.group // math.gcd(packed.group, _LARGEST_BLOCK)
    scales = packed.scales.repeat_interleave(repeats, 1).to(dtype)
    zeros = None if packed.zeros is None else packed.zeros.repeat_interleave(repeats, 1)
    if zeros is not None and packed.bits == 4:
        zeros = pad(zeros, (0, zeros.shape[1] % 2))
        zeros = zeros[:, ::2] + 16 * zeros[:, 1::2]
    return packed.codes.unflatten(1, (scales.shape[1], -1)), scales, zeros


def _linear(
    x: Tensor, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    outputs, blocks, size = codes.shape
    block = size * 8 // bits
    product = torch.onnx.ops.symbolic(
        "com.microsoft::MatMulNBits",
        [x, codes, scales] if zeros is None else [x, codes, scales, zeros],
        {"K": blocks * block, "N": outputs, "bits": bits, "block_size": block},
        dtype=x.dtype,
        shape=[*x.shape[:-1], outputs],
        version=1,
    )
    return product if bias is None else product + bias


def _routed_linear(x: Tensor, bits: int, weights: list[list[Tensor]], experts: Tensor) -> Tensor:
    return routed(x, experts, len(weights), lambda rows, expert: _linear(rows, bits, *weights[expert]))
