"""Expressions as Triton statements. A value has only the axes that it reads: queries, keys or both."""

import math

import torch
from torch import Tensor

from attnrewrite.backends.source import LONGEST, Printer, constant
from attnrewrite.expr.expressions import COMPARISONS, Expr, LookupTable, steps
from attnrewrite.expr.intervals import Intervals
from attnrewrite.expr.learnt import LearntTable

_VARIABLES = {"score": "s", "h": "head", "q": "t", "k": "key"}
_SIGNS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="},
    **{"and": "&", "or": "|", "bit_and": "&", "bit_or": "|", "bit_xor": "^"},
}
_CALLS = {
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "exp", "exp2", "log", "log2", "sqrt", "sigmoid", "sin", "cos")},
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "tanh": "tanh({})",
    "log1p": "libdevice.log1p({})",
    "fmod": "libdevice.fmod({}, {})",
    "round_bfloat16": "{}.to(tl.bfloat16).to(tl.float32)",
    "round_float16": "{}.to(tl.float16).to(tl.float32)",
}
_INTERPRETED = {"log1p": "log1p({})", "fmod": "{} % {}", "round_bfloat16": "round_bfloat16({})"}
"""The interpreter has no libdevice, and truncates to bfloat16."""
_PRECISE = {
    **{op: f"libdevice.{op}({{}})" for op in ("exp", "exp2", "tanh")},
    "add": "libdevice.add_rn({}, {})",
    "sub": "libdevice.sub_rn({}, {})",
    "div": "tl.div_rn({}, {})",
    "sqrt": "tl.sqrt_rn({})",
    "sigmoid": "tl.div_rn(1.0, 1.0 + libdevice.exp(-{}))",
}
"""On a card the usual spellings are approximate, and a sum may be merged with a product."""
_MAGNIFY_ERRORS = (*COMPARISONS, "to_int", "floor", "fmod", "sin", "cos", "round_bfloat16", "round_float16")
GATHERS = {
    dtype: f'tl.inline_asm_elementwise("ld.global.nc.{bits} $0, [$1];", "={register},l", [{{}}], {dtype}, True, 1)'
    for dtype, bits, register in (("tl.float32", "f32", "f"), ("tl.int32", "b32", "r"), ("tl.int64", "b64", "l"))
}
"""Triton would pass a whole tile of `tl.load` through shared memory for each stage, which soon overflows it."""
_INT32_MAX = 2**31 - 1


def table_on(device: torch.device, table: LookupTable | LearntTable) -> Tensor:
    dtype = getattr(torch, _stored_as(table).removeprefix("tl."))
    return table.followed_by(torch.tensor(table.values, dtype=dtype, device=device))


def _stored_as(table: LookupTable | LearntTable) -> str:
    if table.kind == "float":
        return "tl.float32"
    return _dtype("int", table.values.min().item(), table.values.max().item())


def _dtype(kind: str, least: float, most: float) -> str:
    if kind == "int":
        return "tl.int32" if -_INT32_MAX <= least <= most <= _INT32_MAX else "tl.int64"
    return "tl.int1" if kind == "bool" else "tl.float32"


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


class TritonPrinter(Printer):
    def __init__(self, heads: int, roots: list[Expr], interpreted: bool) -> None:
        super().__init__()
        self.intervals = Intervals(heads, LONGEST, reach=None)
        self.interpreted = interpreted
        self.calls = _CALLS | _INTERPRETED if interpreted else _CALLS
        self.precise = set() if interpreted else _needing_precision(roots)
        self.tables: dict[LookupTable | LearntTable, str] = {}
        """The kernel's pointer to each table that was printed."""
        self.ops: set[str] = set()
        """The ops that were printed, of which some need a function from functions.jinja."""

    def statement(self, x: Expr) -> str:
        self.ops.add(x.op)
        return f"{self.name(x)} = {self._computed(x)}"

    def value(self, x: Expr, dtype: str | None = None, on_tile: bool = False) -> str:
        """`x` as a tensor of `dtype`. With `on_tile`, it broadcasts against [queries, keys]."""
        dtype = dtype or self._dtype(x)
        if not x.variables:
            return f"tl.full([], {_literal(constant(x))}, {dtype})"
        text = _converted(_VARIABLES.get(x.op) or self.name(x), self._dtype(x), dtype)
        if not on_tile or _has_both_axes(x):
            return text
        return f"{text}[None, :]" if "k" in x.variables else f"{text}[:, None]"

    def _dtype(self, x: Expr) -> str:
        return _dtype(x.kind, *self.intervals(x))

    def _computed(self, x: Expr) -> str:
        if x.op in ("to_int", "to_float"):
            return f"{self.value(x.args[0])}.to({self._dtype(x)})"
        if x.op == "lookup":
            return self._looked_up(x)
        # An op works in the widest type among its operands and its result.
        integers = max((self._dtype(part) for part in (x, *x.args) if part.kind == "int"), default=None)
        args = [self.value(arg, integers if arg.kind == "int" else None, _has_both_axes(x)) for arg in x.args]
        text = self._applied(x, args)
        return _converted(text, integers, self._dtype(x)) if x.kind == "int" else text

    def _looked_up(self, x: Expr) -> str:
        pointer = self.tables.setdefault(x.value, f"Table{len(self.tables)}")
        places = f"{pointer} + {self.value(x.args[0])}"
        stored = _stored_as(x.value)
        if _has_both_axes(x) and not self.interpreted:
            loaded = GATHERS[stored].format(f"({places}).to(tl.int64)")
        else:
            loaded = f"tl.load({places})"
        return f"{loaded} != 0" if x.kind == "bool" else _converted(loaded, stored, self._dtype(x))

    def _applied(self, x: Expr, args: list[str]) -> str:
        if x in self.precise and x.op in _PRECISE:
            return _PRECISE[x.op].format(*args)
        if x.op in _SIGNS:
            return f" {_SIGNS[x.op]} ".join(map(_bare, x.args, args))
        if x.op in ("minimum", "maximum"):
            nans = ", tl.PropagateNan.ALL" if x.kind == "float" else ""
            return f"tl.{x.op}({args[0]}, {args[1]}{nans})"
        if x.op in ("floor_divide", "remainder"):
            return self._divided(x, *args)
        return self.calls[x.op].format(*args)

    def _divided(self, x: Expr, a: str, b: str) -> str:
        divisor = x.args[1]
        size = 0 if divisor.variables else constant(divisor)
        if 0 < size <= _INT32_MAX and size.bit_count() == 1:
            return f"{a} >> {size.bit_length() - 1}" if x.op == "floor_divide" else f"{a} & {size - 1}"
        if all(least >= 0 and most < 2**63 for least, most in map(self.intervals, x.args)):
            return f"{a} {'//' if x.op == 'floor_divide' else '%'} {_bare(divisor, b)}"
        return f"floor_divide({a}, {b})" if x.op == "floor_divide" else f"{a} - floor_divide({a}, {b}) * {b}"


def _bare(x: Expr, typed: str) -> str:
    """Beside a tensor, an ordinary number needs no type. Triton would take others as unsigned or as float64."""
    if x.variables or x.kind == "bool":
        return typed
    value = constant(x)
    return repr(value) if value == 0 or 1e-30 < abs(value) <= _INT32_MAX else typed


def _converted(text: str, dtype: str | None, wanted: str) -> str:
    if dtype == wanted:
        return text
    return f"{text}.to({wanted})" if text.isidentifier() else f"({text}).to({wanted})"


def _has_both_axes(x: Expr) -> bool:
    return "score" in x.variables or x.variables > {"k"}


def _needing_precision(roots: list[Expr]) -> set[Expr]:
    """The floats whose last bit can decide a bucket or a comparison. The score's own last bits are chance anyway."""
    found: set[Expr] = set()
    for x in reversed(steps(*roots)):
        if x in found or x.op in _MAGNIFY_ERRORS:
            found.update(arg for arg in x.args if arg.kind == "float" and "score" not in arg.variables)
    return found
