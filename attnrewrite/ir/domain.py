"""Finds the longest context in which a condition on heads and positions holds for every key that a query sees."""

from typing import NamedTuple

import torch

from attnrewrite.expr.expressions import FULL, Expr, K, Q, substitute
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals
from attnrewrite.expr.key_ranges import reach_of
from attnrewrite.ir.evaluate import last_holding

_HOST = torch.device("cpu")
_AT_ONCE = 2**18
_LONGEST_LINE = 2**21
"""A condition that reads only one position, or only their distance, is computed up to this length."""


class Domain(NamedTuple):
    tokens: int
    """The condition holds in any context of up to this many tokens."""
    fails: bool
    """Whether it is known to fail with one token more. Otherwise it could be checked no further."""


def domain_of(holds: Expr, seen: Expr, heads: int, wanted: int, trial_length: int) -> Domain:
    """`seen` is a mask of the keys that count, beside causality. No length past `wanted` is looked at.

    The answer is proved with intervals where that works, and is computed for every pair up to `trial_length` otherwise.
    """
    reach = reach_of(seen, heads)
    proved = last_holding(lambda length: Intervals(heads, length, reach)(holds)[0] == 1, [1, wanted])
    if proved is None or "score" in holds.variables:
        return Domain(wanted if proved is None else proved, fails=False)
    proved = max(proved, _along_a_line(holds, heads, wanted, reach))
    longest = min(wanted, max(trial_length, proved + 1))
    wrong = Formula(~holds & seen & (K <= Q), _HOST)
    every_head = _heads(holds & seen, heads)
    first = proved
    while first < longest <= max(trial_length, _LONGEST_LINE):
        stop = min(first + max(_AT_ONCE // (longest * len(every_head)), 1), longest)
        queries = torch.arange(first, stop, device=_HOST)[:, None]
        found = wrong(every_head, queries, torch.arange(stop, device=_HOST))
        if found.any():
            by_query = found.expand(len(every_head), len(queries), -1 if found.dim() else 1).any(2).any(0)
            return Domain(first + int(by_query.nonzero()[0]), fails=True)
        first = stop
    return Domain(first, fails=False)


def _along_a_line(holds: Expr, heads: int, wanted: int, reach: int) -> int:
    """The length up to which `holds` is true of all pairs, if it is a function of one number. Otherwise 0."""
    by_distance = substitute(holds, {Q: Q + K})
    if "k" not in by_distance.variables:
        line, needed = by_distance, min(wanted, reach)
    elif not {"q", "k"} <= holds.variables:
        line, needed = substitute(holds, {K: Q}), wanted
    else:
        return 0
    formula, every_head = Formula(line, _HOST), _heads(line, heads)
    for places in torch.arange(min(needed, _LONGEST_LINE), device=_HOST).split(max(_AT_ONCE // len(every_head), 1)):
        found = formula(every_head, places).expand(len(every_head), 1, len(places)).all(0)[0]
        if not found.all():
            return int(places[~found][0])
    return min(wanted, FULL if needed <= _LONGEST_LINE else _LONGEST_LINE)


def _heads(x: Expr, heads: int) -> torch.Tensor:
    return torch.arange(heads if "h" in x.variables else 1, device=_HOST)[:, None, None]
