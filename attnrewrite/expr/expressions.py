"""Small expressions of one score, its head and its two positions. Every mask and score function is one of these.

Each op is defined for any input: a table's index is in range and an integer divisor is not zero. So generated code
needs no checks, even where it computes a hidden key. Floats may be infinite or NaN there.
"""

import base64
import hashlib
import json
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from threading import Lock
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnrewrite.expr.learnt import LEARNT, LearntTable

FULL = 2**30
"""The span of a head that forgets nothing. No row holds more tokens, so positions fit in 32 bits."""

Kind = Literal["bool", "int", "float"]
"""Integers have 64 bits. Floats have 32, except that a float64 model's scores keep its precision."""

VARIABLES = ("score", "h", "q", "k")
ON_TRUTH = ("and", "or", "not")
COMPARISONS = ("lt", "le", "eq")
ON_NUMBERS = ("add", "sub", "mul", "abs", "minimum", "maximum")
ON_INTEGERS = ("floor_divide", "remainder", "bit_and", "bit_or", "bit_xor")
"""Division rounds down, and a remainder has the divisor's sign, as in torch."""
ON_FLOATS = (
    *("div", "fmod", "floor", "exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "sin", "cos"),
    *("round_bfloat16", "round_float16"),
)
OTHERS = ("number", "lookup", "where", "to_int", "to_float")
"""`lookup` reads its flat table at its one argument. The casts take any other kind, and `to_int` rounds to zero."""
OPS = (*VARIABLES, *ON_TRUTH, *COMPARISONS, *ON_NUMBERS, *ON_INTEGERS, *ON_FLOATS, *OTHERS)

_STORED = {"bool": "?", "int": "<i8", "float": "<f8"}


@dataclass(frozen=True)
class LookupTable:
    """A flat, fixed list of values."""

    kind: Kind
    data: bytes

    @staticmethod
    def of(values: ArrayLike) -> "LookupTable":
        array = np.asarray(values)
        kind: Kind = "bool" if array.dtype.kind == "b" else "float" if array.dtype.kind == "f" else "int"
        return LookupTable(kind, array.astype(_STORED[kind]).tobytes())

    @cached_property
    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.data, _STORED[self.kind])

    def followed_by(self, copy: Any, offset: int = 0) -> Any:
        """As for a LearntTable. Here a copy never goes out of date."""
        return copy


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """Build these with the operators and with `apply`. Equal expressions are one object, so compare them with `is`."""

    op: str
    kind: Kind
    args: tuple["Expr", ...]
    value: Any
    """A `number`'s value or a `lookup`'s Table."""

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset([self.op] if self.op in VARIABLES else [name for x in self.args for name in x.variables])

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value. Use &, | and ~, or compare with `is`.")

    def __add__(self, other: "Like") -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: "Like") -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: "Like") -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: "Like") -> "Expr":
        return apply("div", self, other)

    def __floordiv__(self, other: "Like") -> "Expr":
        return apply("floor_divide", self, other)

    def __mod__(self, other: "Like") -> "Expr":
        return apply("remainder", self, other)

    def __neg__(self) -> "Expr":
        return self * -1

    def __lt__(self, other: "Like") -> "Expr":
        return apply("lt", self, other)

    def __le__(self, other: "Like") -> "Expr":
        return apply("le", self, other)

    def __gt__(self, other: "Like") -> "Expr":
        return apply("lt", other, self)

    def __ge__(self, other: "Like") -> "Expr":
        return apply("le", other, self)

    def equals(self, other: "Like") -> "Expr":
        return apply("eq", self, other)

    def __and__(self, other: "Like") -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: "Like") -> "Expr":
        return apply("or", self, other)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def __repr__(self) -> str:
        return _text(self, depth=8)

    @property
    def brief(self) -> str:
        """Its text if that fits in a table's cell, and otherwise nothing."""
        return text if len(text := repr(self)) <= 48 else ""

    def __reduce__(self) -> Any:
        return _intern, (self.op, self.kind, self.args, self.value)


Like = Expr | bool | int | float

_INTERNED: WeakValueDictionary[Any, Expr] = WeakValueDictionary()
_INTERNING = Lock()


def _intern(op: str, kind: Kind, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    key = (op, kind, args, value.hex() if isinstance(value, float) else value)  # NaN differs from itself.
    with _INTERNING:
        return _INTERNED.setdefault(key, Expr(op, kind, args, value))


def number(value: Like) -> Expr:
    if isinstance(value, Expr):
        return value
    kind: Kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
    return _intern("number", kind, (), value)


SCORE = _intern("score", "float")
H, Q, K = (_intern(name, "int") for name in "hqk")
TRUE, FALSE, ZERO = number(True), number(False), number(0)


def cast(x: Like, kind: Kind) -> Expr:
    x = number(x)
    if x.kind == kind:
        return x
    if kind == "bool":
        return ~x.equals(0)
    if x.op == "number" and math.isfinite(x.value):
        return number(int(x.value) if kind == "int" else float(x.value))
    return _intern(f"to_{kind}", kind, (x,))


def where(condition: Like, then: Like, otherwise: Like) -> Expr:
    condition = cast(condition, "bool")
    a, b = _promoted([then, otherwise], "bool")
    if condition.op == "number" or a is b:
        return b if condition is FALSE else a
    return (condition & a) | (~condition & b) if a.kind == "bool" else _intern("where", a.kind, (condition, a, b))


def lookup(values: ArrayLike, index: Expr) -> Expr:
    """`values[index]`, for an index that the caller keeps in range."""
    table = LookupTable.of(values)
    if index.op == "number" or (table.values == table.values[0]).all():
        return number(table.values[index.value if index.op == "number" else 0].item())
    if index.op == "lookup":
        return lookup(table.values[index.value.values], index.args[0])
    return _intern("lookup", table.kind, (index,), table)


def learnt_lookup(table: LearntTable, index: Expr) -> Expr:
    """Backends fold whatever has no variables, so a fixed index is written as one of `h`."""
    if not index.variables:
        index = _intern("add", "int", (_intern("mul", "int", (H, ZERO)), index))
    return _intern("lookup", "float", (index,), table)


def frozen(root: Expr) -> Expr:
    """`root` with the present values of its learnt tables."""
    for step in (x for x in steps(root) if isinstance(x.value, LearntTable)):
        index = Sum.of(step.args[0])
        fixed = lookup(step.value.values, step.args[0] if index.terms else number(index.constant))
        return frozen(substitute(root, {step: fixed}))
    return root


def apply(op: str, *given: Like) -> Expr:
    """`op` of operands that are first cast to one kind, simplified where that changes no value."""
    if op in ON_TRUTH:
        return _logical(op, [cast(x, "bool") for x in given])
    args = _promoted(given, "float" if op in ON_FLOATS else "int")
    kind = args[0].kind
    if op not in (*COMPARISONS, *ON_NUMBERS, *ON_FLOATS) and (op not in ON_INTEGERS or kind != "int"):
        raise ValueError(f"there is no op {op} on the kind {kind}")
    if op in ("floor_divide", "remainder"):
        args[1] = where(args[1].equals(0), 1, args[1])
    simpler = _on_integers(op, args) if kind == "int" else None
    if simpler is not None:
        return simpler
    if args[-1].op == "number" and args[-1].value == {"add": 0, "sub": 0, "mul": 1, "div": 1, "floor_divide": 1}.get(
        op
    ):
        return args[0]
    if op == "add" and args[0].op == "number" and args[0].value == 0:
        return args[1]
    return _intern(op, "bool" if op in COMPARISONS else kind, tuple(args))


def _promoted(given: Iterable[Like], least: Kind) -> list[Expr]:
    args = [number(x) for x in given]
    kinds: list[Kind] = [least, *(x.kind for x in args)]
    return [cast(x, max(kinds, key=list(_STORED).index)) for x in args]


def _logical(op: str, args: list[Expr]) -> Expr:
    first, last = args[0], args[-1]
    if op == "not":
        if first.op in ("lt", "le") and first.args[0].kind == "int":
            return apply("le" if first.op == "lt" else "lt", *first.args[::-1])
        if first.op in ("number", "not"):
            return first.args[0] if first.args else number(not first.value)
    else:
        neutral = TRUE if op == "and" else FALSE
        for one, other in ((first, last), (last, first)):
            if one.op == "number" or one is other:
                return other if one is neutral else one
    return _intern(op, "bool", tuple(args))


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "abs", *COMPARISONS)},
    **{"minimum": min, "maximum": max, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor},
}


def _on_integers(op: str, args: list[Expr]) -> Expr | None:
    first, last = args[0], args[-1]
    if all(x.op == "number" for x in args):
        return number(_IN_PYTHON[op](*(x.value for x in args)))
    if op in (*COMPARISONS, "minimum", "maximum") and not (gap := Sum.of(first) - Sum.of(last)).terms:
        if op in COMPARISONS:
            return number(_IN_PYTHON[op](gap.constant, 0))
        return first if (gap.constant < 0) == (op == "minimum") else last
    if op in ("add", "sub"):
        parts = Sum.of(first), Sum.of(last)
        total = _IN_PYTHON[op](*parts)
        if len(total.terms) < sum(len(part.terms) for part in parts) or all(part.constant for part in parts):
            return total.expression()  # type: ignore[no-any-return]
    return None


@dataclass(frozen=True)
class Sum:
    """An integer expression as a constant plus whole multiples of terms that are no sums."""

    terms: Mapping[Expr, int]
    constant: int = 0

    @staticmethod
    def of(x: Expr) -> "Sum":
        known: Sum | None = x.__dict__.get("_sum")
        if known is not None:
            return known
        if x.op == "number":
            return Sum({}, x.value)
        if x.op not in ("add", "sub", "mul"):
            return Sum({x: 1})
        a, b = map(Sum.of, x.args)
        if x.op != "mul":
            known = a + b if x.op == "add" else a - b
        elif a.terms and b.terms:
            return Sum({x: 1})
        else:
            known = a * b.constant if a.terms else b * a.constant
        x.__dict__["_sum"] = known
        return known

    def __add__(self, other: "Sum") -> "Sum":
        terms = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in (*self.terms, *other.terms)}
        return Sum({term: times for term, times in terms.items() if times}, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Sum":
        return Sum({term: times * factor for term, times in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: "Sum") -> "Sum":
        return self + other * -1

    def expression(self) -> Expr:
        parts = [(times < 0, term * abs(times)) for term, times in self.terms.items()]
        parts += [(self.constant < 0, number(abs(self.constant)))] if self.constant else []
        parts.sort(key=operator.itemgetter(0))
        first = parts.pop(0)[1] if parts and not parts[0][0] else ZERO
        if not self.terms:
            return number(self.constant)
        return reduce(lambda total, part: _intern("sub" if part[0] else "add", "int", (total, part[1])), parts, first)


def steps(*roots: Expr) -> list[Expr]:
    """Every part of the roots once, each after its operands."""
    ordered: dict[Expr, None] = {}
    pending = list(reversed(roots))
    while pending:
        if waiting := [x for x in pending[-1].args if x not in ordered]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`root` with all the replacements made at once."""
    new: dict[Expr, Expr] = {}
    for step in steps(root):
        args = [new[x] for x in step.args]
        if step in replacements or all(map(operator.is_, args, step.args)):
            new[step] = replacements.get(step, step)
        elif isinstance(step.value, LearntTable):
            new[step] = learnt_lookup(step.value, *args)
        elif step.op == "lookup":
            new[step] = lookup(step.value.values, *args)
        elif step.op in ("to_int", "to_float"):
            new[step] = cast(args[0], step.kind)
        else:
            new[step] = where(*args) if step.op == "where" else apply(step.op, *args)
    return new[root]


def to_json(root: Expr) -> list[list[Any]]:
    places = {step: place for place, step in enumerate(steps(root))}
    return [[x.op, x.kind, [places[arg] for arg in x.args], _as_json(x.value)] for x in places]


def digest(*roots: Expr) -> str:
    """Equal for equal expressions, in any process. Saved caches hold it."""
    return hashlib.sha256(json.dumps([to_json(frozen(root)) for root in roots]).encode()).hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, LearntTable):
        return value.key
    return base64.b64encode(value.data).decode() if isinstance(value, LookupTable) else value


def from_json(rows: Sequence[Sequence[Any]]) -> Expr:
    made: list[Expr] = []
    for op, kind, args, value in rows:
        if op not in OPS or kind not in _STORED or (op == "number" and not isinstance(value, int | float)):
            raise ValueError(f"{op!r} of {kind!r} is not part of an expression")
        if op == "lookup":
            value = LEARNT[value] if isinstance(value, int) else LookupTable(kind, base64.b64decode(value))
        made.append(_intern(op, kind, tuple(made[place] for place in args), value))
    return made[-1]


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}


def _text(x: Expr, depth: int) -> str:
    if x.op == "number":
        return f"{x.value:.6g}" if x.kind == "float" else str(x.value)
    if x.op == "to_float" or not x.args:
        return _text(x.args[0], depth) if x.args else x.op
    if not depth:
        return "..."
    args = [_text(arg, depth - 1) for arg in x.args]
    if x.op not in _SIGNS:
        return f"table[{args[0]}]" if x.op == "lookup" else f"{x.op}({', '.join(args)})"
    inner = (arg.args[0] if arg.op == "to_float" else arg for arg in x.args)
    bare = [arg.op not in _SIGNS or (x.op in COMPARISONS and arg.kind != "bool") for arg in inner]
    return f" {_SIGNS[x.op]} ".join(text if is_bare else f"({text})" for text, is_bare in zip(args, bare, strict=True))
