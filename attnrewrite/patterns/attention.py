"""Attention, as one call of SDPA or spelled out with matmul and softmax."""

import math
from collections.abc import Callable, Sequence
from itertools import permutations

import torch
from torch.fx import Node

from attnrewrite.expr.expressions import SCORE, TRUE, Expr, where
from attnrewrite.expr.variants import split_bias
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator, random_like
from attnrewrite.ir.nodes import (
    TOKENS,
    ancestors,
    aten,
    dtype_of,
    inputs_of,
    is_activation,
    is_cast,
    op_name,
    operand,
    shape_of,
    sole_token_axis,
    value_of,
)
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.patterns.choosing import TOP_KEYS_MASK, chosen_keys
from attnrewrite.patterns.distance_bias import DISTANCE_BIAS, distance_bias
from attnrewrite.patterns.lifting import Lifter
from attnrewrite.patterns.matcher import (
    Pattern,
    activation,
    anything,
    elementwise,
    named,
    one_of,
    op,
    scalar,
    table,
    tensor,
    weight,
)
from attnrewrite.patterns.rules import PROBE_LENGTH, Match, Mismatch, rule
from attnrewrite.patterns.scoring import lift_scoring

_REPEATS = ("expand", "repeat", "repeat_interleave")

_product = named("product", activation("q") @ activation("keys"))
_choice = named("by head", one_of(TOP_KEYS_MASK, op.repeat_interleave(TOP_KEYS_MASK, ..., -3)))
_unchosen = named("unchosen", elementwise(_product))
_chosen = _unchosen + op.where(_choice, scalar("open"), scalar("fill"))
_biased = one_of(_unchosen + DISTANCE_BIAS, _unchosen + DISTANCE_BIAS + table("mask"))
_scores = named("scores", one_of(_unchosen, _chosen, _biased))
_sink_column = named("sink_column", one_of(op.expand(weight("sinks")), op.repeat(weight("sinks"))))
_sink_logits = one_of(_sink_column, activation("query sinks"))
_biased_mask = one_of(DISTANCE_BIAS + table("mask"), op.where(table("mask"), DISTANCE_BIAS, scalar("fill")))
_peak = one_of(op.getitem(op.max(tensor("logits"), -1, True), 0), op.amax(tensor("logits"), [-1], True))
_LEAST_FILL = -6e4
"""About the lowest number of float16."""


def attended(scores: Pattern, values: Pattern) -> Pattern:
    logits = named("logits", one_of(scores, op.cat([scores, _sink_logits], -1)))
    softmax = op.softmax(one_of(logits, logits - _peak), -1)
    weights = one_of(softmax, op.slice(softmax, -1, one_of(0, None), -1, 1))
    return named("attended", one_of(weights, op.dropout(weights, scalar("dropout"))) @ values)


_attended = attended(_scores, activation("v"))
_share_left_by_sinks = op.sigmoid(op.logsumexp(tensor("scores"), [-1]) - weight("sinks"))


@rule(_attended * named("share", one_of(_share_left_by_sinks, op.reshape(_share_left_by_sinks))))
def rescaled_attention(match: Match) -> Node:
    """Learned sinks applied after the fact: the output shrinks by the share that the sinks would take."""
    if (
        "sink_column" in match
        or "query sinks" in match
        or shape_of(match["share"]) != (*shape_of(match["attended"])[:-1], 1)
    ):
        raise Mismatch("the factor is not one number for each head and token")
    return _spelled_out(match)


@rule(_attended)
def softmax_attention(match: Match) -> Node:
    """softmax(any elementwise steps on q @ k.mT) @ v."""
    return _spelled_out(match)


@rule(
    op.scaled_dot_product_attention(
        activation("q"),
        activation("k"),
        activation("v"),
        attn_mask=one_of(None, table("mask"), _choice, _biased_mask),
        dropout_p=scalar("dropout"),
        is_causal=anything("causal"),
        scale=one_of(None, scalar("scale")),
    )
)
def fused_attention(match: Match) -> Node:
    """torch's scaled_dot_product_attention."""
    q, k, v = match["q"], match["k"], match["v"]
    outer = shape_of(match.anchor)[:-2]
    scale = match.number(match["scale"]) if "scale" in match else shape_of(q)[-1] ** -0.5
    fill = match.number(match["fill"]) if "fill" in match else -math.inf
    if fill > _LEAST_FILL:
        raise Mismatch("the mask takes the bias from some keys, and does not hide them")
    if match.anchor.kwargs.get("enable_gqa"):
        k, v = (match.emit(aten.repeat_interleave.self_int, x, outer[-1] // shape_of(x)[-3], -3) for x in (k, v))

    def logit(lifter: Lifter) -> Expr:
        result = SCORE * scale
        if "mask" in match:
            mask = lifter.beside_scores(match["mask"], lifter.index(outer))
            result = where(mask, result, fill) if mask.kind == "bool" else result + mask
        query, key = lifter.pair
        return where(key <= query, result, -math.inf) if match["causal"] else result

    consult_tables(match, [match["mask"]] if "mask" in match else [])
    return attention_op(match, [_heads(match, x, outer) for x in (q, k, v)], logit)


def _spelled_out(match: Match) -> Node:
    product = shape_of(match["product"])
    if product[-2:] != (TOKENS, TOKENS) or shape_of(match["v"])[-2] != TOKENS:
        raise Mismatch("the scores are not shaped [queries, keys]")
    outer = shape_of(match["attended"])[:-2]
    if math.prod(outer) != math.prod(product[:-2]):
        raise Mismatch("several heads share one matrix of scores")
    q, k = (_heads(match, x, product[:-2]) for x in (match["q"], match.transpose(match["keys"])))
    if "fill" in match and (match.number(match["open"]) or match.number(match["fill"]) > _LEAST_FILL):
        raise Mismatch("the indexer's mask does more than hide the keys that it has not chosen")
    steps = ancestors([match["unchosen"]], stop=lambda node: node is match["product"] or not is_activation(node))
    masks = [match["mask"]] if "mask" in match else []
    consult_tables(match, [used for used in inputs_of(steps) if not is_activation(used)] + masks)

    def logit(lifter: Lifter) -> Expr:
        added = (lifter.beside_scores(mask, lifter.index(shape_of(match["scores"])[:-2])) for mask in masks)
        return sum(added, lifter.at(match["unchosen"]))

    return attention_op(match, [q, k, _heads(match, match["v"], outer)], logit, sink_logits(match))


def sink_logits(match: Match) -> Node | None:
    """One for each head, if a match of `attended` has them."""
    heads = math.prod(shape_of(match["attended"])[:-2])
    if "query sinks" in match:
        return match.full([heads], 0.0, torch.float32)
    if (sinks := match.captures.get("sinks")) is None:
        return None
    per_head = shape_of(match["scores"])[:-2] + ((1, 1) if "sink_column" in match else (1,))
    if math.prod(shape_of(sinks)) != heads or per_head[-len(shape_of(sinks)) :] != shape_of(sinks):
        raise Mismatch("there is not one sink logit for each head")
    return match.reshape(sinks, [heads])


def consult_tables(match: Match, tables: list[Node]) -> None:
    """The values of the tables go into the spec, so they must be known, and a later change must be noticed."""
    for name, values in match.program.read_by(ancestors(tables, stop=is_activation)).items():
        if values.is_meta:
            raise Mismatch(f"the mask or bias reads {name}, whose values are not loaded")
    match.program.consult(tables)


def _heads(match: Match, node: Node, outer: Sequence[int]) -> Node:
    """`node`, broadcast over the `outer` axes, as [1, heads, tokens, size]."""
    size = shape_of(node)[-1]
    if sole_token_axis(node) != len(shape_of(node)) - 2:
        raise Mismatch("q, k and v must each have one row a token")
    return match.reshape(match.expand(node, [*outer, TOKENS, size]), [1, math.prod(outer), TOKENS, size])


def attention_op(match: Match, qkv: list[Node], logit: Callable[[Lifter], Expr], sinks: Node | None = None) -> Node:
    q, k, v = qkv
    _, heads, _, key_size = shape_of(q)
    extras, page = {"sink_logits": sinks} if sinks else {}, 0
    if "by head" in match:
        if shape_of(match["by head"])[-3] not in (1, heads) or shape_of(match.anchor)[-3] != heads:
            raise Mismatch("the indexer's choices are not one for all heads, nor one for each group of them")
        extras["chosen"], choice = chosen_keys(match)
        logit, page = _causal(logit), choice.page
    scoring = lift_scoring(match, heads, dtype_of(v), logit, shifts_matter=sinks is not None)
    if page and scoring.mask is not TRUE:
        raise Mismatch("with a mask beside the indexer's choice, a query may see no key")
    if (bias := distance_bias(match, heads)) is not None:
        if page or split_bias(scoring.score)[0] is not SCORE:
            raise Mismatch("a bias that the queries compute comes with an indexer, or with a score function")
        extras["distance_bias"] = bias
    spec = AttentionSpec(
        distances=0 if bias is None else shape_of(bias)[3],
        page=page,
        dropout=match.number(match["dropout"]) if "dropout" in match else 0.0,
        layer=0,
        heads=heads,
        kv_heads=heads,
        key_size=key_size,
        value_size=shape_of(v)[-1],
        **scoring._asdict(),
    )
    # Models widen q and k to keep their scores precise. Our backends do that themselves, and the cache stays narrow.
    q, k = (match.cast(x, dtype_of(v)) for x in (q, k))
    k, v = (_mark_repeated_heads(match, x) for x in (k, v))
    return match.emit(ops.attention, q, k, v, spec.dumps(), **extras)


def _causal(logit: Callable[[Lifter], Expr]) -> Callable[[Lifter], Expr]:
    """`top_keys` takes no key that follows its query."""
    return lambda lifter: where(lifter.pair[1] <= lifter.pair[0], logit(lifter), -math.inf)


def _mark_repeated_heads(match: Match, node: Node) -> Node:
    """`node` [1, heads, tokens, size] as an `expand_heads` of its distinct heads, or unchanged if all are distinct.

    A probe shows which heads are copies, so any layout and any way of repeating matches.
    """
    _, heads, _, size = shape_of(node)
    for source in reversed(_repeated_tensors(node)):
        distinct, leftover = divmod(value_of(source).numel(), TOKENS * size)
        if leftover or not distinct or heads % distinct or heads == distinct:
            continue
        probe = random_like(value_of(source), PROBE_LENGTH)
        repeated = Evaluator(match.program, PROBE_LENGTH, {source: probe})(node)
        for order in permutations(range(probe.dim())):
            candidate = probe.permute(order).reshape(1, distinct, PROBE_LENGTH, size)
            if torch.equal(candidate.repeat_interleave(heads // distinct, 1).to(repeated.dtype), repeated):
                compact = match.reshape(match.permute(source, order), [1, distinct, TOKENS, size])
                return match.emit(ops.expand_heads, match.cast(compact, dtype_of(node)), heads // distinct)
    return node


def _repeated_tensors(node: Node) -> list[Node]:
    """What each repeat on the way to `node` was applied to, nearest first."""
    found = []
    while op_name(node) in (*_REPEATS, "reshape", "permute") or is_cast(node):
        if any(map(is_activation, node.all_input_nodes[1:])):
            break
        if op_name(node) in _REPEATS:
            found.append(operand(node))
        node = operand(node)
    return found
