"""Solves a mask for the key: which keys a query cannot see, and which need no mask."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

from attnrewrite.expr.expressions import (
    COMPARISONS,
    FALSE,
    FULL,
    TRUE,
    ZERO,
    Expr,
    K,
    Q,
    Sum,
    apply,
    steps,
    substitute,
    where,
)
from attnrewrite.expr.intervals import Intervals

_MOST_KEPT = FULL // 4
"""More sinks or a longer reach would save nothing."""


class KeyRange(NamedTuple):
    """Two expressions of `q` and `h`, about the keys from 0 to `q`. Either may lie outside that range."""

    first_seen: Expr
    """The query sees no key before this one."""
    first_open: Expr
    """It sees every key from this one on."""


def key_range(mask: Expr, heads: int) -> KeyRange:
    return _Solver(heads).solve(mask, True)


def reach_of(mask: Expr, heads: int) -> int:
    """No query sees further back than this many keys, its own included."""
    intervals = Intervals(heads)

    def furthest(first: Expr) -> float:
        if first.op in ("minimum", "maximum", "where"):
            return (min if first.op == "maximum" else max)(map(furthest, first.args[-2:]))
        return intervals.of_sum(Sum.of(Q) - Sum.of(first))[1]

    return int(min(max(furthest(key_range(mask, heads).first_seen) + 1, 1), FULL))


@lru_cache(maxsize=256)
def sinks_and_reach(mask: Expr, heads: int) -> tuple[int, int]:
    """Every key that a query sees is among the first `sinks` or the `reach` latest. (0, FULL) if nothing is proved."""
    # Intervals do not relate the blocks of two positions, so each comparison is also solved for the key.
    settled = [
        (x, answer, reach_of(~x if answer is TRUE else x, heads))
        for x in steps(mask)
        if x.op in COMPARISONS
        for answer in (TRUE, FALSE)
    ]

    def hides_the_rest(sinks: int, reach: int) -> bool:
        answers = {x: answer for x, answer, distance in settled if distance <= reach}
        return Intervals(heads)(substitute(mask, answers | {Q: Q + (sinks + reach), K: K + sinks}))[1] == 0

    def fewest_sinks(reach: int) -> int:
        return _least(lambda sinks: hides_the_rest(sinks, reach), 0)

    def shortest_reach(sinks: int) -> int:
        return _least(lambda reach: hides_the_rest(sinks, reach), 1)

    if not hides_the_rest(_MOST_KEPT, _MOST_KEPT):
        return 0, FULL
    # Sinks can stand in for reach, and reach for sinks, so either is made as small as it can be.
    sinks, reach = fewest_sinks(_MOST_KEPT), shortest_reach(_MOST_KEPT)
    return min((sinks, shortest_reach(sinks)), (fewest_sinks(reach), reach), key=sum)


def _least(holds: Callable[[int], bool], first: int) -> int:
    """A number that `holds`, given that _MOST_KEPT does. It is the least one if all larger ones hold too."""
    return bisect_left(range(_MOST_KEPT), True, first, key=holds)


class _Solver:
    def __init__(self, heads: int) -> None:
        self.intervals = Intervals(heads)
        self.solve = cache(self._solve)

    def _solve(self, x: Expr, wanted: bool) -> KeyRange:
        """The range of the keys for which `x` equals `wanted`."""
        least, most = self.intervals(x)
        if least == most or "k" not in x.variables:
            first = where(bool(least) == wanted if least == most else x if wanted else ~x, ZERO, Q + 1)
            return KeyRange(first, first)
        if x.op == "not":
            return self.solve(x.args[0], not wanted)
        if x.op in ("and", "or"):
            return self._join([self.solve(arg, wanted) for arg in x.args], needs_both=(x.op == "and") == wanted)
        if x.op in ("lt", "le", "eq") and x.args[0].kind == "int":
            gap, one = Sum.of(x.args[1]) - Sum.of(x.args[0]), Sum({}, 1)
            conditions = {"lt": [gap - one], "le": [gap], "eq": [gap, gap * -1]}[x.op]
            return self._join([self._at_least_zero(c if wanted else c * -1 - one) for c in conditions], wanted)
        return _UNKNOWN

    def _join(self, parts: list[KeyRange], needs_both: bool) -> KeyRange:
        return KeyRange(*(self._extreme(bounds[0], bounds[-1], needs_both) for bounds in zip(*parts, strict=True)))

    def _extreme(self, a: Expr, b: Expr, larger: bool) -> Expr:
        for one, other in ((a, b), (b, a)):
            if one is ZERO or one is _UNKNOWN.first_open:
                return other if (one is ZERO) == larger else one
        return apply("maximum" if larger else "minimum", a, b)

    def _at_least_zero(self, total: Sum) -> KeyRange:
        moving = [term for term in total.terms if "k" in term.variables]
        for term in moving:
            if (same := self._without_choice(term)) is not None:
                return self._at_least_zero(total + (same - Sum({term: 1})) * total.terms[term])
        if not moving:
            return self.solve(total.expression() >= 0, True)
        if len(moving) > 1:
            return _UNKNOWN
        term, times = moving[0], total.terms[moving[0]]
        # The term is at least minus the bound if `times` is positive, and otherwise at most the bound.
        bound = Sum.of((total - Sum({term: times})).expression() // abs(times))
        if term is K:
            first = (bound * -1).expression()
            return KeyRange(first, first) if times > 0 else self._up_to(bound.expression())
        if term.op == "floor_divide" and term.args[1].op == "number" and (size := term.args[1].value) > 0:
            inner = Sum.of(term.args[0])
            return self._at_least_zero(bound * size + (inner if times > 0 else Sum({}, size - 1) - inner))
        return _UNKNOWN

    def _up_to(self, last: Expr) -> KeyRange:
        return KeyRange(ZERO, self.solve(last >= Q, True).first_open)

    def _without_choice(self, term: Expr) -> Sum | None:
        """What `abs(q - k)` and the like come to, given that no key follows its query."""
        if term.op not in ("abs", "minimum", "maximum"):
            return None
        a = Sum.of(term.args[0])
        b = a * -1 if term.op == "abs" else Sum.of(term.args[1])
        least, most = self.intervals.of_sum(a - b)
        if least < 0 < most:
            return None
        return a if (least >= 0) != (term.op == "minimum") else b


_UNKNOWN = KeyRange(ZERO, Q + 1)
