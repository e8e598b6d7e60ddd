"""Attention over tokens and, after them, a pooled key for each whole group of tokens, as in DeepSeek-V4."""

import math

from torch.fx import Node

from attnrewrite.expr.expressions import SCORE, TRUE, Expr, K, Q, apply
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import TOKENS, Operands, ancestors, dtype_of, is_activation, operand, shape_of
from attnrewrite.ir.walk import UnknownOp
from attnrewrite.patterns.attention import attended, attention_op, consult_tables, sink_logits
from attnrewrite.patterns.choosing import TOP_KEYS_MASK, chosen_keys
from attnrewrite.patterns.lifting import Lifter
from attnrewrite.patterns.matcher import Pattern, activation, look_through, named, one_of, op, scalar, table
from attnrewrite.patterns.rules import Match, Mismatch, rule


def _joined(side: str) -> Pattern:
    both = op.cat([activation(side), activation(f"pooled {side}")], -2)
    return one_of(both, named(f"repeated {side}", op.expand(both)))


_product = named("product", activation("q") @ op.permute(_joined("k"), [0, 1, 3, 2]))
_bias = op.masked_fill(op.full(..., 0), op.bitwise_not(one_of(TOP_KEYS_MASK, table("whole groups"))), -math.inf)
_scores = named("scores", _product * scalar("scale") + op.cat([table("mask"), _bias], -1))


@rule(attended(_scores, _joined("v")))
def pooled_attention(match: Match) -> Node:
    """The trace gives group j the place of token j, so each half of the keys is as long as the input."""
    q, (_, heads, _, _), (_, kv_heads, _, _) = match["q"], shape_of(match["product"]), shape_of(match["k"])
    for side in "kv":
        shape = 1, kv_heads, TOKENS, shape_of(q)[-1]
        repeats = (
            shape_of(operand(look_through(match[f"repeated {side}"])))[:3]
            if f"repeated {side}" in match
            else (1, heads, 1)
        )
        if {shape_of(match[side]), shape_of(match[f"pooled {side}"])} != {shape} or repeats != (1, kv_heads, 1):
            raise Mismatch("the tokens' and the pooled keys and values do not all have one shape")
    sizes = {Operands(x).size for side in "kv" for x in _groups_behind(match[f"pooled {side}"])}
    if len(sizes) != 1 or shape_of(q)[:3] != (1, heads, TOKENS):
        raise Mismatch("the keys that follow the tokens are not pooled over groups of one size")
    (size,), scale = sizes, match.number(match["scale"])
    chosen, choice = (None, None) if "whole groups" in match else chosen_keys(match, of_pooled=True)
    if not (choice.page == size if choice else _shows_whole_groups(match, size)):
        raise Mismatch(f"the mask of the pooled keys does not go by groups of {size} tokens")

    def logit(lifter: Lifter) -> Expr:
        return SCORE * scale + lifter.beside_scores(match["mask"], lifter.index((1, heads)))

    consult_tables(match, [match["mask"]])
    k, v = (match.emit(ops.expand_heads, match[side], heads // kv_heads) for side in "kv")
    node = attention_op(match, [q, k, v], logit, sink_logits(match))
    if ops.spec_of(node).score is not SCORE or ops.spec_of(node).distances:
        raise Mismatch("the tokens' scores have a bias that the pooled keys' do not")
    for side in "kv":
        pooled = match.emit(ops.expand_heads, match.cast(match[f"pooled {side}"], dtype_of(node)), heads // kv_heads)
        node.update_kwarg(f"{side}_pooled", pooled)
    if chosen:
        node.update_kwarg("chosen", chosen)
    ops.update_spec(node, pooled=size, page=size if chosen else 0)
    match.anchor.prepend(node)
    return node


def _groups_behind(node: Node) -> list[Node]:
    near = ancestors([node], stop=lambda x: not is_activation(x) or x.target is ops.groups)
    return [used for x in near for used in x.all_input_nodes if used.target is ops.groups]


def _shows_whole_groups(match: Match, size: int) -> bool:
    """Whether the mask is true just where the query has passed the group's last token."""
    consult_tables(match, [mask := match["whole groups"]])
    lifters = [Lifter(match.program, 1, dtype_of(match["q"]), later) for later in (False, True)]
    try:
        earlier, later = (x.decided(x.broadcast(mask, x.index((1, 1)))) for x in lifters)
    except UnknownOp:
        return False
    is_defined = all(x.decided(holds) is TRUE for x in lifters for holds, _ in x.translator.conditions)
    return is_defined and (earlier, later) == (apply("lt", K, (Q + 1) // size), apply("lt", Q + 1, (K + 1) // size))
