"""Bounds on one element of a tensor made from positions, for a whole region of indices and lengths at once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.expr import bounds
from attnrewrite.expr.bounds import ANYTHING, FALSE, FUNCTIONS, Bounds, either, exactly, less, maximum, minimum
from attnrewrite.expr.pointwise import COMPARING, usual_name
from attnrewrite.ir.evaluate import Evaluator, call_on_cpu, call_on_numbers
from attnrewrite.ir.nodes import (
    Varies,
    arguments,
    describe,
    dtype_of,
    is_pointwise,
    is_random,
    is_tensor,
    named_axes,
    op_name,
    operand,
    shape_of,
    token_axes_of,
    value_of,
    varies,
)
from attnrewrite.ir.walk import UnknownOp, Walk, with_place
from attnrewrite.support.torch_private import schema_of, tree_leaves

Index = tuple[Bounds, ...]

_ON_NUMBERS = {"floordiv": "floor_divide", "mod": "remainder", "truediv": "div", "sym_max": "max", "sym_min": "min"}
"""What a trace does with the length, by the names of the same ops on tensors."""
_SELECTING = {"where", "masked_fill", "neg", "abs", "relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
_KEEP_WHOLE = {"add", "sub", "rsub", "mul", "to", "remainder", "sym_float"}
_MAKE_WHOLE = {"floor", "ceil", "trunc", "floor_divide"}
_REDUCTIONS = {"max": maximum, "amax": maximum, "any": maximum, "min": minimum, "amin": minimum, "all": minimum}


class Elements(Walk[Bounds]):
    """`constants` gives what does not depend on the length."""

    def __init__(self, constants: Evaluator, length: Bounds) -> None:
        self.constants, self.length = constants, length
        self._known: dict[Any, Bounds] = {}
        self.steady, self._is_whole = cache(self._steady), cache(self._holds_whole_numbers)

    def at(self, node: Node, index: Index = ()) -> Bounds:
        value = self.steady(node)
        return self._derived(node, index) if value is None else _look_up(value, index)

    def _steady(self, node: Node) -> Any:
        """The node's value if that is the same at every length of the region, else None."""
        if varies(node) < Varies.WITH_POSITION:
            return self.constants(node)
        if node is self.constants.program.length or token_axes_of(node):
            return None
        if all(self.steady(used) is not None for used in node.all_input_nodes):
            return call_on_cpu(node, self.steady)
        if not is_tensor(node) or not math.prod(shape_of(node)):
            return None
        try:
            value = self._derived(node, tuple(bounds.between(0, size - 1) for size in shape_of(node))).constant
        except UnknownOp:
            return None
        return None if value is None else torch.full(shape_of(node), value, dtype=torch.float64).to(dtype_of(node))

    def _derived(self, node: Node, index: Index) -> Bounds:
        if node is self.constants.program.length:
            return self.length
        key = (node, *((place.low.shape, place.low.tobytes(), place.high.tobytes()) for place in index))
        if key not in self._known:
            name = op_name(node)
            if name in _REDUCTIONS and len(node.all_input_nodes) == 1 and is_tensor(node):
                value = self._reduced(node, index)
            elif (moved := self._moved(node, index)) is not None:
                value = moved
            elif is_pointwise(node) or schema_of(node.target) is None:
                value = self._pointwise(node, index)
            else:
                raise UnknownOp(describe(node))
            if is_tensor(node):
                value = _held_in(dtype_of(node), value, value.constant is None and self._rounds(node))
            self._known[key] = value
        return self._known[key]

    def _rounds(self, node: Node) -> bool:
        """Whether its exact result may lie between two of its dtype's numbers, even where those are all whole."""
        if op_name(node) == "to" and dtype_of(node).itemsize >= dtype_of(operand(node)).itemsize:
            return False
        computes = op_name(node) == "cumsum" or (is_pointwise(node) and op_name(node) not in _SELECTING)
        return computes and not self._is_whole(node)

    def _holds_whole_numbers(self, value: Any) -> bool:
        if not isinstance(value, Node):
            return not isinstance(value, float) or math.isinf(value) or value.is_integer()
        if not isinstance(value_of(value), float) and not (is_tensor(value) and dtype_of(value).is_floating_point):
            return True
        if varies(value) < Varies.WITH_POSITION:
            constant = torch.as_tensor(self.constants(value))
            return torch.equal(constant, constant.round())
        keeps = op_name(value) in _SELECTING | _KEEP_WHOLE or (is_tensor(value) and not is_pointwise(value))
        given = tree_leaves((value.args, value.kwargs))
        return op_name(value) in _MAKE_WHOLE or (keeps and all(map(self._is_whole, given)))

    def _number(self, value: Any) -> Bounds:
        return exactly(value)

    def _from_the_start(self, place: Bounds, size: int) -> Bounds:
        if place.least >= 0:
            return place
        wrapped = maximum(place + self._size(size), FALSE)
        return wrapped if place.most < 0 else either([place, wrapped])

    def _wrapped(self, place: Bounds, size: int) -> Bounds:
        return FALSE if size == 1 else place if place.most < size else bounds.remainder(place, exactly(size))

    def _unless_positive(self, offset: Bounds, element: Bounds) -> Bounds:
        return bounds.choose(less(FALSE, offset), FALSE, element)

    def _pointwise(self, node: Node, index: Index) -> Bounds:
        name = op_name(node)
        if name == "getitem" or is_random(node):
            raise UnknownOp(describe(node))
        inputs = {used: self.broadcast(used, index) for used in node.all_input_nodes}
        if is_tensor(node) and all(is_tensor(used) and x.constant is not None for used, x in inputs.items()):
            return exactly(call_on_numbers(node, {used: x.least for used, x in inputs.items()}))
        options = arguments(node)
        mode, alpha = options.pop("rounding_mode", None), options.pop("alpha", 1)
        if name == "to":
            x = inputs[operand(node)]
            truncates = not dtype_of(node).is_floating_point and (x.rounded or not self._is_whole(operand(node)))
            return FUNCTIONS["trunc"](x) if truncates and dtype_of(node) != torch.bool else x
        if alpha != 1 or not all(isinstance(value, Node | int | float | None) for value in options.values()):
            return ANYTHING
        values: list[Any] = [None if value is None else self.broadcast(value, index) for value in options.values()]
        if name in COMPARING and is_tensor(node) and isinstance(node.args[1], float | int):
            common = torch.result_type(value_of(operand(node)), node.args[1])
            values = [_held_in(common, value) if common.is_floating_point else value for value in values]
        if name == "masked_fill":
            return bounds.choose(values[1], values[2], values[0])
        if name == "clamp":
            return minimum(maximum(values[0], values[1] or exactly(-math.inf)), values[2] or exactly(math.inf))
        if name == "rsub":
            name, values = "sub", values[::-1]
        if mode == "floor" or (mode == "trunc" and values[0].least >= 0 and values[1].least > 0):
            name = "floor_divide"
        elif mode:
            return ANYTHING
        name = usual_name(_ON_NUMBERS.get(name, name), dtype_of(node) if is_tensor(node) else None)
        return FUNCTIONS[name](*values) if name in FUNCTIONS else ANYTHING

    def _along(self, node: Node, index: list[Bounds], axes: Sequence[int]) -> Bounds:
        """Bounds on all the elements along `axes`. The first gets a case of its own, as it often is one."""
        if not axes:
            return self.at(node, tuple(index))
        axis, size = axes[0], shape_of(node)[axes[0]]
        first = self._along(node, with_place(index, axis, FALSE), axes[1:])
        if size == 1:
            return first
        # Each corner of the region becomes two, on a new leading axis.
        rank = max(place.low.ndim for place in (self.length, *index))
        last = np.maximum(self._size(size).high - 1, 1)
        last = last.reshape((1,) * (rank - last.ndim) + last.shape)
        rest = self._along(node, with_place(index, axis, exactly(np.stack([np.ones_like(last), last]))), axes[1:])
        low = rest.low.min(0) if rest.low.ndim > rank else rest.low
        high = rest.high.max(0) if rest.high.ndim > rank else rest.high
        return either([first, Bounds(low, high, rest.rounded)])

    def _reduced(self, node: Node, index: Index) -> Bounds:
        source, shape = operand(node), shape_of(operand(node))
        axes = sorted(axis % len(shape) for axis in named_axes(node) or range(len(shape)))
        places = list(index)
        for axis in axes if len(index) < len(shape) else ():
            places.insert(axis, FALSE)
        first, last = list(places), list(places)
        for axis in axes:
            first[axis], last[axis] = FALSE, self._size(shape[axis]) - 1
        found = [self.at(source, tuple(first)), self.at(source, tuple(last)), self._along(source, places, axes)]
        return _REDUCTIONS[op_name(node)](*(map(bounds.unequal, found) if dtype_of(node) == torch.bool else found))

    def _joined(self, pieces: Sequence[Node], index: list[Bounds], axis: int) -> Bounds:
        place = index[axis]
        found = []
        for number, piece in enumerate(pieces, 1):
            size = shape_of(piece)[axis]
            is_last = number == len(pieces)
            if place.most >= 0 and (is_last or (place - self._size(size)).least < 0):
                found.append(self.at(piece, tuple(with_place(index, axis, place))))
            place -= self._size(size)
        return either(found or [ANYTHING])

    def _op_cumsum(self, node: Node, index: list[Bounds], given: dict[str, Any]) -> Bounds:
        step = self._along(operand(node), index, [given["dim"]]).constant
        return ANYTHING if step is None else (index[given["dim"]] + 1) * step


def _held_in(dtype: torch.dtype, value: Bounds, rounds: bool = False) -> Bounds:
    if dtype == torch.bool:
        return bounds.unequal(value)
    if dtype.is_complex:
        return ANYTHING
    if not dtype.is_floating_point:
        return value if torch.iinfo(dtype).min <= value.least and value.most <= torch.iinfo(dtype).max else ANYTHING
    if value.constant is not None:
        return exactly(torch.tensor(value.constant, dtype=torch.float64).to(dtype).item())
    if rounds:
        # Half a step for the result, and half for a Python number that was rounded on its way in.
        value = value.widened(torch.finfo(dtype).eps)
    too_large = max(-value.least, value.most) > 2 / torch.finfo(dtype).eps
    return replace(value, rounded=True) if too_large else value


def _look_up(table: Any, index: Index) -> Bounds:
    if not isinstance(table, Tensor):
        return exactly(table)
    if table.is_complex() or not all(math.isfinite(place.most - place.least) for place in index):
        return ANYTHING
    # An index outside the table stands for no real element: the regions are drawn a little too large.
    ends = [np.clip([x.least, x.most], 0, size - 1).astype(int) for x, size in zip(index, table.shape, strict=False)]
    part = table[tuple(slice(first, last + 1) for first, last in ends)]
    moving = [place - int(first) for place, (first, last) in zip(index, ends, strict=False) if first < last]
    if len(moving) == 1:
        return bounds.entries(part.flatten().double().numpy(), moving[0])
    return bounds.between(float(part.min()), float(part.max()))
