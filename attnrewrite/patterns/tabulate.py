"""Replaces decisions that rest on the last bit of a function such as `log` with tables by distance.

A bucket such as `int(log(distance / 8) / log(2))` has borders at which the result is a whole number. A kernel whose
`log` differs from torch's in the last bit would choose another bucket there.
"""

import torch

from attnrewrite.expr.expressions import FULL, Expr, K, Q, apply, lookup, steps, substitute
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals
from attnrewrite.expr.variants import follows_distance
from attnrewrite.ir.program import LONGEST_TRIAL, Program
from attnrewrite.patterns.stored import read_stored

_INEXACT = {"div", "exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "sin", "cos"}
_HOST = torch.device("cpu")


def tabulated(program: Program, root: Expr) -> Expr:
    """`root` with such tables. One that never settles on a last value ends at the trial length, as the context does."""
    reached = {root}
    tables = {}
    for x in reversed(steps(root)):
        if x in reached and _is_delicate(x):
            tables[x] = _table(program, x)
        elif x in reached:
            reached.update(x.args)
    return substitute(root, tables)


def _is_delicate(x: Expr) -> bool:
    decides = x.kind != "float" or x.op == "floor"
    return decides and x.variables == {"q", "k"} and follows_distance(x) and any(y.op in _INEXACT for y in steps(x))


def _table(program: Program, x: Expr) -> Expr:
    def is_settled(distance: int) -> bool:
        least, most = Intervals(1, FULL)(substitute(x, {Q: Q + distance}))
        return least == most

    last = next(filter(is_settled, (2**bits for bits in range(LONGEST_TRIAL.bit_length()))), None)
    if last is None:
        program.limit_to_trial(program.trial_length, "the model's mask or bias")
        last = program.limit.tokens - 1
    distances = torch.arange(last + 1, device=_HOST)
    values = Formula(x, _HOST)(None, distances, torch.zeros_like(distances))
    if x.kind == "bool":
        return read_stored(values, [Q - K])
    return lookup(values.numpy(), apply("minimum", apply("maximum", Q - K, 0), last))
