"""Takes what hides keys out of a lifted score, as a mask."""

from typing import NamedTuple

from attnrewrite.expr.expressions import FALSE, FULL, SCORE, TRUE, Expr, steps, substitute, where
from attnrewrite.expr.intervals import Interval
from attnrewrite.expr.variants import HIDDEN
from attnrewrite.patterns.lifting import intervals_for

_LARGEST_SCORE = 1e3
"""A finite fill hides nothing from scores of its own size, so scaled scores are taken to stay below this."""
_LOWEST = -1e20
"""Stands for every lower number, since intervals bound nothing that may be infinite."""
_HIGHEST = 1e15
"""The exponential of a score is taken to stay below this, so that it undoes -1e4 but not minus infinity."""
_SHORT = 16
_MOST_NESTED = 8


class MaskedScore(NamedTuple):
    """An expression that equals `score` where `mask` holds, and elsewhere one of the `fills`."""

    mask: Expr
    score: Expr
    fills: tuple[Expr, ...] = ()


def score_range(root: Expr, heads: int, length: int) -> Interval:
    """The least and the most that `root` is in a context of `length` tokens."""
    intervals = intervals_for(heads, length)
    intervals.known[SCORE] = (-_LARGEST_SCORE, _LARGEST_SCORE)
    for x in steps(root):
        if x.op == "number" and x.kind == "float" and x.value < _LOWEST:
            intervals.known[x] = (_LOWEST, _LOWEST)
        elif x.op in ("exp", "exp2") and "score" in x.variables and intervals(x)[1] > _HIGHEST:
            intervals.known[x] = (0, _HIGHEST)
        elif x.op == "round_float16" and intervals(x.args[0])[1] < HIDDEN:
            intervals.known[x] = (_LOWEST, intervals(x.args[0])[1] * 0.99)
    return intervals(root)


def take_apart(root: Expr, heads: int, depth: int = _MOST_NESTED) -> MaskedScore:
    """A case counts as a fill if it is low in a short context. How long it stays so is for the caller to prove."""
    least, most = score_range(root, heads, FULL)
    switches = _switches(root) if least < HIDDEN <= most else []
    if not switches or not depth:
        is_low = most < HIDDEN or (not switches and score_range(root, heads, _SHORT)[1] < HIDDEN)
        return MaskedScore(FALSE, SCORE, (root,)) if is_low else MaskedScore(TRUE, root)

    def hides_at_once(switch: Expr) -> bool:
        return any(score_range(case, heads, _SHORT)[1] < HIDDEN for case in _both_ways(root, switch))

    switch = next(filter(hides_at_once, switches), switches[0])
    on, off = (take_apart(case, heads, depth - 1) for case in _both_ways(root, switch))
    if not on.fills and not off.fills:
        return MaskedScore(TRUE, root)
    if on.mask is FALSE or off.mask is FALSE:
        score = off.score if on.mask is FALSE else on.score
    else:
        score = where(switch, on.score, off.score)
    return MaskedScore(_chosen(switch, on.mask, off.mask), score, (*on.fills, *off.fills))


def _chosen(switch: Expr, on: Expr, off: Expr) -> Expr:
    if on is TRUE or off is TRUE:
        return switch | off if on is TRUE else ~switch | on
    return where(switch, on, off)


def _both_ways(root: Expr, switch: Expr) -> list[Expr]:
    return [substitute(root, {switch: answer, ~switch: ~answer}) for answer in (TRUE, FALSE)]


def _switches(root: Expr) -> list[Expr]:
    """The conditions on heads and positions that choose between floats on the way to `root`, the last first."""
    reached = {root}
    found = []
    for x in reversed(steps(root)):
        if x in reached and x.kind == "float":
            reached.update(x.args)
            if x.op in ("where", "to_float") and x.args[0].kind == "bool" and "score" not in x.args[0].variables:
                found.append(x.args[0])
    return found
