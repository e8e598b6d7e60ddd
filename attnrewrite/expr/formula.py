"""Computes an expression with torch, for whole tensors of scores, heads and positions."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnrewrite.expr.expressions import COMPARISONS, ON_FLOATS, ON_NUMBERS, VARIABLES, Expr, steps
from attnrewrite.expr.learnt import LearntTable

Functions = Mapping[str, Callable[..., Tensor]]

IN_TORCH: Functions = {
    **{name: getattr(torch, name) for name in (*COMPARISONS, *ON_NUMBERS, *ON_FLOATS) if hasattr(torch, name)},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{f"bit_{name}": getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "where": torch.where,
    "lookup": lambda table, index: table.index_select(0, index.reshape(-1)).reshape(index.shape),
    "to_int": lambda x: x.long(),
    "to_float": lambda like, x: x.to(like.dtype),
    "round_bfloat16": lambda x: x.bfloat16().to(x.dtype),
    "round_float16": lambda x: x.half().to(x.dtype),
}
"""`lookup` and `to_float` first get a constant: the table, or an empty tensor of the float dtype."""


class Formula:
    """An expression with its constants on a device, so that a call copies nothing from the host.

    Floats are `dtype`, which for a mask must stay float32. A backend may spell the ops with `functions` of its own.
    """

    def __init__(
        self, root: Expr, device: torch.device, dtype: torch.dtype = torch.float32, functions: Functions = IN_TORCH
    ) -> None:
        dtypes = {"bool": torch.bool, "int": torch.int64, "float": dtype}
        ordered = steps(root)
        constants = [x for x in ordered if x.op in ("number", "lookup", "to_float")]
        self.constants = [torch.tensor(_content(x), dtype=dtypes[x.kind], device=device) for x in constants]
        self.tables = [x.value if x.op == "lookup" else None for x in constants]
        for table, constant in zip(self.tables, self.constants, strict=True):
            if table:
                table.followed_by(constant)
        self.calls: list[tuple[Callable[..., Tensor], list[int]]] = []
        places = {x: len(VARIABLES) + place for place, x in enumerate(constants)}
        places |= {x: VARIABLES.index(x.op) for x in ordered if x.op in VARIABLES}
        for step in (x for x in ordered if x.args):
            own = [places[step]] if step in places else []
            places[step] = len(VARIABLES) + len(constants) + len(self.calls)
            self.calls.append((functions[step.op], own + [places[x] for x in step.args]))
        self.result = places[root]

    def reading(self, tables: Mapping[LearntTable, Tensor], counts: Tensor | None = None) -> "Formula":
        """The same formula on these values of its learnt tables. They get a gradient only where `counts` is true."""

        def guarded(table: Tensor, index: Tensor) -> Tensor:
            found = IN_TORCH["lookup"](table, index)
            return torch.where(counts, found, found.detach()) if counts is not None and table.requires_grad else found

        other, pairs = copy.copy(self), zip(self.tables, self.constants, strict=True)
        other.constants = [tables[x].to(own) if isinstance(x, LearntTable) else own for x, own in pairs]
        other.calls = [(guarded if x is IN_TORCH["lookup"] else x, operands) for x, operands in self.calls]
        return other

    def __call__(self, h: Tensor | None, q: Tensor, k: Tensor | None = None, score: Tensor | None = None) -> Tensor:
        """The arguments broadcast against each other. The result has only the axes of those that it reads."""
        values: list[Any] = [score, h, q, k, *self.constants]
        for function, operands in self.calls:
            values.append(function(*[values[place] for place in operands]))
        return values[self.result]  # type: ignore[no-any-return]


def _content(x: Expr) -> Any:
    return x.value.values if x.op == "lookup" else x.value if x.op == "number" else []
