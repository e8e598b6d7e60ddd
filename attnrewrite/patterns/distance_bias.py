"""A bias that each query computes for itself, with an entry for each distance (Shaw et al., arXiv 1803.02155)."""

import torch
from torch.fx import Node

from attnrewrite.expr.expressions import K, Q, apply
from attnrewrite.ir.nodes import TOKENS, aten, shape_of
from attnrewrite.ir.walk import UnknownOp
from attnrewrite.patterns.lifting import Lifter
from attnrewrite.patterns.matcher import activation, one_of, op, table
from attnrewrite.patterns.rules import Match, Mismatch

_gathered = op.masked_fill(op.gather(activation("by distance"), -1, table("distance")), table("too far"), 0)
DISTANCE_BIAS = one_of(_gathered, _gathered * table("query factor"))


def distance_bias(match: Match, heads: int) -> Node | None:
    """Attention's operand of that name, if the match has such a bias or a sink logit for each query.

    Such a sink logit is subtracted from its query's scores, which leaves the softmax as it is with a sink logit of 0.
    """
    bias = _by_distance(match, heads) if "by distance" in match else None
    if "query sinks" not in match:
        return bias
    if shape_of(match["query sinks"]) != (1, heads, TOKENS, 1):
        raise Mismatch("there is not one sink logit for each head and query")
    shift = match.emit(aten.neg.default, match.cast(match["query sinks"], torch.float32))
    return shift if bias is None else match.emit(aten.add.Tensor, bias, shift)


def _by_distance(match: Match, heads: int) -> Node:
    *outer, reach = shape_of(match["by distance"])
    if outer != [1, heads, TOKENS]:
        raise Mismatch("the bias does not have a row for each head and query")
    _check_distances(match, heads, reach)
    bias = match.cast(match["by distance"], torch.float32)
    if "query factor" in match:
        if shape_of(match["query factor"])[-1:] not in ((), (1,)):
            raise Mismatch("the bias is multiplied by something that differs from key to key")
        bias = match.emit(aten.mul.Tensor, bias, match.cast(match["query factor"], torch.float32))
    return match.emit(aten.cat.default, [bias, match.full([*outer, 1], 0.0, torch.float32)], -1)


def _check_distances(match: Match, heads: int, reach: int) -> None:
    """Each of the `reach` latest keys reads the entry at its distance, and every older one is too far."""
    lifter = Lifter(match.program, heads, torch.float32, later=False)
    tables = [match["distance"], match["too far"]]
    try:
        index, is_too_far = (lifter.broadcast(x, lifter.index([1, heads])) for x in tables)
    except UnknownOp as error:
        raise Mismatch(f"the index of the bias cannot be written as an expression because of {error}") from None
    clamped = [apply("minimum", distance, reach - 1) for distance in (Q - K, apply("maximum", Q - K, 0))]
    if index not in clamped or is_too_far is not (reach <= Q - K) or lifter.translator.conditions:
        raise Mismatch(f"the bias is not read at the distance from query to key, with 0 from {reach} on")
    match.program.consult(tables)
