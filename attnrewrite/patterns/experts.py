"""Mixtures of experts. Routing stays in the graph; only the product with the chosen weights becomes our op."""

from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import TOKENS, Operands, aten, dtype_of, op_name, operand, shape_of
from attnrewrite.patterns.matcher import activation, named, one_of, op, weight
from attnrewrite.patterns.rules import Match, Mismatch, rule

_chosen = named("chosen", op.index(weight("weights"), [activation("experts")]))


@rule(one_of(_chosen @ activation("columns"), activation("rows") @ _chosen))
def gathered_experts(match: Match) -> Node:
    """Each token is multiplied by a copy of its expert's matrix."""
    x, chosen = match["rows" if "rows" in match else "columns"], shape_of(match["chosen"])
    if len(chosen) != 3 or len(shape_of(match["weights"])) != 3:
        raise Mismatch("the experts are not a stack of matrices, indexed by a list of choices")
    size = chosen[1 if "rows" in match else 2]
    if shape_of(x) != ((chosen[0], 1, size) if "rows" in match else (chosen[0], size, 1)):
        raise Mismatch("there is not one vector for each choice")
    weights = match.transpose(match["weights"]) if "rows" in match else match["weights"]
    experts = match["experts"]
    if not dtype_of(experts).is_signed:
        raise Mismatch("the experts are chosen by a mask")
    if not _is_never_negative(experts):  # torch counts those from the end, and our op takes -1 for no expert.
        from_the_end = match.emit(aten.add.Tensor, experts, shape_of(weights)[0])
        experts = match.emit(aten.where.self, match.emit(aten.lt.Scalar, experts, 0), from_the_end, experts)
    return match.emit(ops.routed_linear, match.reshape(x, [chosen[0], size]), weights, experts)


def _is_never_negative(node: Node) -> bool:
    if op_name(node) == "getitem":
        return bool(node.args[1] == 1) and op_name(operand(node)) in ("topk", "sort", "max")
    if op_name(node) == "clamp" and isinstance(least := Operands(node).min, int):
        return least >= 0 and isinstance(most := Operands(node).max or 0, int) and most >= 0
    return op_name(node) in ("reshape", "permute", "slice", "select") and _is_never_negative(operand(node))


@rule(activation("x") @ weight("weights"))
def zeroed_experts(match: Match) -> Node:
    """Every expert is given every token, zeroed where the router chose another. Zero rows need no work."""
    weights = shape_of(match["weights"])
    if len(weights) != 3 or shape_of(match["x"]) != (weights[0], TOKENS, weights[1]):
        raise Mismatch("it is not a stack of experts")
    numbers = match.reshape(match.emit(aten.arange.default, weights[0], device=match.program.device), [weights[0], 1])
    experts = match.emit(aten.where.ScalarOther, match.emit(aten.any.dim, match["x"], -1), numbers, -1)
    rows = weights[0] * TOKENS
    x = match.reshape(match["x"], [rows, weights[1]])
    return match.emit(ops.routed_linear, x, match.transpose(match["weights"]), match.reshape(experts, [rows]))
