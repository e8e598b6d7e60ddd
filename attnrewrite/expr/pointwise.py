"""Turns torch's pointwise ops and table lookups into expressions, with torch's rules for dtypes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnrewrite.expr.expressions import ON_FLOATS, ZERO, Expr, Kind, apply, cast, learnt_lookup, lookup, number, where
from attnrewrite.expr.learnt import LearntTable

MOST_TABLE_ENTRIES = 2**20
_ROUNDINGS = {torch.bfloat16: "round_bfloat16", torch.float16: "round_float16"}
_LARGEST_POWER = 16


class Inexpressible(Exception):
    """The message completes "it uses ...", and names the operation."""


class Value(NamedTuple):
    """One element of a tensor."""

    expr: Expr
    dtype: torch.dtype


class Condition(NamedTuple):
    """What must hold for an expression to equal the torch code that it came from."""

    holds: Expr
    problem: str
    """Completes "it ...", as in "divides by zero"."""


class Translator:
    """Where torch would raise an error or overflow, an expression gives some value. `conditions` say where that is."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []

    def call(self, name: str, given: Mapping[str, Any], dtype: torch.dtype) -> Value:
        """The result, of `dtype`, of the aten op `name`. Its arguments are in `given`, in the order of its schema."""
        name = usual_name(name, dtype)
        if name in _CASTS:
            return self.held_in(dtype, given["self"].expr)
        if name in _FILLS:
            fill = given.get("fill_value", given.get("s", _FILLS[name]))
            return self.held_in(dtype, _as(dtype, fill))
        if name not in _FUNCTIONS:
            raise Inexpressible(name)
        options = dict(given)
        alpha = options.pop("alpha", 1)
        if mode := options.pop("rounding_mode", None):
            name = f"{mode}_divide"
        if name in ("where", "masked_fill") or name.startswith("logical"):
            return self.held_in(dtype, _FUNCTIONS[name](*(_as(None, x) for x in options.values())))
        if name in COMPARING:
            examples = (torch.zeros((), dtype=x.dtype) if isinstance(x, Value) else x for x in options.values())
            common = torch.result_type(*examples)
            return Value(_FUNCTIONS[name](*(_as(common, x) for x in options.values())), torch.bool)
        # torch casts tensors to the result's dtype first, and keeps a number's precision.
        args: list[Any] = [
            x if x is None else _as(dtype if isinstance(x, Value) else None, x) for x in options.values()
        ]
        if alpha != 1:
            args[name != "rsub"] *= alpha
        self._require_defined(name, args, dtype)
        return self.held_in(dtype, _FUNCTIONS[name](*args))

    def held_in(self, dtype: torch.dtype, x: Expr) -> Value:
        """`x` as a tensor of `dtype` would hold it."""
        x = _as(dtype, x)
        if x.kind == "int" and dtype != torch.int64:
            limits = torch.iinfo(dtype)
            self.conditions.append(Condition((x >= limits.min) & (x <= limits.max), f"overflows {dtype}"))
        return Value(x, dtype)

    def look_up(self, table: Tensor, indices: Sequence[Expr], learnt: LearntTable | None = None) -> Value:
        """`table[*indices]`, with an integer for each axis. A negative one counts from the end."""
        _kind_of(table.dtype)
        if not 0 < table.numel() <= MOST_TABLE_ENTRIES:
            raise Inexpressible(f"a tensor of {table.numel():,} entries, where 1 to {MOST_TABLE_ENTRIES:,} are allowed")
        if table.is_meta:
            raise Inexpressible("a tensor on the meta device, which has no values")
        flat = ZERO
        for axis, (index, size) in enumerate(zip(indices, table.shape, strict=True)):
            problem = f"reads past the end of axis {axis} of a tensor of shape {list(table.shape)}"
            self.conditions.append(Condition((index >= -size) & (index < size), problem))
            from_the_start = index if index.op in ("h", "q", "k") else where(index < 0, index + size, index)
            place = apply("minimum", apply("maximum", from_the_start, 0), size - 1)
            flat = place if flat is ZERO else flat * size + place
        if learnt:
            return Value(learnt_lookup(learnt, flat), table.dtype)
        values = table.detach().cpu().flatten()
        return Value(lookup((values.double() if values.is_floating_point() else values).numpy(), flat), table.dtype)

    def _require_defined(self, name: str, args: list[Any], dtype: torch.dtype) -> None:
        if _kind_of(dtype) != "int":
            return
        if name in ("floor_divide", "trunc_divide", "remainder", "fmod"):
            self.conditions.append(Condition(~args[1].equals(0), "divides by zero"))
        if name in ("mul", "pow", "__lshift__"):
            in_floats = _FUNCTIONS[name](cast(args[0], "float"), cast(args[1], "int" if "shift" in name else "float"))
            self.conditions.append(Condition(apply("abs", in_floats) < 2.0**62, f"overflows {dtype}"))


def usual_name(name: str, dtype: torch.dtype | None) -> str:
    """One of the names that torch has for an op whose result is of `dtype`."""
    name = _SYNONYMS.get(name, name)
    return _ON_TRUTH_VALUES.get(name, name) if dtype == torch.bool else name


def _kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1):
        raise Inexpressible(str(dtype))
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def _as(dtype: torch.dtype | None, x: Any) -> Expr:
    """A Value, an expression or a number, cast to `dtype` if there is one."""
    expr = x.expr if isinstance(x, Value) else number(x)
    if dtype is None or (isinstance(x, Value) and x.dtype == dtype):
        return expr
    expr = cast(expr, _kind_of(dtype))
    if dtype not in _ROUNDINGS or expr.op == _ROUNDINGS[dtype]:
        return expr
    if expr.op == "number":
        return number(torch.tensor(expr.value, dtype=torch.float64).to(dtype).item())
    return apply(_ROUNDINGS[dtype], expr)


def _remainder(a: Expr, b: Expr) -> Expr:
    if "float" not in (a.kind, b.kind):
        return a % b
    rest = apply("fmod", a, b)
    return where(~rest.equals(0) & ~(rest < 0).equals(b < 0), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return a // b if "float" not in (a.kind, b.kind) else _floor((a - _remainder(a, b)) / b + 0.5)


def _trunc_divide(a: Expr, b: Expr) -> Expr:
    if "float" in (a.kind, b.kind):
        return _trunc(a / b)
    whole = apply("abs", a) // apply("abs", b)
    return where((a < 0).equals(b < 0), whole, -whole)


def _fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod", a, b) if "float" in (a.kind, b.kind) else a - _trunc_divide(a, b) * b


def _floor(x: Expr) -> Expr:
    return apply("floor", x) if x.kind == "float" else x


def _trunc(x: Expr) -> Expr:
    return where(x < 0, -_floor(-x), _floor(x))


def _round(x: Expr, decimals: Expr = ZERO) -> Expr:
    if decimals is not ZERO:
        raise Inexpressible("round with decimals")
    below = _floor(x)
    is_odd = ~(_floor(below / 2) * 2).equals(below)
    return where((x - below > 0.5) | ((x - below).equals(0.5) & is_odd), below + 1, below) if x.kind == "float" else x


def _pow(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "number" and abs(exponent.value) <= _LARGEST_POWER and exponent.value == int(exponent.value):
        factors = [base] * int(abs(exponent.value))
        product = reduce(Expr.__mul__, factors) if factors else number(1)
        return product if exponent.value >= 0 else number(1.0) / product
    if base.op == "number" and base.value > 0 and exponent.kind == "float":
        return apply("exp2", exponent * math.log2(base.value))
    if base.op == "number" and base.kind == "int" and abs(base.value) > 1:
        # A negative exponent gives 0.
        powers = [0, *(base.value**n for n in range(63) if abs(base.value) ** n < 2**63)]
        return lookup(powers, apply("minimum", apply("maximum", exponent + 1, 0), len(powers) - 1))
    if exponent.op == "number" and exponent.value % 1:
        return apply("sqrt", base) if exponent.value == 0.5 else apply("exp2", apply("log2", base) * exponent)
    raise Inexpressible(f"pow, unless its base is a positive number or its exponent a number up to {_LARGEST_POWER}")


def _clamp(x: Expr, least: Expr | None = None, most: Expr | None = None) -> Expr:
    x = x if least is None else apply("maximum", x, least)
    return x if most is None else apply("minimum", x, most)


def _power_of_two(bits: Expr) -> int:
    if bits.op != "number" or not 0 <= bits.value < 63:
        raise Inexpressible("a shift by anything but a number from 0 to 62")
    return int(2**bits.value)


COMPARING: dict[str, Callable[..., Expr]] = {
    "lt": Expr.__lt__,
    "le": Expr.__le__,
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
    "eq": Expr.equals,
    "ne": lambda a, b: ~a.equals(b),
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ("add", "sub", "mul", "abs", "minimum", "maximum", *ON_FLOATS)},
    **{f"logical_{name}": partial(apply, name) for name in ("and", "or", "not")},
    **{f"bitwise_{name}": partial(apply, f"bit_{name}") for name in ("and", "or", "xor")},
    **COMPARING,
    "logical_xor": lambda a, b: ~cast(a, "bool").equals(cast(b, "bool")),
    "bitwise_not": lambda x: -x - 1,
    "__lshift__": lambda x, bits: x * _power_of_two(bits),
    "__rshift__": lambda x, bits: x // _power_of_two(bits),
    "neg": Expr.__neg__,
    "rsub": lambda a, b: b - a,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "trunc_divide": _trunc_divide,
    "fmod": _fmod,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "round": _round,
    "pow": _pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: number(1.0) / x,
    "rsqrt": lambda x: number(1.0) / apply("sqrt", x),
    "log10": lambda x: apply("log2", x) * math.log10(2),
    "relu": lambda x: apply("maximum", x, 0),
    "sign": lambda x: (x > 0) - (x < 0),
    "clamp": _clamp,
    "where": where,
    "masked_fill": lambda x, hidden, fill: where(hidden, fill, x),
}
"""By their names in aten."""

_SYNONYMS = {
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"max": "maximum", "clamp_min": "maximum", "min": "minimum", "clamp_max": "minimum"},
    **{"true_divide": "div", "clip": "clamp", "sgn": "sign"},
    **{"bitwise_left_shift": "__lshift__", "bitwise_right_shift": "__rshift__"},
}
_ON_TRUTH_VALUES = {
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
    **{"mul": "logical_and", "minimum": "logical_and", "add": "logical_or", "maximum": "logical_or"},
}
_CASTS = ("to", "_to_copy", "type_as", "clone", "alias", "detach", "contiguous", "lift_fresh")
_FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1}
_FILLS |= dict.fromkeys(("full_like", "new_full", "scalar_tensor"), 0)
