"""The standard masks and score functions, each written once, and ways to take any such expression apart."""

import math
from dataclasses import dataclass, replace
from typing import Any

from attnrewrite.expr.expressions import (
    COMPARISONS,
    FULL,
    SCORE,
    TRUE,
    Expr,
    H,
    K,
    Q,
    Sum,
    apply,
    lookup,
    number,
    steps,
    where,
)

HIDDEN = -5e3
"""A bias below this hides a key. Old models use -1e4 in place of minus infinity."""


@dataclass(frozen=True)
class Standard:
    """What most models do to their scores, beside causality."""

    window: int = FULL
    block: int = FULL
    """A query sees only the keys in its own block of this many positions."""
    softcap: float | None = None
    slopes: tuple[float, ...] = ()
    """ALiBi: each head adds `slope * (key position - query position)`."""
    rounded_slopes_gain: float | None = None
    """Set where the model adds `gain * bfloat16(slope * bfloat16(key position))` instead."""

    @property
    def mask(self) -> Expr:
        in_window = self.window > Q - K if self.window < FULL else TRUE
        return in_window & ((Q // self.block).equals(K // self.block) if self.block < FULL else TRUE)

    @property
    def score(self) -> Expr:
        capped = apply("tanh", SCORE / self.softcap) * self.softcap if self.softcap else SCORE
        if not self.slopes:
            return capped
        slope = lookup([float(slope) for slope in self.slopes], H)
        if self.rounded_slopes_gain is None:
            return capped + slope * (K - Q)
        product = apply("round_bfloat16", slope * apply("round_bfloat16", K))
        return capped + product * self.rounded_slopes_gain

    @staticmethod
    def among(mask: Expr, score: Expr, heads: int) -> "Standard":
        """The standard reading of two expressions. One that has none is read as doing nothing."""
        sizes = [FULL, *_numbers(mask, "int")]
        masks = (Standard(window, block) for window in sizes for block in sizes if window > 0 and block > 0)
        found = next((x for x in masks if x.mask is mask), Standard())
        factors = _numbers(score, "float")
        tables = [x.value.values.tolist() for x in steps(score) if x.op == "lookup" and x.args[0] is H]
        scores = (
            replace(found, softcap=softcap, slopes=tuple(slopes), rounded_slopes_gain=gain)
            for softcap in (None, 1.0, *factors)
            for slopes in ([], *tables, *([factor] * heads for factor in factors))
            for gain in ((None, 1.0, *factors) if slopes else (None,))
        )
        return next((x for x in scores if x.score is score), found)


def _numbers(root: Expr, kind: str) -> list[Any]:
    """No standard expression has more than three."""
    found = [x.value for x in steps(root) if x.op == "number" and x.kind == kind]
    return found if len(found) <= 3 else []


def follows_distance(root: Expr) -> bool:
    """Whether `root` is sure to stay the same when both positions move by one amount."""
    stays: dict[Expr, bool] = {}
    for x in steps(root):
        if x.op in COMPARISONS and x.args[0].kind == "int":
            terms = dict((Sum.of(x.args[0]) - Sum.of(x.args[1])).terms)
        elif x.kind == "int" and (x is Q or x is K or x not in Sum.of(x).terms):
            terms = dict(Sum.of(x).terms)
        else:
            stays[x] = all(stays[arg] for arg in x.args)
            continue
        stays[x] = terms.pop(Q, 0) + terms.pop(K, 0) == 0 and all(stays[term] for term in terms)
    return stays[root]


def split_bias(score: Expr) -> tuple[Expr, Expr]:
    """Two expressions whose sum is `score`. The second, the bias, does not read the score.

    Where the first is SCORE itself, a kernel that takes an additive mask can compute the whole.
    """
    nothing = number(0.0)
    if "score" not in score.variables:
        return nothing, score
    if score.op in ("add", "sub"):
        (a, a_bias), (b, b_bias) = map(split_bias, score.args)
        if b is nothing or (a is nothing and score.op == "add"):
            bias = b_bias if a_bias is nothing and score.op == "add" else apply(score.op, a_bias, b_bias)
            return (a if b is nothing else b), bias
    if score.op == "where" and "score" not in score.args[0].variables:
        (a, a_bias), (b, b_bias) = map(split_bias, score.args[1:])
        hidden = number(-math.inf)
        if a is b or hidden is score.args[1] or hidden is score.args[2]:
            return (b if a is nothing else a), where(score.args[0], a_bias, b_bias)
    return score, nothing
