"""Traces a function with FlexAttention's signature into an expression.

The function runs once, on tensors that have no values and record each op. So it cannot branch on its arguments, and
one trace holds for all of them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.learnt import Recipes
from attnrewrite.errors import Error
from attnrewrite.expr.expressions import SCORE, Expr, H, K, Q, cast, number
from attnrewrite.expr.learnt import LearntTable
from attnrewrite.expr.pointwise import Condition, Inexpressible, Translator, Value
from attnrewrite.support.torch_private import (
    NO_TORCH_FUNCTION,
    TorchDispatchMode,
    overload_name,
    schema_of,
    tree_leaves,
    tree_map_only,
    without_values,
)

_BRANCH = (
    "a Python branch on a tensor, or its number (if, and, or, not, min, max, int, math). Use torch.where, &, | and ~"
)
_PLACES = (None, *(Value(x, torch.int64) for x in (H, Q, K)))
"""`b`, which has no value, and then `h`, `q` and `k`."""
_PLACE_IN_BATCH = "b, and a row's result may not depend on its place in the batch"


@dataclass(frozen=True)
class Traced:
    result: Expr
    conditions: tuple[Condition, ...]
    tensors: tuple[Tensor, ...]
    """Those that the function read. The expression holds a copy of their values."""
    parameters: tuple[nn.Parameter, ...]
    """Those that it follows instead, through `recipes`."""
    recipes: Recipes


def trace_mask(function: Callable[..., Any]) -> Traced:
    """Raises Inexpressible, or whatever the function itself raises."""
    return _Tracer(is_mask=True).trace(function, *_PLACES)


def trace_score(function: Callable[..., Any]) -> Traced:
    """Parameters are followed, unless the function uses one in a way that needs its value."""
    variables = Value(SCORE, torch.float32), *_PLACES
    with suppress(Inexpressible):
        traced = _Tracer(is_mask=False, learns=True).trace(function, *variables)
        if traced.recipes.is_complete or not traced.parameters:
            return traced
    return _Tracer(is_mask=False).trace(function, *variables)


class _Element(Tensor):
    """A tensor with no axes that stands for an expression, or for `b` if it has none."""

    value: Value | None

    def __new__(cls, value: Value | None) -> "_Element":
        dtype = value.dtype if value else torch.int64
        element = without_values(cls, dtype)
        element.value = value
        return element

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Error("a mask or score function kept one of its arguments, which have no values outside it")

    __torch_function__ = NO_TORCH_FUNCTION

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.value.expr) if self.value else "b"


@dataclass(frozen=True)
class _PartlyIndexedTensor:
    """`table[h]`, on its way to `table[h][q - k]`."""

    tracer: "_Tracer"
    table: Tensor
    indices: tuple[Any, ...]

    def __getitem__(self, more: Any) -> Any:
        return self.tracer.index(self.table, (*self.indices, *(more if isinstance(more, tuple) else (more,))))

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise Inexpressible("a tensor that is indexed on only some of its axes. Give an integer for each")


class _Tracer(TorchDispatchMode):
    def __init__(self, is_mask: bool, learns: bool = False) -> None:
        super().__init__()
        self.is_mask, self.learns = is_mask, learns
        self.recipes = Recipes()

        self.translator = Translator()
        self.read: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}

    def trace(self, function: Callable[..., Any], *variables: Value | None) -> Traced:
        # In inference mode torch would not take ops apart as it does otherwise.
        with torch.inference_mode(False), torch.no_grad():
            given = [_Element(variable) for variable in variables]
            with _Indexing(self), self:
                result = function(*given)
        if not isinstance(result, Tensor | bool | int | float):
            raise Inexpressible(f"a {type(result).__name__} as its result, where one number is needed")
        found = self.value_of(result, "its result").expr if isinstance(result, Tensor) else number(result)
        if self.is_mask and found.kind != "bool":
            raise Inexpressible("a number as its result, where a truth value is needed. Add a bias with a ScoreMod")
        found = found if self.is_mask else cast(found, "float")
        followed = {key: x for key, x in self.read.items() if self.learns and self.recipes.follows(x)}
        copied = tuple(x for key, x in self.read.items() if key not in followed)
        parameters = tuple(x for x in followed.values() if isinstance(x, nn.Parameter))
        return Traced(found, tuple(self.translator.conditions), copied, parameters, self.recipes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Inexpressible(f"{name}, which draws random numbers")
        if not any(isinstance(x, _Element) for x in tensors):
            self._note(tensors)
            result = op(*args, **kwargs)
            self.recipes.record(op, args, kwargs, tensors, result)
            self.made |= {id(x): x for x in tree_leaves(result) if isinstance(x, Tensor)}
            return result
        if name == "_local_scalar_dense":
            self.value_of(args[0], name)
            raise Inexpressible(_BRANCH)
        if name.startswith("new_") or name.endswith("_like"):  # These take only the dtype, even from `b`.
            args = (_Element(Value(number(0), args[0].dtype)), *args[1:])
            if name.startswith("new_") and args[1]:
                raise Inexpressible(f"{name} with axes")
        schema = schema_of(op)
        if schema.is_mutable:
            return self._in_place(op, args, kwargs)
        names = [argument.name for argument in schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        given = tree_map_only(Tensor, lambda x: self.value_of(x, name), given)
        return _Element(self._checked(self.translator.call(name, given, _result_dtype(op, args, kwargs))))

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Any:
        """`score += bias`. As in torch, every name for the element sees the change."""
        name = op.overloadpacket.__name__
        plain = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if not isinstance(args[0], _Element) or "out" in kwargs or not hasattr(plain, overload_name(op)):
            raise Inexpressible(f"{name}, which writes into a tensor")
        result = self.__torch_dispatch__(getattr(plain, overload_name(op)), (), args, kwargs)
        args[0].value = self.translator.held_in(args[0].dtype, result.value.expr)
        return args[0]

    def index(self, table: Tensor, indices: Sequence[Any]) -> Any:
        self._note([table])
        if isinstance(table, _Element) or len(indices) > table.dim():
            raise Inexpressible(f"{len(indices)} indices for a tensor of {table.dim()} axes")
        if len(indices) < table.dim():
            return _PartlyIndexedTensor(self, table, tuple(indices))
        places = [self.value_of(x, "an index").expr if isinstance(x, Tensor) else x for x in indices]
        if not all(type(x) is int or (isinstance(x, Expr) and x.kind == "int") for x in places):
            raise Inexpressible("an index that is not an integer, such as a slice or a truth value")
        return _Element(self._checked(self.translator.look_up(table, [*map(number, places)], self._learnt(table))))

    def value_of(self, x: Tensor, user: str) -> Value:
        if isinstance(x, _Element):
            if x.value is None:
                raise Inexpressible(_PLACE_IN_BATCH)
            return x.value
        if x.numel() != 1:
            raise Inexpressible(f"a whole tensor of shape {list(x.shape)} in {user}. Index it down to one number")
        self._note([x])
        return self.translator.look_up(x.reshape(()), [], self._learnt(x))

    def _learnt(self, x: Tensor) -> LearntTable | None:
        return self.recipes.table_of(x) if self.learns else None

    def _note(self, tensors: Sequence[Tensor]) -> None:
        self.read |= {id(x): x for x in tensors if id(x) not in self.made and not isinstance(x, _Element)}

    def _checked(self, value: Value) -> Value:
        if self.is_mask and value.dtype == torch.float64:
            raise Inexpressible("float64, and masks are computed in integers and float32")
        return value


class _Indexing(TorchFunctionMode):
    """torch would read the number out of an index with no axes."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, _Element) for x in tree_leaves(args)):
            if function is Tensor.__getitem__:
                return self.tracer.index(args[0], args[1] if isinstance(args[1], tuple) else args[1:])
            if function is torch.nn.functional.embedding:
                return self.tracer.index(args[1], args[:1])
        return function(*args, **kwargs or {})


def _result_dtype(op: Any, args: Any, kwargs: Any) -> torch.dtype:
    """torch's own answer, for operands that are all ones."""
    args, kwargs = tree_map_only(Tensor, lambda x: torch.ones((), dtype=x.dtype, device="cpu"), (args, kwargs))
    try:
        result = op(*args, **{name: value for name, value in kwargs.items() if name != "device"})
    except (RuntimeError, IndexError) as error:
        raise Inexpressible(f"{op.overloadpacket.__name__}: {str(error).partition(chr(10))[0]}") from None
    if not isinstance(result, Tensor) or result.dim():
        raise Inexpressible(op.overloadpacket.__name__)
    return result.dtype
