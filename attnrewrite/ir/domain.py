"""Finds the longest context in which a condition on heads and positions holds for every key that a query sees."""

from typing import NamedTuple

import torch

from attnrewrite.expr.expressions import FULL, Expr, K, Q, substitute
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals
from attnrewrite.expr.key_ranges import reach_of
from attnrewrite.ir.evaluate import HOST, last_holding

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
    proved = last_holding(lambda length: Intervals(heads, length, reach)(holds)[0] == 1, 1, wanted)
    if proved == wanted or "score" in holds.variables:
        return Domain(proved, fails=False)
    proved = max(proved, _along_a_line(holds, heads, wanted, reach))
    longest = min(wanted, max(trial_length, proved + 1))
    if longest > max(trial_length, _LONGEST_LINE):
        return Domain(proved, fails=False)
    wrong = first_query(~holds & seen, heads, proved, longest, has_a_key=True)
    return Domain(longest, fails=False) if wrong is None else Domain(wrong, fails=True)


def first_query(mask: Expr, heads: int, start: int, stop: int, has_a_key: bool) -> int | None:
    """The first in this range to which `mask` shows, for any head, some key up to its own, or else none at all."""
    shown, every_head = Formula(mask & (K <= Q), HOST), _heads(mask, heads)
    step = max(_AT_ONCE // (stop * len(every_head)), 1)
    for first in range(start, stop, step):
        keys = torch.arange(min(first + step, stop), device=HOST)
        queries = keys[first:]
        pairs = shown(every_head, queries[:, None], keys).expand(len(every_head), len(queries), len(keys))
        if len(found := queries[pairs.any(2).any(0) == has_a_key]):
            return int(found[0])
    return None


def _along_a_line(holds: Expr, heads: int, wanted: int, reach: int) -> int:
    """The length up to which `holds` is true of all pairs, if it is a function of one number. Otherwise 0."""
    by_distance = substitute(holds, {Q: Q + K})
    if "k" not in by_distance.variables:
        line, needed = by_distance, min(wanted, reach)
    elif not {"q", "k"} <= holds.variables:
        line, needed = substitute(holds, {K: Q}), wanted
    else:
        return 0
    formula, every_head = Formula(line, HOST), _heads(line, heads)
    for places in torch.arange(min(needed, _LONGEST_LINE), device=HOST).split(max(_AT_ONCE // len(every_head), 1)):
        found = formula(every_head, places).expand(len(every_head), 1, len(places)).all(0)[0]
        if not found.all():
            return int(places[~found][0])
    return min(wanted, FULL if needed <= _LONGEST_LINE else _LONGEST_LINE)


def _heads(x: Expr, heads: int) -> torch.Tensor:
    return torch.arange(heads if "h" in x.variables else 1, device=HOST)[:, None, None]
