"""What is known about each node: its shape, what it varies with, and where it came from."""

from collections.abc import Callable, Collection, Iterable
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.support.torch_private import schema_of

aten: Any = torch.ops.aten

TOKENS = 7_368_787
"""Stands for the number of tokens in shapes. It is a large prime, so plain integers and meta tensors do the work of
symbolic shapes: an axis of 2 * TOKENS has two entries a token."""

_LARGEST_OFFSET = 64


class Varies(IntEnum):
    NEVER = 0
    """Made from numbers and buffers alone."""
    WITH_WEIGHTS = 1
    WITH_POSITION = 2
    """Made from the positions or the length, whatever the tokens are."""
    WITH_TOKENS = 3


def value_of(node: Node) -> Any:
    """A meta tensor, a tuple of them, or a number."""
    return node.meta["val"]


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(value_of(node).shape)


def dtype_of(node: Node) -> torch.dtype:
    dtype: torch.dtype = value_of(node).dtype
    return dtype


def varies(node: Node) -> Varies:
    return Varies(node.meta["varies"])


def is_activation(node: Node) -> bool:
    return varies(node) is Varies.WITH_TOKENS


def module_of(node: Node) -> str:
    return str(node.meta.get("module", ""))


def grows(size: int) -> bool:
    """Whether an axis of this size grows with the number of tokens."""
    return size > _LARGEST_OFFSET and (size + _LARGEST_OFFSET) % TOKENS <= 2 * _LARGEST_OFFSET


def token_axes(shape: Iterable[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if grows(size)]


def token_axes_of(node: Node) -> list[int]:
    return token_axes(shape_of(node)) if is_tensor(node) else []


def sole_token_axis(node: Node) -> int | None:
    """The node's token axis, if it has just one, with one entry a token."""
    axes = token_axes_of(node)
    return axes[0] if len(axes) == 1 and shape_of(node)[axes[0]] == TOKENS else None


def size_at(size: int, length: int) -> int:
    return size + round(size / TOKENS) * (length - TOKENS) if grows(size) else size


def shape_at(shape: Iterable[int], length: int) -> list[int]:
    return [size_at(size, length) for size in shape]


def op_name(node: Node) -> str:
    """`add` for every overload of aten.add."""
    if node.op != "call_function":
        return node.op
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def arguments(node: Node) -> dict[Any, Any]:
    """An op's arguments by their names in its schema, defaults included. Those of any other call, by their places."""
    if (schema := schema_of(node.target)) is None:
        return dict(enumerate(node.args))
    named = {argument.name: node.kwargs.get(argument.name, argument.default_value) for argument in schema.arguments}
    return named | dict(zip(named, node.args, strict=False))


def named_axes(node: Node) -> list[int]:
    """The axes along which an op works, if it names them."""
    given = arguments(node)
    axes = given.get("dim", given.get("dims"))
    return [axes] if isinstance(axes, int) else list(axes or ())


class Operands:
    """Reads and sets a node's arguments by their names in its op's schema, as in `Operands(node).v = scaled`."""

    _node: Node

    def __init__(self, node: Node) -> None:
        object.__setattr__(self, "_node", node)

    def __getattr__(self, name: str) -> Any:
        place = self._place(name)
        return self._node.args[place] if place < len(self._node.args) else arguments(self._node)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if (place := self._place(name)) < len(self._node.args):
            self._node.update_arg(place, value)
        else:
            self._node.update_kwarg(name, value)

    def _place(self, name: str) -> int:
        names = _argument_names(self._node.target)
        if name not in names:
            raise AttributeError(f"{op_name(self._node)} has no operand {name}. It has {', '.join(names)}.")
        return names.index(name)


@cache
def _argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema_of(op).arguments)


def operand(node: Node, index: int = 0) -> Node:
    argument = node.args[index]
    assert isinstance(argument, Node)
    return argument


_UNTAGGED_POINTWISE = {"to", "where", "masked_fill", "__and__", "__or__", "floor_divide", "rsub"}


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or op_name(node) in _UNTAGGED_POINTWISE


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_cast(node: Node) -> bool:
    return (
        node.target is aten.to.dtype and dtype_of(node).is_floating_point and dtype_of(operand(node)).is_floating_point
    )


def _reachable(
    roots: Iterable[Node], step: Callable[[Node], Iterable[Node]], stop: Callable[[Node], bool]
) -> set[Node]:
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and not stop(node):
            found.add(node)
            pending += step(node)
    return found


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The roots and what they are made from, leaving out nodes where `stop` holds."""
    return _reachable(roots, lambda node: node.all_input_nodes, stop)


def descendants(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    return _reachable(roots, lambda node: node.users, stop)


def inputs_of(region: Collection[Node]) -> set[Node]:
    """What these nodes read from outside."""
    return {used for node in region for used in node.all_input_nodes if used not in region}


def describe(node: Node) -> str:
    """For errors: `aten.cumsum in model.layers.0.mlp`."""
    name = str(getattr(node.target, "overloadpacket", op_name(node)))
    return f"{name} in {module_of(node) or 'the top module'}"
