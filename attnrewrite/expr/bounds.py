"""Arithmetic on bounds, which shows what holds for every length or position at once.

The inputs range over a convex region, given by its corners. A value is bounded from below and above by one number at
each corner, and in between by their weighted mean. So `query - key` is known exactly, however wide the region is.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class Bounds:
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    rounded: bool = False
    """The true value went through a float type too narrow for it, so no comparison with it can be decided."""

    @property
    def least(self) -> float:
        return float(self.low.min())

    @property
    def most(self) -> float:
        return float(self.high.max())

    @property
    def constant(self) -> float | None:
        return self.least if self.least == self.most else None

    def widened(self, share: float) -> "Bounds":
        """To hold what differs from the value by up to this share of it."""
        error = np.nan_to_num(share * np.maximum(abs(self.low), abs(self.high)), posinf=0)
        return Bounds(self.low - error, self.high + error, self.rounded)

    def __add__(self, other: "Bounds | float") -> "Bounds":
        other = exactly(other)
        with np.errstate(all="ignore"):
            return between(self.low + other.low, self.high + other.high, self.rounded or other.rounded)

    def __neg__(self) -> "Bounds":
        return Bounds(-self.high, -self.low, self.rounded)

    def __sub__(self, other: "Bounds | float") -> "Bounds":
        return self + -exactly(other)

    def __mul__(self, other: "Bounds | float") -> "Bounds":
        other = exactly(other)
        rounded = self.rounded or other.rounded
        with np.errstate(all="ignore"):
            for varying, factor in ((self, other.constant), (other, self.constant)):
                if factor is not None:
                    low, high = (varying.low, varying.high) if factor >= 0 else (varying.high, varying.low)
                    return between(low * factor, high * factor, rounded)
            products = np.outer([self.least, self.most], [other.least, other.most])
            return between(products.min(), products.max(), rounded)

    def __floordiv__(self, other: float) -> "Bounds":
        return floor_divide(self, exactly(other))


def exactly(value: Bounds | ArrayLike) -> Bounds:
    """A number, or a linear function with these values at the corners."""
    return value if isinstance(value, Bounds) else between(value, value)


def between(low: ArrayLike, high: ArrayLike, rounded: bool = False) -> Bounds:
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    return ANYTHING if np.isnan(low).any() or np.isnan(high).any() else Bounds(low, high, rounded)


ANYTHING = Bounds(np.asarray(-math.inf), np.asarray(math.inf))
FALSE, TRUE, MAYBE = exactly(0), exactly(1), between(0, 1)


def either(values: Iterable[Bounds]) -> Bounds:
    return reduce(
        lambda a, b: Bounds(np.minimum(a.low, b.low), np.maximum(a.high, b.high), a.rounded or b.rounded), values
    )


def maximum(*values: Bounds) -> Bounds:
    tightest = max(values, key=lambda value: (value.least, float(value.low.mean())))
    widest = either(values)
    return Bounds(tightest.low, widest.high, widest.rounded)


def minimum(*values: Bounds) -> Bounds:
    return -maximum(*(-value for value in values))


def less(a: Bounds, b: Bounds) -> Bounds:
    gap = a - b
    return MAYBE if gap.rounded else TRUE if gap.most < 0 else FALSE if gap.least >= 0 else MAYBE


def unequal(a: Bounds, b: Bounds = FALSE) -> Bounds:
    return maximum(less(a, b), less(b, a))


def choose(condition: Bounds, then: Bounds, otherwise: Bounds) -> Bounds:
    return either([then, otherwise]) if condition.constant is None else then if condition.constant else otherwise


def divide(a: Bounds, b: Bounds) -> Bounds:
    if b.least <= 0 <= b.most:
        return ANYTHING
    if b.constant is not None and b.constant > 0:
        with np.errstate(all="ignore"):
            return between(a.low / b.constant, a.high / b.constant, a.rounded or b.rounded)
    return a * between(1 / b.most, 1 / b.least, b.rounded)


def rising(function: Callable[[Any], Any]) -> Callable[[Bounds], Bounds]:
    """For a function that never falls."""

    def bounded(x: Bounds) -> Bounds:
        with np.errstate(all="ignore"):
            return ANYTHING if x.rounded else between(function(x.least), function(x.most))

    return bounded


def floor_divide(a: Bounds, b: Bounds, quotients: Sequence[Bounds] = ()) -> Bounds:
    """`quotients` are whole numbers throughout the region, such as a query's block, which the result may follow."""
    for quotient in quotients:
        if (rest := floor_divide(a - quotient * b, b)).constant is not None:
            return quotient + rest
    return a if b.constant == 1 else rising(np.floor)(divide(a, b))


def remainder(a: Bounds, b: Bounds, quotients: Sequence[Bounds] = ()) -> Bounds:
    rest = a - floor_divide(a, b, quotients) * b
    return minimum(maximum(rest, FALSE), b) if b.least > 0 else ANYTHING


def entries(row: NDArray[Any], place: Bounds, rounding: float = 0) -> Bounds:
    """`row[place]`. It follows the place if the entries lie on a line, or within the share `rounding` of one."""
    # A place outside the row stands for no real entry: regions are drawn a little too large.
    first, last = np.clip([place.least, place.most], 0, len(row) - 1).astype(int)
    read = row[first : last + 1].astype(np.float64)
    if (read == read[0]).all():
        return exactly(read[0])
    # The line is drawn from its smaller end, where the least error is allowed.
    anchor = 0 if abs(read[0]) <= abs(read[-1]) else len(read) - 1
    with np.errstate(all="ignore"):
        slope = float(read[-1] - read[0]) / (len(read) - 1)
        line = read[anchor] + slope * (np.arange(len(read)) - anchor)
        if (abs(read - line) <= rounding * abs(line)).all():
            return ((place - int(first + anchor)) * slope + float(read[anchor])).widened(rounding)
    return between(read.min(), read.max())


def power(base: Bounds, exponent: Bounds) -> Bounds:
    if base.least <= 0 or base.rounded or exponent.rounded:
        return ANYTHING
    with np.errstate(all="ignore"):
        results = np.power.outer([base.least, base.most], [exponent.least, exponent.most])
    return between(results.min(), results.max())


FUNCTIONS: dict[str, Callable[..., Bounds]] = {
    "add": lambda *terms: reduce(Bounds.__add__, terms),
    "mul": lambda *factors: reduce(Bounds.__mul__, factors),
    "sub": Bounds.__sub__,
    "neg": Bounds.__neg__,
    "div": divide,
    "floor_divide": floor_divide,
    "remainder": remainder,
    "pow": power,
    "maximum": maximum,
    "minimum": minimum,
    "abs": lambda x: maximum(x, -x),
    "relu": lambda x: maximum(x, FALSE),
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": lambda a, b: TRUE - less(b, a),
    "ge": lambda a, b: TRUE - less(a, b),
    "ne": unequal,
    "eq": lambda a, b: TRUE - unequal(a, b),
    "logical_not": lambda x: TRUE - unequal(x),
    "logical_and": lambda *values: minimum(*map(unequal, values)),
    "logical_or": lambda *values: maximum(*map(unequal, values)),
    "logical_xor": lambda a, b: unequal(unequal(a), unequal(b)),
    "where": choose,
    "sym_float": lambda x: x,
    **{name: rising(getattr(np, name)) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "log2", "tanh")},
}
"""By their names in torch."""
