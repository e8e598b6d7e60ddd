"""The least and the most that an expression can be, over all pairs of a query and a key that it may see."""

import math
from collections.abc import Callable

from attnrewrite.expr.expressions import COMPARISONS, FULL, Expr, K, Q, Sum, steps, substitute
from attnrewrite.expr.learnt import LearntTable

Interval = tuple[float, float]

_ANY: Interval = (-math.inf, math.inf)
_MAYBE: Interval = (0, 1)
_RISING: dict[str, Callable[[float], float]] = {
    "exp": math.exp,
    "exp2": math.exp2,
    "log": math.log,
    "log2": math.log2,
    "log1p": math.log1p,
    "sqrt": math.sqrt,
    "round_bfloat16": float,
    "to_float": float,
}
_ROUNDING = {"round_bfloat16": 2**-7, "round_float16": 2**-10}
_USUAL_ROUNDING = 2**-20
"""Several steps of float32, since the functions of different libraries differ by a few."""
_LARGEST_FLOAT = 3e38
_LARGEST_FLOAT16 = 65504
_LEAST_FLOAT16 = 2**-24


class Intervals:
    """For `heads` heads and `length` tokens, where a query sees `reach` keys back. With no reach, any two tokens.

    Truth values count as 0 and 1. A float that may be infinite or NaN has no bounds.
    """

    def __init__(self, heads: int, length: int = FULL, reach: int | None = FULL) -> None:
        last = length - 1
        back = min(reach or length, length) - 1
        self.heads = heads
        self.corners = [(0, 0), (back, 0), (last, last - back), (last, last), *([] if reach else [(0, last)])]
        self.known: dict[Expr, Interval] = {}

    def __call__(self, root: Expr) -> Interval:
        for step in steps(root) if root not in self.known else ():
            if step not in self.known:
                found = self._derive(step)
                self.known[step] = _with_rounding(step, found) if step.kind == "float" else found
        return self.known[root]

    def of_sum(self, total: Sum) -> Interval:
        least: float = 0
        most: float = 0
        # n * (x // n) is x less a remainder, and x may cancel against the other terms.
        for term, times in list(total.terms.items()):
            size = term.args[1].value if term.op == "floor_divide" and term.args[1].op == "number" else 0
            if size > 0 and times % size == 0:
                total += Sum.of(term.args[0]) * (times // size) - Sum({term: times})
                least, most = _added((least, most), _product((1 - size, 0), (times // size,) * 2))
        at_corners = [total.terms.get(Q, 0) * q + total.terms.get(K, 0) * k + total.constant for q, k in self.corners]
        found = _added((least, most), (min(at_corners), max(at_corners)))
        for term, times in total.terms.items():
            if term is not Q and term is not K:
                found = _added(found, _product(self(term), (times, times)))
        return found

    def _derive(self, x: Expr) -> Interval:
        args = [self.known[arg] for arg in x.args]
        if x.op == "number":
            return x.value, x.value
        if x.op == "h":
            return 0, self.heads - 1
        if x.kind == "int" and (x.op in ("q", "k", "add", "sub") or (x.op == "mul" and x not in Sum.of(x).terms)):
            return self.of_sum(Sum.of(x))
        if isinstance(x.value, LearntTable):
            return _ANY
        if x.op == "lookup":
            read = x.value.values[int(max(args[0][0], 0)) : int(min(args[0][1], len(x.value.values))) + 1]
            return (read.min().item(), read.max().item()) if len(read) else _ANY
        if x.op in COMPARISONS:
            exact = x.args[0].kind == "int"
            gap = self.of_sum(Sum.of(x.args[0]) - Sum.of(x.args[1])) if exact else _added(args[0], _negated(args[1]))
            return _compared(x.op, *gap)
        return _combined(x, args)


def for_heads(root: Expr, heads: int) -> Expr:
    """`root` without the clamps on `h` that change nothing for this many heads."""
    intervals = Intervals(heads)
    for step in steps(root):
        if step.op in ("minimum", "maximum") and step.kind == "int" and step.variables == {"h"}:
            least, most = intervals.of_sum(Sum.of(step.args[0]) - Sum.of(step.args[1]))
            if (most <= 0) if step.op == "minimum" else (least >= 0):
                return for_heads(substitute(root, {step: step.args[0]}), heads)
    return root


def _compared(op: str, least: float, most: float) -> Interval:
    always = {"lt": most < 0, "le": most <= 0, "eq": least == most == 0}[op]
    never = {"lt": least >= 0, "le": least > 0, "eq": least > 0 or most < 0}[op]
    return (1, 1) if always else (0, 0) if never else _MAYBE


def _combined(x: Expr, args: list[Interval]) -> Interval:
    if not args or (x.kind == "float" and _ANY in args and x.op != "where"):
        return _ANY
    (low, high), (other_low, other_high) = args[0], args[-1]
    match x.op:
        case "add" | "sub":
            return _added(args[0], args[1] if x.op == "add" else _negated(args[1]))
        case "mul":
            return _product(args[0], args[1])
        case "div" if other_low > 0 or other_high < 0:
            return _product(args[0], (1 / other_high, 1 / other_low))
        case "floor_divide" if other_low > 0 and math.isfinite(high - low + other_high):
            return min(low // other_low, low // other_high), max(high // other_low, high // other_high)
        case "floor_divide":
            return -max(-low, high), max(-low, high)
        case "remainder" if other_low > 0:
            return (low, high) if low >= 0 and high < other_low else (0, other_high - 1)
        case "remainder" | "fmod" if x.kind == "int" or other_low > 0:
            return -max(-other_low, other_high), max(-other_low, other_high)
        case "bit_and" if max(low, other_low) >= 0:
            return 0, min(most for least, most in args if least >= 0)
        case "bit_or" | "bit_xor" if min(low, other_low) >= 0:
            return 0, high + other_high
        case "abs":
            return max(low, -high, 0), max(-low, high)
        case "minimum" | "and":
            return min(low, other_low), min(high, other_high)
        case "maximum" | "or":
            return max(low, other_low), max(high, other_high)
        case "not":
            return 1 - high, 1 - low
        case "where":
            chosen = args[1:] if low != high else [args[1] if low else args[2]]
            return min(least for least, _ in chosen), max(most for _, most in chosen)
        case "floor" | "to_int" if math.isfinite(high - low):
            rounded = math.floor if x.op == "floor" else math.trunc
            return rounded(low), rounded(high)
        case "tanh" | "sin" | "cos" | "sigmoid":
            return (0 if x.op == "sigmoid" else -1), 1
        case "round_float16" if max(-low, high) <= _LARGEST_FLOAT16:
            return low - (_LEAST_FLOAT16 if low else 0), high + (_LEAST_FLOAT16 if high else 0)
        case name if name in _RISING:
            try:
                return _RISING[name](low), _RISING[name](high)
            except (ValueError, OverflowError):
                return _ANY
    return _ANY


def _with_rounding(x: Expr, found: Interval) -> Interval:
    low, high = found
    if not -_LARGEST_FLOAT < low <= high < _LARGEST_FLOAT:
        return _ANY
    share = _ROUNDING.get(x.op, _USUAL_ROUNDING)
    return low - share * abs(low), high + share * abs(high)


def _added(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def _negated(a: Interval) -> Interval:
    return -a[1], -a[0]


def _product(a: Interval, b: Interval) -> Interval:
    products = [x * y if x and y else 0 for x in a for y in b]
    return min(products), max(products)
