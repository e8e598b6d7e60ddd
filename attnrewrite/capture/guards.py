"""The formulas in the length that a trace leaves behind, and where in the model's code it assumed them."""

import inspect
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx import Node

from attnrewrite.errors import UnsupportedModel
from attnrewrite.expr.bounds import ANYTHING, FUNCTIONS, Bounds, exactly
from attnrewrite.ir.nodes import arguments, descendants, op_name, operand, shape_of, value_of
from attnrewrite.support.torch_private import shape_guards, symbol_of, tree_leaves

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
    """A slice leaves "length != the table's size" or "length - 1 != 1" behind, which does not concern the values."""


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


def length_guards(length: torch.SymInt) -> list[Assumption]:
    """What the model's Python, and torch's own, took the length to be."""
    found = {}
    for formula, place in shape_guards(length):
        if formula.free_symbols == {symbol_of(length)}:
            in_torch = isinstance(place, str) or Path(place.filename).is_relative_to(Path(torch.__file__).parent)
            code = "the model's code" if in_torch else f"{Path(place.filename).name}, line {place.lineno}"
            what = f"{code} (it assumed {shown(formula)})"
            found[formula] = Assumption(formula, what, in_torch and isinstance(formula, sympy.Ne))
    return list(found.values())


def one_length_only(source: Node, length: int) -> UnsupportedModel:
    """The refusal for a trace, with the token input `source`, in which the length is no longer a symbol."""

    def takes_one_token(node: Node) -> bool:
        is_cut = op_name(node) in ("select", "slice", "unbind", "split", "chunk")
        if not is_cut or shape_of(operand(node))[-2:] == (length, length):  # A cut of the scores takes no token.
            return False
        axis, result = arguments(node)["dim"], tree_leaves(value_of(node))[0]
        return bool(
            shape_of(operand(node))[axis] == length and result.numel() * length == value_of(operand(node)).numel()
        )

    def takes_only_a_shape(node: Node) -> bool:
        return op_name(node) == "sym_size" or op_name(node).startswith("new_") or op_name(node).endswith("_like")

    picks = list(filter(takes_one_token, descendants([source], stop=takes_only_a_shape)))
    if sum(len(tree_leaves(value_of(node))) for node in picks) >= length:
        return UnsupportedModel(
            f"{Counter(map(module_path, picks)).most_common(1)[0][0] or 'the model'} takes the tokens one by one in "
            "a Python loop. docs/guides/adding-a-family.md shows how to explain a recurrence."
        )
    places = (place for formula, place in shape_guards(value_of(source)) if isinstance(formula, sympy.Eq))
    code = next(
        (f"{Path(at.filename).name}, line {at.lineno}" for at in places if not isinstance(at, str)), "the model"
    )
    return UnsupportedModel(
        f"{code} turns the length into a plain number, as int() and range() do, so the trace holds for one length "
        "only. Compute it with tensor ops, such as torch.arange(length), and with the size as torch gives it."
    )


def calling_site() -> str:
    """`file:line:instruction` of the code outside torch and this package that led here."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "attnrewrite"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}" if frame else ""


def module_path(node: Node) -> str:
    """The module in which an exported node was traced."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = str(paths[-1]).removeprefix("model").lstrip(".") if paths else ""
    return re.sub(r"\.slice\(None, \w+, None\)", "", path)  # Left by `layers[:count]`.
