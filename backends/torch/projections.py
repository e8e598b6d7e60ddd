"""Lowers a graph's products with weights. Those that share an input become one call, which picks its way as it runs."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from attnrewrite.analysis.products import find_products
from attnrewrite.backends.lowering import Lowering
from attnrewrite.backends.toolchain import obstacle
from attnrewrite.backends.torch.linear import is_large, native_linear, route_for, small_product, time_routes
from attnrewrite.backends.torch.products import MOST_AT_ONCE, Matrix, can_read, native_products
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, dtype_of, operand, shape_of, value_of
from attnrewrite.ir.packed import Packed

Parts = Sequence[Tensor | None]

_FEW_ROWS = 16


def project(
    x: Tensor,
    stored: Sequence[Tensor],
    biases: Parts,
    scales: Parts,
    zeros: Parts,
    bits: int,
    experts: Tensor | None,
    native: bool,
    threads: int,
) -> list[Tensor]:
    """A result for each weight. `bits` is 0 for wide ones, and `threads` says which timings of the routes count."""
    matrices = list(map(Matrix, stored, biases, scales, zeros))
    rows = math.prod(x.shape[:-1]) // (1 if experts is None else len(stored[0]))
    route = route_for(rows, x.dtype, native, threads)
    if native and (bits or route is native_linear) and all(can_read(x, matrix, bits) for matrix in matrices):
        return native_products(x, matrices, bits, experts)

    def multiply(matrix: Matrix, own: Tensor, expert: int | None = None) -> Tensor:
        if matrix.scales is not None:
            packed = Packed(matrix.stored, matrix.scales, bits, matrix.zeros)
            return slab_linear(own, packed if expert is None else packed.part(expert), matrix.bias)
        if expert is not None or matrix.stored.stride(1) != 1 or not rows:
            return linear(own, matrix.stored if expert is None else matrix.stored[expert], matrix.bias)
        return route(own, matrix.stored, matrix.bias).contiguous()

    if experts is None:
        return [multiply(matrix, x) for matrix in matrices]
    return [by_expert(x, experts, stored[0].shape[1], partial(multiply, matrices[0]))]


# As an op, it can stand inside a region that is compiled for any number of rows.
_LIBRARY = torch.library.Library("attnrewrite_cpu", "DEF")
_LIBRARY.define(
    "project(Tensor x, Tensor[] stored, Tensor?[] biases, Tensor?[] scales, Tensor?[] zeros, int bits, "
    "Tensor? experts, bool native, int threads) -> Tensor[]"
)
_LIBRARY.impl("project", project, "CPU")
_LIBRARY.impl("project", lambda x, stored, *_: [x.new_empty(*x.shape[:-1], w.shape[-2]) for w in stored], "Meta")
PROJECT = torch.ops.attnrewrite_cpu.project.default


class _Projection(NamedTuple):
    node: Node
    stored: Node
    bias: Node | None = None
    scales: Node | None = None
    zeros: Node | None = None
    bits: int = 0
    experts: Node | None = None

    @property
    def kind(self) -> Any:
        """Those of one kind can share a call."""
        scales = self.scales and (dtype_of(self.scales), shape_of(self.scales)[-1])
        is_alone = self.experts is not None or any(x and x.op != "get_attr" for x in (self.stored, self.bias))
        return self.node if is_alone else (_input(self.node), dtype_of(self.stored), self.bits, scales)


def lower_projections(lowering: Lowering, builds: bool) -> None:
    program, fuse, on_cpu = lowering.program, lowering.fuse, lowering.program.device.type == "cpu"
    found = _projections(lowering)
    held = [(one, program.attributes[str(one.stored.target)]) for one in found if one.stored.op == "get_attr"]
    wide = [weight for one, weight in held if not one.bits and one.experts is None] if on_cpu and builds else []
    threads = time_routes([weight for weight in wide if weight.dtype == wide[0].dtype], fuse)
    # Unpacking in torch's ops is many times slower, so a large model is worth a compilation even without `fuse`.
    packs_natively = on_cpu and (fuse or (builds and is_large([x for one, x in held if one.bits]) and not obstacle()))
    kinds = defaultdict(list)
    for one in found:
        if one.bits or one.experts is not None or (on_cpu and (fuse or threads)):
            kinds[one.kind].append(one)
    for alike in kinds.values():
        for first in range(0, len(alike), MOST_AT_ONCE):
            native = packs_natively if alike[0].bits else on_cpu and fuse
            _call_together(lowering, alike[first : first + MOST_AT_ONCE], native, threads)
    for node in program.calls(aten.matmul.default) if fuse and on_cpu else ():
        if (matrix := operand(node, 1)).op == "get_attr" and len(shape_of(matrix)) == 2:
            node.target = small_product


def _projections(lowering: Lowering) -> list[_Projection]:
    found = []
    for product in find_products(lowering.program):
        if not product.is_transposed and product.experts is None:
            found.append(_Projection(product.node, product.weight, product.bias))
    for node in lowering.program.graph.nodes:
        given = Operands(node)
        if node.target is ops.routed_linear:
            found.append(_Projection(node, given.weight, experts=given.experts))
        elif node.target in ops.PACKED_PRODUCTS:
            bias, experts = (given.bias, None) if node.target is ops.packed_linear else (None, given.experts)
            found.append(_Projection(node, given.codes, bias, given.scales, given.zeros, given.bits, experts))
    return found


def _input(node: Node) -> Node:
    return operand(node, int(node.target is aten.addmm.default))


def _call_together(lowering: Lowering, alike: list[_Projection], native: bool, threads: int) -> None:
    nodes, stored, biases, scales, zeros, (bits, *_), _ = map(list, zip(*alike, strict=True))
    first, editor = min(nodes), Editor(lowering.program, min(nodes))
    for weight in (x for x in (*stored, *biases, *scales, *zeros) if x and x > first):
        first.prepend(weight)
    experts = alike[0].experts and Operands(first).experts
    operands = _input(first), stored, biases, scales, zeros, bits, experts, native, threads
    in_region = native and lowering.fuse
    call = editor.emit_known(tuple(map(value_of, nodes)), PROJECT if in_region else project, *operands)
    if not in_region:
        lowering.from_python.add(call)
    for index, node in enumerate(nodes):
        node.target, node.args, node.kwargs = operator.getitem, (call, index), {}


def slab_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    slabs = weight.slabs(least=64)
    parts = [linear(x, weight.part(slab).unpacked(x.dtype), None if bias is None else bias[slab]) for slab in slabs]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def by_expert(x: Tensor, experts: Tensor, outputs: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """`multiply` gets the rows of one expert, and its number."""

    def product(rows: Tensor, expert: int) -> Tensor:
        return x.new_zeros(len(rows), outputs) if expert < 0 else multiply(rows, expert)

    if not len(x):
        return x.new_zeros(0, outputs)
    if len(x) <= _FEW_ROWS and len(set(listed := experts.tolist())) == len(x):  # As one token's choices are.
        return torch.cat(list(map(product, x.split(1), listed)))
    chosen, order = experts.sort()
    used, counts = chosen.unique_consecutive(return_counts=True)
    products = list(map(product, x[order].split(counts.tolist()), used.tolist()))
    return x.new_empty(len(x), outputs).index_copy_(0, order, torch.cat(products))
