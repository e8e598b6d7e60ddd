"""Finds a graph's products of tokens and weights, however they are spelt, and what each is for."""

from dataclasses import dataclass

from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import (
    Operands,
    Varies,
    ancestors,
    aten,
    descendants,
    is_activation,
    operand,
    shape_of,
    varies,
)
from attnrewrite.ir.program import Program


@dataclass(frozen=True)
class Product:
    """`x @ weight.T + bias`, with a matrix for each of the `experts` if there are any."""

    node: Node
    x: Node
    weight: Node
    is_transposed: bool
    """Whether the weight lies as [..., inputs, outputs]."""
    bias: Node | None = None
    experts: Node | None = None

    @property
    def outputs(self) -> int:
        return shape_of(self.node)[-1]

    @property
    def inputs(self) -> int:
        return shape_of(self.x)[-1]


def find_products(program: Program) -> list[Product]:
    return [product for node in program.graph.nodes if (product := _as_product(node))]


def _as_product(node: Node) -> Product | None:
    given, bias, experts = Operands(node), None, None
    if node.target is aten.linear.default:
        x, weight, bias = given.input, given.weight, given.bias
    elif node.target is aten.addmm.default and given.alpha == given.beta == 1:
        x, weight, bias = given.mat1, given.mat2, given.self
    elif node.target is aten.matmul.default:
        x, weight = given.self, given.other
    elif node.target is ops.routed_linear:
        x, weight, experts = given.x, given.weight, given.experts
    else:
        return None
    rank, is_transposed = 2 if experts is None else 3, node.target in (aten.addmm.default, aten.matmul.default)
    if not is_activation(x) or varies(weight) > Varies.WITH_WEIGHTS or len(shape_of(weight)) != rank:
        return None
    if bias is not None and shape_of(bias) != shape_of(node)[-1:]:
        return None
    if weight.target is aten.permute.default and Operands(weight).dims == [*range(rank - 2), rank - 1, rank - 2]:
        weight, is_transposed = operand(weight), not is_transposed
    return Product(node, x, weight, is_transposed, bias, experts)


def output_heads(program: Program, products: list[Product]) -> list[Product]:
    """Those that lead to the logits through no other."""
    nodes = {product.node for product in products}
    after = {program.graph.output_node(), *ancestors([program.logits], stop=nodes.__contains__)}
    return [product for product in products if not after.isdisjoint(product.node.users)]


def routers(products: list[Product]) -> list[Product]:
    """Those that give a score for each of some experts, from which the choice among them is made."""
    nodes = {product.node for product in products}
    counts = {product.experts: shape_of(product.weight)[0] for product in products if product.experts is not None}

    def chooses(product: Product) -> bool:
        following = descendants(product.node.users, stop=nodes.__contains__)
        return any(counts.get(node) == product.outputs for node in following)

    return [product for product in products if product.outputs in counts.values() and chooses(product)]
