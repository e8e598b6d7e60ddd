"""The formulas in the length that a trace leaves behind: its guards, and the sizes and numbers that it computed."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import sympy

from attnrewrite.expr.bounds import ANYTHING, FUNCTIONS, Bounds, exactly

_TORCH_NAMES = {
    "Add": "add",
    "Mul": "mul",
    "Abs": "abs",
    "Max": "maximum",
    "Min": "minimum",
    "Equality": "eq",
    "Unequality": "ne",
    "LessThan": "le",
    "GreaterThan": "ge",
    "StrictLessThan": "lt",
    "StrictGreaterThan": "gt",
    "And": "logical_and",
    "Or": "logical_or",
    "Not": "logical_not",
    "ToFloat": "sym_float",
    "TruncToInt": "trunc",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floor_divide"),
    **dict.fromkeys(["Mod", "PythonMod"], "remainder"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "div"),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "pow"),
}
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Assumption:
    """The graph is right at the lengths where `formula` has the value that it has at the traced one."""

    formula: Any
    what: str
    about_strides: bool = False
    """Slicing a table leaves "length != its size" behind, which does not concern the values."""


def value_at(formula: Any, length: int) -> Any:
    """None where it has no value, as after a division by zero."""
    try:
        return formula.xreplace({symbol: sympy.Integer(length) for symbol in formula.free_symbols})
    except (ArithmeticError, AssertionError, TypeError, ValueError):
        return None


def bounds_of(formula: Any, length: Bounds) -> Bounds:
    if formula.is_Symbol:
        return length
    if formula.is_Number:
        return exactly(float(formula))
    name = type(formula).__name__
    # A reshape leaves guards such as Mod(64 * length + 128, length + 2) == 0.
    if name in ("Mod", "PythonMod", "FloorDiv") and (quotient := _ratio(*formula.args)).is_Integer:
        return exactly(int(quotient) if name == "FloorDiv" else 0)
    function = FUNCTIONS.get(_TORCH_NAMES.get(name, name.removeprefix("OpaqueUnaryFn_")))
    return function(*(bounds_of(part, length) for part in formula.args)) if function else ANYTHING


@lru_cache
def _ratio(a: Any, b: Any) -> Any:
    return sympy.cancel(a / b) if a.is_polynomial() and b.is_polynomial() else sympy.nan


def slope_near(formula: Any, length: int) -> int | None:
    """The whole number by which it rises with each token, on one side of `length` at least; None if there is none."""
    for first in (length, max(length - _NEIGHBOURS + 1, 1)):
        values = [value_at(formula, first + step) for step in range(_NEIGHBOURS)]
        if len(set(values)) == 1:
            return 0
        if all(isinstance(value, sympy.Integer) for value in values):
            rises = {int(after - before) for before, after in pairwise(values)}
            if len(rises) == 1:
                return rises.pop()
    return None


def shown(formula: Any) -> str:
    return str(formula.xreplace({symbol: sympy.Symbol("length") for symbol in formula.free_symbols}))
