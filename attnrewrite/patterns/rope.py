"""Rotary position embeddings. Where channels are paired is read from a probe, so any slicing of them matches."""

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator, random_like
from attnrewrite.ir.nodes import (
    ancestors,
    aten,
    dtype_of,
    grows,
    is_activation,
    is_cast,
    named_axes,
    op_name,
    operand,
    shape_of,
    token_axes_of,
    value_of,
)
from attnrewrite.ir.reference import swap_pairs
from attnrewrite.ir.specs import Pairing
from attnrewrite.patterns.matcher import Pattern, activation, named, one_of, op, table
from attnrewrite.patterns.rules import PROBE_LENGTH, Match, Mismatch, rule

_MOVES = ("reshape", "permute", "slice", "select", "cat", "stack", "flip", "roll", "neg", "to")


@rule(activation("x") * table("cos") + activation("turned") * table("sin"))
def turned_rope(match: Match) -> Node:
    """x * cos + turn(x) * sin, where the turn swaps each pair of channels and negates one of them."""
    x, cos, sin = match["x"], match["cos"], match["sin"]
    _check_tables(match, cos, sin)
    plain, turned = _probe(match, _source(x), x, match["turned"])
    if plain.shape == turned.shape and plain.shape[-1] % 2 == 0:
        for pairing in ("half", "interleaved"):
            swapped = swap_pairs(plain, pairing).to(turned.dtype)
            signs = (turned / swapped).flatten(0, -2)[0].sign()
            if torch.equal(turned, swapped * signs):
                key = (pairing, dtype_of(sin), *signs.tolist())
                if key not in match.memo:
                    match.memo[key] = match.constant("rope_signs", signs.to(dtype_of(sin)))
                return match.emit(ops.rope, x, cos, match.emit(aten.mul.Tensor, sin, match.memo[key]), pairing)
    raise Mismatch("the second term is not the first with its channels swapped in pairs")


def _rotated(own: str, partner: str) -> Pattern:
    straight, across = activation(own) * table(f"cos_{own}"), activation(partner) * table(f"sin_{own}")
    return one_of(straight + across, named(f"minus_{own}", straight - across))


_halves = [_rotated("a", "b"), _rotated("b", "a")]


@rule(one_of(op.cat(_halves, -1), named("stacked", op.stack(_halves, -1))))
def paired_rope(match: Match) -> Node:
    """The first and the second channels of all pairs are rotated apart, then joined."""
    pairing: Pairing = "interleaved" if "stacked" in match else "half"
    for half in "ab":
        _check_tables(match, match[f"cos_{half}"], match[f"sin_{half}"])
    sines = [
        match.emit(aten.neg.default, match[f"sin_{h}"]) if f"minus_{h}" in match else match[f"sin_{h}"] for h in "ab"
    ]
    cos, sin = _join(match, match["cos_a"], match["cos_b"], pairing), _join(match, sines[0], sines[1], pairing)
    return match.emit(ops.rope, _rejoin(match, match["a"], match["b"], pairing), cos, sin, pairing)


@rule(op.view_as_real(op.view_as_complex(activation("pairs")) * table("turns")))
def complex_rope(match: Match) -> Node:
    parts = match.emit(aten.view_as_real.default, match["turns"])
    cos, sin = (match.emit(aten.select.int, parts, -1, part) for part in range(2))
    _check_tables(match, cos, sin)
    *outer, pairs, _ = shape_of(match["pairs"])
    x = match.reshape(match["pairs"], [*outer, 2 * pairs])
    signed = _join(match, match.emit(aten.neg.default, sin), sin, "interleaved")
    return match.emit(ops.rope, x, _join(match, cos, cos, "interleaved"), signed, "interleaved")


def _check_tables(match: Match, cos: Node, sin: Node) -> None:
    axes = token_axes_of(cos)
    has_rows = len(axes) == 1 and shape_of(cos)[-1] * shape_of(cos)[axes[0]] == value_of(cos).numel()
    if not has_rows or shape_of(cos) != shape_of(sin):
        raise Mismatch("cos and sin are not tables of one row a position")
    if match.probe(sin).select(axes[0], 0).norm() > match.probe(cos).select(axes[0], 0).norm():
        raise Mismatch("cos and sin have changed places")


def _source(node: Node) -> Node:
    while node.target is aten.reshape.default or is_cast(node):
        node = operand(node)
    return node


def _probe(match: Match, source: Node, *nodes: Node) -> list[Tensor]:
    """The nodes' values for a random `source`, provided that they only move its values about."""
    between = ancestors(nodes, stop=lambda node: node is source or not is_activation(node))
    if any(op_name(node) not in _MOVES for node in between):
        raise Mismatch("the two terms do not come from one tensor")
    if any(map(_moves_between_tokens, between)):
        raise Mismatch("the second term takes values from other tokens")
    evaluate = Evaluator(match.program, PROBE_LENGTH, {source: random_like(value_of(source), PROBE_LENGTH)})
    return [evaluate(node) for node in nodes]


def _moves_between_tokens(node: Node) -> bool:
    """A short probe could miss it: a roll by the probe's length does nothing."""
    if op_name(node) not in ("flip", "roll", "slice", "select", "cat"):
        return False
    shape = shape_of(node.all_input_nodes[0])
    return any(grows(shape[axis]) for axis in named_axes(node) or range(len(shape)))


def _join(match: Match, first: Node, second: Node, pairing: Pairing) -> Node:
    if shape_of(first) != shape_of(second):
        raise Mismatch("the two halves differ in shape")
    if pairing == "half":
        return match.emit(aten.cat.default, [first, second], -1)
    *outer, size = shape_of(first)
    return match.reshape(match.emit(aten.stack.default, [first, second], -1), [*outer, 2 * size])


def _rejoin(match: Match, first: Node, second: Node, pairing: Pairing) -> Node:
    """The joined halves, without a copy where they were cut from just that tensor."""
    joined = _join(match, first, second, pairing)
    are_cut_alike = op_name(first) in ("slice", "select") and op_name(second) == op_name(first)
    if are_cut_alike and operand(first) is operand(second):
        whole, rebuilt = _probe(match, operand(first), operand(first), joined)
        if torch.equal(whole.flatten(), rebuilt.flatten()):
            return match.reshape(operand(first), shape_of(joined))
    return joined
