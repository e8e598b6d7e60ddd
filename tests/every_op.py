"""Expressions that apply every op to awkward operands."""

import itertools
import math

from attnrewrite.expr import expressions
from attnrewrite.expr.expressions import apply, cast, lookup, where

SMALL = [-30000, -129, -8, -7, -1, 0, 1, 3, 8, 127, 30001]
LARGE = [-(2**61) - 5, -(2**40), -(2**31) - 1, -(2**31), -3, 0, 7, 2**31 - 1, 2**31, 2**32 + 1, 2**60 + 3]
FLOATS = [-math.inf, -1e20, -2.75, -0.16, -1e-6, 0.0, 3e-4, 0.14, 1.00390625, 70000.5, math.nan]
PAIRS = 11 * 11


def operands(values, index):
    """Two lookups that go through all pairs of the values as `index` goes from 0 to PAIRS."""
    return [lookup(column, index) for column in zip(*itertools.product(values, repeat=2), strict=True)]


def on_integers(a, b):
    binary = [op for op in (*expressions.COMPARISONS, *expressions.ON_NUMBERS, *expressions.ON_INTEGERS) if op != "abs"]
    return [*(apply(op, a, b) for op in binary), apply("abs", a), cast(a, "float"), where(a < b, a, -(2**35))]


def on_floats(x, y):
    binary = [*expressions.COMPARISONS, "add", "sub", "mul", "div", "fmod", "minimum", "maximum"]
    unary = [op for op in (*expressions.ON_NUMBERS, *expressions.ON_FLOATS) if op not in binary]
    whole = cast(where(apply("abs", x) < 1e9, x * 1e6, -0.5), "int")
    return [*(apply(op, x, y) for op in binary), *(apply(op, x) for op in unary), whole]


def each_op_once(index):
    a, b = operands(SMALL, index)
    truths = [(a < 0) & (b < 0), (a < 0) | ~lookup([n % 3 == 0 for n in range(PAIRS)], index)]
    return [*on_integers(a, b), *on_floats(*operands(FLOATS, index)), *truths]


def special_cases(index):
    """Where generated code may take another way: by the width and sign of integers, and for constants."""
    small = operands(SMALL, index)[0]
    large = operands(LARGE, index)[0]
    x = operands(FLOATS, index)[0]
    divisions = itertools.product(("floor_divide", "remainder"), (small, large, index), (8, 7, -3, 2**31))
    return [
        *on_integers(*operands(LARGE, index)),
        *(apply(*division) for division in divisions),
        small * small * small,
        small + 2**31,
        cast(small < 0, "int") - cast(x < 0, "float"),
        apply("minimum", x, math.inf) * apply("exp", 2.0),
        where(x < 0, math.nan, -math.inf),
    ]
