"""Expressions as C++. The functions that it calls are in functions.cpp."""

import math
from textwrap import indent
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.source import KeySet, Printer, constant
from attnrewrite.expr.expressions import ON_TRUTH, VARIABLES, Expr

_TYPES = {"bool": "bool", "int": "int64_t", "float": "float"}


class CppPrinter(Printer):
    """Tables and whole numbers, such as a window's size, are left out of the source: a build takes seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[int] = []
        self.int_tables: list[int] = []
        self.float_tables: list[float] = []
        self._floats: list[tuple[Any, int]] = []
        """Each table of floats, and its offset."""

    def constants(self) -> list[Tensor]:
        """The fields of `Constants`, for all that was printed."""
        lists = (self.numbers, torch.int64), (self.int_tables, torch.int64), (self.float_tables, torch.float32)
        fields = [torch.tensor(values, dtype=dtype, device="cpu") for values, dtype in lists]
        for table, offset in self._floats:
            table.followed_by(fields[-1], offset)
        return fields

    def struct(self, name: str, keys: KeySet) -> str:
        """A type that holds what one query of one head needs for these keys."""
        members = [
            f"static constexpr bool MAY_HAVE_GAPS = {str(keys.may_have_gaps).lower()};",
            "Constants constants;",
            "int64_t h, q;",
            *self.before_keys(keys.first_seen, keys.first_open, keys.mask, keys.score),
            f"int64_t first_seen = {self._value(keys.first_seen)};",
            f"int64_t first_open = {self._value(keys.first_open)};",
            self._method("bool sees(int64_t k)", keys.mask),
            self._method("float changed(float score, int64_t k)", keys.score),
        ]
        return _block(f"struct {name}", members) + ";"

    def statement(self, x: Expr) -> str:
        return f"{_TYPES[x.kind]} {self.name(x)} = {self._computed(x)};"

    def _method(self, signature: str, root: Expr) -> str:
        return _block(f"{signature} const", [*self.for_keys(root), f"return {self._value(root)};"])

    def _computed(self, x: Expr) -> str:
        first = self._value(x.args[0])
        if x.op == "lookup":
            field = "float_tables" if x.kind == "float" else "int_tables"
            tables = getattr(self, field)
            offset = self._number(len(tables))
            self._floats += [(x.value, len(tables))] if x.kind == "float" else []
            tables.extend(x.value.values.tolist())
            return f"constants.{field}[{offset} + {first}]"
        if x.op in ("floor_divide", "remainder") and not x.args[1].variables and abs(constant(x.args[1])) < 2**63:
            # A divisor is worth its place in the source, since the compiler then multiplies instead.
            return f"op::{x.op}({first}, {constant(x.args[1])})"
        function = f"logical_{x.op}" if x.op in ON_TRUTH else x.op
        return f"op::{function}({', '.join([first, *map(self._value, x.args[1:])])})"

    def _value(self, x: Expr) -> str:
        if x.variables:
            return x.op if x.op in VARIABLES else self.name(x)
        value = constant(x)
        if x.kind == "int":
            return self._number(value)
        return str(value).lower() if x.kind == "bool" else _float(value)

    def _number(self, value: int) -> str:
        self.numbers.append(value)
        return f"constants.numbers[{len(self.numbers) - 1}]"


def _float(value: float) -> str:
    if math.isfinite(value):
        return f"{np.format_float_scientific(np.float32(value), trim='0')}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def _block(head: str, statements: list[str]) -> str:
    return "\n".join([f"{head} {{", *(indent(statement, "  ") for statement in statements), "}"])
