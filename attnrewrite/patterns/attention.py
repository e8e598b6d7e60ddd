"""Attention, as one call of SDPA or spelled out with matmul and softmax."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from attnrewrite.expr.expressions import SCORE, Expr, where
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import TOKENS, Varies, ancestors, aten, dtype_of, shape_of, token_axes, varies
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.patterns.heads import mark_repeated_heads
from attnrewrite.patterns.lifting import Lifter
from attnrewrite.patterns.mask_terms import HIDDEN, Scoring, Term
from attnrewrite.patterns.masks import explain_mask
from attnrewrite.patterns.matcher import (
    Chain,
    Elementwise,
    activation,
    anything,
    named,
    one_of,
    op,
    scalar,
    table,
    tensor,
    weight,
)
from attnrewrite.patterns.rules import Match, Mismatch, rule
from attnrewrite.patterns.scoring import lift_scoring

_x, _c, _t = activation("x"), scalar("number"), table("table")
_STEPS = {
    "scale": _x * _c,
    "divide": _x / _c,
    "tanh": op.tanh(_x),
    "add": _x + _t,
    "subtract": _x - _t,
    "multiply": _x * _t,
    "fill": one_of(op.masked_fill(_x, _t, _c), op.where(_t, _c, _x)),
    "keep": op.where(_t, _x, _c),
    "floor": one_of(op.max(_x, _c), op.maximum(_x, _c), op.clamp_min(_x, _c), op.clamp(_x, _c, None)),
}
_product = named("product", activation("q") @ activation("keys"))
_scores = named("scores", one_of(Chain("steps", _product, _STEPS), Elementwise(_product)))
_sink_logits = named("sink_column", one_of(op.expand(weight("sinks")), op.repeat(weight("sinks"))))
_logits = named("logits", one_of(_scores, op.cat([_scores, _sink_logits], -1)))
_peak = one_of(op.getitem(op.max(tensor("logits"), -1, True), 0), op.amax(tensor("logits"), [-1], True))
_softmax = op.softmax(one_of(_logits, _logits - _peak), -1)
_attended = named("attended", one_of(_softmax, op.slice(_softmax, -1, one_of(0, None), -1, 1)) @ activation("v"))
_share_left_by_sinks = op.sigmoid(op.logsumexp(tensor("scores"), [-1]) - weight("sinks"))


@dataclass
class _Scores:
    """What happens between the product of q and k and the softmax."""

    scale: float = 1.0
    softcap: float | None = None
    terms: list[Term] = field(default_factory=list)

    def multiply(self, factor: float) -> None:
        self.scale *= factor
        if self.softcap is not None:
            self.softcap *= factor
        if self.terms:
            self.terms.append(Term("scale", number=factor))


@rule(_attended * named("share", one_of(_share_left_by_sinks, op.reshape(_share_left_by_sinks))))
def rescaled_attention(match: Match) -> Node:
    """Learned sinks applied after the fact: the output shrinks by the share that the sinks would take."""
    if "sink_column" in match or shape_of(match["share"]) != (*shape_of(match["attended"])[:-1], 1):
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
        attn_mask=one_of(None, table("mask")),
        dropout_p=0,
        is_causal=anything("causal"),
        scale=one_of(None, scalar("scale")),
    )
)
def fused_attention(match: Match) -> Node:
    """torch's scaled_dot_product_attention."""
    q, k, v = match["q"], match["k"], match["v"]
    outer = shape_of(match.anchor)[:-2]
    scores = _Scores(match.number(match["scale"]) if "scale" in match else shape_of(q)[-1] ** -0.5)
    if "mask" in match:
        kind = "keep" if dtype_of(match["mask"]) == torch.bool else "add"
        scores.terms.append(Term(kind, match["mask"], -math.inf, outer))
    if match["causal"]:
        scores.terms.append(Term("causal"))
    if match.anchor.kwargs.get("enable_gqa"):
        k, v = (match.emit(aten.repeat_interleave.self_int, x, outer[-1] // shape_of(x)[-3], -3) for x in (k, v))

    def logit(lifter: Lifter) -> Expr:
        result = SCORE * scores.scale
        if "mask" in match:
            mask = lifter.broadcast(match["mask"], lifter.index(outer))
            result = where(mask, result, -math.inf) if mask.kind == "bool" else result + mask
        query, key = lifter.pair
        return where(key <= query, result, -math.inf) if match["causal"] else result

    _consult(match, [match["mask"]] if "mask" in match else [])
    return _attention(match, [_heads(match, x, outer) for x in (q, k, v)], scores, logit)


def _spelled_out(match: Match) -> Node:
    product = shape_of(match["product"])
    if product[-2:] != (TOKENS, TOKENS) or shape_of(match["v"])[-2] != TOKENS:
        raise Mismatch("the scores are not shaped [queries, keys]")
    outer = shape_of(match["attended"])[:-2]
    if math.prod(outer) != math.prod(product[:-2]):
        raise Mismatch("several heads share one matrix of scores")
    q, k = (_heads(match, x, product[:-2]) for x in (match["q"], match.transpose(match["keys"])))
    sinks = match.captures.get("sinks")
    if sinks is not None:
        per_head = shape_of(match["scores"])[:-2] + ((1, 1) if "sink_column" in match else (1,))
        if math.prod(shape_of(sinks)) != math.prod(outer) or per_head[-len(shape_of(sinks)) :] != shape_of(sinks):
            raise Mismatch("there is not one sink logit for each head")
        sinks = match.reshape(sinks, [math.prod(outer)])
    steps = ancestors([match["scores"]], stop=lambda node: node is match["product"] or not _has_tokens(node))
    _consult(match, [used for step in steps for used in step.all_input_nodes if not _has_tokens(used)])
    qkv = [q, k, _heads(match, match["v"], outer)]
    return _attention(match, qkv, _fold_steps(match), lambda lifter: lifter.at(match["scores"]), sinks)


def _has_tokens(node: Node) -> bool:
    return varies(node) is Varies.WITH_TOKENS


def _consult(match: Match, tables: list[Node]) -> None:
    """The values of the tables go into the spec, so they must be known, and a later change must be noticed."""
    for node in ancestors(tables, stop=_has_tokens):
        if node.op == "get_attr" and match.program.attributes[str(node.target)].is_meta:
            raise Mismatch(f"the mask or bias reads {node.target}, whose values are not loaded")
    match.program.consult(tables)


def _fold_steps(match: Match) -> _Scores | None:
    """None unless the steps are scales, one cap, and then masks and biases."""
    if "steps" not in match:
        return None
    scores = _Scores()
    for kind, step in match["steps"]:
        number = match.number(step["number"]) if "number" in step else 0.0
        if kind in ("scale", "divide"):
            scores.multiply(number if kind == "scale" else 1 / number)
        elif kind == "tanh":
            if scores.terms or scores.softcap is not None:
                return None
            scores.softcap = 1.0
        elif kind == "floor":
            if number > HIDDEN:
                return None
        else:
            scores.terms.append(Term(kind, step["table"], number, shape_of(step["x"])[:-2]))
    return scores if scores.softcap is None or scores.softcap > 0 else None


def _familiar(match: Match, scores: _Scores, heads: int, dtype: torch.dtype, shifts_matter: bool) -> Scoring | None:
    key = (tuple(scores.terms), shifts_matter, scores.scale if any(t.kind != "keep" for t in scores.terms) else 0)
    if key not in match.memo:
        match.memo[key] = None
        # The fit computes long masks, for which a model's own table may be too short.
        with suppress(Mismatch, IndexError, RuntimeError):
            match.memo[key] = explain_mask(match.program, scores.terms, scores.scale, dtype, shifts_matter)
    if (mask := match.memo[key]) is None:
        return None
    slopes = mask.slopes * heads if len(mask.slopes) == 1 else mask.slopes
    familiar = replace(mask, softcap=scores.softcap, slopes=slopes)
    return Scoring(scores.scale, familiar.mask, familiar.score)


def _heads(match: Match, node: Node, outer: Sequence[int]) -> Node:
    """`node`, broadcast over the `outer` axes, as [1, heads, tokens, size]."""
    size = shape_of(node)[-1]
    if token_axes(shape_of(node)) != [len(shape_of(node)) - 2] or shape_of(node)[-2] != TOKENS:
        raise Mismatch("q, k and v must each have one row a token")
    return match.reshape(match.expand(node, [*outer, TOKENS, size]), [1, math.prod(outer), TOKENS, size])


def _attention(
    match: Match, qkv: list[Node], scores: _Scores | None, logit: Callable[[Lifter], Expr], sinks: Node | None = None
) -> Node:
    """The familiar reading of `scores` comes first, since it also covers spellings that no expression equals."""
    q, k, v = qkv
    _, heads, _, key_size = shape_of(q)
    familiar = scores and _familiar(match, scores, heads, dtype_of(v), shifts_matter=sinks is not None)
    scoring = familiar or lift_scoring(match, heads, dtype_of(v), logit)
    spec = AttentionSpec(
        layer=0,
        heads=heads,
        kv_heads=heads,
        key_size=key_size,
        value_size=shape_of(v)[-1],
        scale=scoring.scale,
        mask=scoring.mask,
        score=scoring.score,
    )
    # Models widen q and k to keep their scores precise. Our backends do that themselves, and the cache stays narrow.
    q, k = (match.cast(x, dtype_of(v)) for x in (q, k))
    k, v = (mark_repeated_heads(match, x) for x in (k, v))
    return match.emit(ops.attention, q, k, v, spec.dumps(), **({"sink_logits": sinks} if sinks else {}))
