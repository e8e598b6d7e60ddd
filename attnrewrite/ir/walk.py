"""Follows one element of a tensor back through the ops that only move elements about."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.fx import Node

from attnrewrite.expr.bounds import Bounds
from attnrewrite.expr.expressions import Expr
from attnrewrite.ir.nodes import (
    arguments,
    describe,
    dtype_of,
    grows,
    is_tensor,
    op_name,
    operand,
    shape_of,
    size_at,
    token_axes,
)


class UnknownOp(Exception):
    """An op moves values about in a way that is not written down here."""


Value = TypeVar("Value", Bounds, Expr)


class Walk(ABC, Generic[Value]):
    """A subclass chooses what stands for an index or an element: bounds on it, or an expression for it.

    Each method `_op_NAME` gives one element of that op's result. It may change the list of indices that it is given.
    """

    length: Value

    @abstractmethod
    def at(self, node: Node, index: tuple[Value, ...] = ()) -> Value:
        """One element of a node."""

    @abstractmethod
    def _number(self, value: Any) -> Value: ...

    @abstractmethod
    def _from_the_start(self, place: Value, size: int) -> Value:
        """An index that counts from the end if it is negative."""

    @abstractmethod
    def _wrapped(self, place: Value, size: int) -> Value: ...

    @abstractmethod
    def _unless_positive(self, offset: Value, element: Value) -> Value:
        """The element, or zero where `offset` is positive."""

    @abstractmethod
    def _joined(self, pieces: Sequence[Node], index: list[Value], axis: int) -> Value:
        """An element of the pieces, put end to end along `axis`."""

    def _size(self, size: int) -> Value:
        """The size of an axis, which may follow the length."""
        offset = size_at(size, 0)
        return self.length * (size_at(size, 1) - offset) + offset if grows(size) else self._number(size)

    def broadcast(self, value: Any, index: tuple[Value, ...]) -> Value:
        """The element of a node or number that meets `index` of a larger tensor."""
        if not isinstance(value, Node):
            return self._number(value)
        shape = shape_of(value) if is_tensor(value) else ()
        pairs = zip(shape, index[len(index) - len(shape) :], strict=True)
        return self.at(value, tuple(self._number(0) if size == 1 else place for size, place in pairs))

    def unravel(self, flat: Value, sizes: Sequence[int]) -> list[Value]:
        """The index, in a tensor of these sizes, of the element that is number `flat`."""
        return [self._wrapped(flat // math.prod(sizes[axis + 1 :]), size) for axis, size in enumerate(sizes)]

    def _moved(self, node: Node, index: tuple[Value, ...]) -> Value | None:
        """The element, or None if no method is written for the node's op."""
        method = getattr(self, f"_op_{op_name(node)}", None)
        return method(node, list(index), arguments(node)) if method else None

    def _op_arange(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        start, step = (self.broadcast(given.get(name, usual), ()) for name, usual in (("start", 0), ("step", 1)))
        return start + index[0] * step

    def _op_full(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self.broadcast(next(given[name] for name in ("fill_value", "value", "s") if name in given), ())

    _op_fill = _op_scalar_tensor = _op_full

    def _op_eye(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self._unless_positive(index[0] - index[1], self._unless_positive(index[1] - index[0], self._number(1)))

    def _op_expand(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self.broadcast(operand(node), tuple(index))

    def _op_outer(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self.at(operand(node), (index[0],)) * self.at(operand(node, 1), (index[1],))

    def _op_permute(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self.at(operand(node), tuple(index[given["dims"].index(axis)] for axis in range(len(index))))

    def _op_reshape(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        before, after = shape_of(operand(node)), shape_of(node)
        places: list[Value] = []
        for (old, old_end), (new, new_end) in itertools.zip_longest(_groups(before), _groups(after), fillvalue=(0, 0)):
            sizes = before[old:old_end], after[new:new_end]
            if math.prod(sizes[0]) != math.prod(sizes[1]) or before[old_end:][:1] != after[new_end:][:1]:
                raise UnknownOp(describe(node))
            flat = self._number(0)
            for place, size in zip(index[new:new_end], sizes[1], strict=True):
                flat = flat * size + place
            places += self.unravel(flat, sizes[0])
            places += index[new_end : new_end + 1]
        return self.at(operand(node), tuple(places))

    def _op_repeat(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        shape = shape_of(operand(node))
        first = len(index) - len(shape)
        triples = list(zip(index[first:], shape, shape_of(node)[first:], strict=True))
        if any(grows(old) and old != new for _, old, new in triples):
            raise UnknownOp(describe(node))
        return self.at(operand(node), tuple(x if old == new else self._wrapped(x, old) for x, old, new in triples))

    def _op_slice(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        axis = given["dim"]
        start = self._from_the_start(self.broadcast(given["start"] or 0, ()), shape_of(operand(node))[axis])
        index[axis] = start + index[axis] * self.broadcast(given["step"], ())
        return self.at(operand(node), tuple(index))

    def _op_select(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        shape = shape_of(operand(node))
        axis = given["dim"] % len(shape)
        index.insert(axis, self._from_the_start(self.broadcast(given["index"], ()), shape[axis]))
        return self.at(operand(node), tuple(index))

    def _op_flip(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        for axis in given["dims"]:
            index[axis] = self._size(shape_of(node)[axis]) - 1 - index[axis]
        return self.at(operand(node), tuple(index))

    def _op_index(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self._indexed(node, index, given["indices"])

    def _op_embedding(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self._indexed(node, index, [given["indices"]])

    def _op_index_select(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        return self._indexed(node, index, [None] * (given["dim"] % len(index)) + [given["index"]])

    def _indexed(self, node: Node, index: list[Value], lookups: Sequence[Any]) -> Value:
        shape = shape_of(operand(node))
        first = next(axis for axis, lookup in enumerate(lookups) if lookup is not None)
        if any(lookup is None or dtype_of(lookup) == torch.bool for lookup in lookups[first:]):
            raise UnknownOp(describe(node))
        stop = len(index) - len(shape[len(lookups) :])
        chosen = [
            self._chosen(self.broadcast(lookup, tuple(index[first:stop])), size)
            for lookup, size in zip(lookups[first:], shape[first:], strict=False)
        ]
        return self.at(operand(node), tuple(index[:first] + chosen + index[stop:]))

    def _chosen(self, place: Value, size: int) -> Value:
        """An index that the model has computed, so that the shapes do not keep it in range."""
        return self._from_the_start(place, size)

    def _op_tril(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        above = index[-1] - index[-2] - self.broadcast(given["diagonal"], ())
        return self._unless_positive(above if op_name(node) == "tril" else -above, self.at(operand(node), tuple(index)))

    _op_triu = _op_tril

    def _op_cat(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        for piece in given["tensors"]:
            if len(shape_of(piece)) != len(index):
                raise UnknownOp(describe(piece))
        return self._joined(given["tensors"], index, given["dim"])

    def _op_diff(self, node: Node, index: list[Value], given: dict[str, Any]) -> Value:
        if given["n"] != 1:
            raise UnknownOp(describe(node))
        axis = given["dim"]
        pieces = [given[name] for name in ("prepend", "self", "append") if given[name] is not None]
        following = self._joined(pieces, with_place(index, axis, index[axis] + 1), axis)
        return following - self._joined(pieces, index, axis)


def with_place(index: Sequence[Value], axis: int, place: Value) -> list[Value]:
    changed = list(index)
    changed[axis] = place
    return changed


def _groups(shape: Sequence[int]) -> list[tuple[int, int]]:
    """The runs of fixed axes before, between and after the token axes."""
    cuts = [-1, *token_axes(shape), len(shape)]
    return [(before + 1, after) for before, after in itertools.pairwise(cuts)]
