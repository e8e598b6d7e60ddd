"""Patterns that read like the maths, and a backtracking matcher that remembers how far it got."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.ir.nodes import (
    Varies,
    ancestors,
    arguments,
    aten,
    describe,
    is_cast,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    shape_of,
    varies,
)
from attnrewrite.support.torch_private import schema_of

_COMMUTATIVE = ("add", "mul")
_NEUTRAL_OPTIONS = {"alpha": 1, "beta": 1, "rounding_mode": None}
"""Arguments that change an op's result, so a pattern that leaves them out matches only these values."""


@dataclass(frozen=True)
class Bindings:
    captures: Mapping[str, Any] = field(default_factory=dict)
    ops: int = 0
    """How many of the graph's ops have matched so far."""

    def bind(self, name: str, value: Any) -> "Bindings":
        return replace(self, captures={**self.captures, name: value})


@dataclass
class Progress:
    """The failure that came after the most matched ops."""

    ops: int = -1
    expected: list[str] = field(default_factory=list)
    found: Any = None

    def fail(self, state: Bindings, expected: str, found: Any) -> None:
        if state.ops > self.ops:
            self.ops, self.expected, self.found = state.ops, [], found
        if state.ops == self.ops and found is self.found and expected not in self.expected:
            self.expected.append(expected)

    def __str__(self) -> str:
        found = describe(self.found) if isinstance(self.found, Node) else repr(self.found)
        return f"expected {' or '.join(self.expected)}, found {found}"


class Pattern:
    """Build these with `tensor`, `scalar`, `op`, `one_of`, `named` and the arithmetic operators."""

    def match(self, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        raise NotImplementedError

    def __add__(self, other: Any) -> "Pattern":
        return op.add(self, other)

    def __sub__(self, other: Any) -> "Pattern":
        return op.sub(self, other)

    def __mul__(self, other: Any) -> "Pattern":
        return op.mul(self, other)

    def __truediv__(self, other: Any) -> "Pattern":
        return op.div(self, other)

    def __matmul__(self, other: Any) -> "Pattern":
        return op.matmul(self, other)

    def __neg__(self) -> "Pattern":
        return op.neg(self)

    __radd__, __rmul__ = __add__, __mul__


def _match(pattern: Any, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
    if isinstance(pattern, Pattern):
        yield from pattern.match(value, state, progress)
    elif isinstance(pattern, list | tuple) and isinstance(value, list | tuple) and len(pattern) == len(value):
        yield from _match_all(list(zip(pattern, value, strict=True)), state, progress)
    elif pattern is ... or pattern == value:
        yield state
    else:
        progress.fail(state, repr(pattern), value)


def _match_all(pairs: list[tuple[Any, Any]], state: Bindings, progress: Progress) -> Iterator[Bindings]:
    if not pairs:
        yield state
        return
    for matched in _match(*pairs[0], state, progress):
        yield from _match_all(pairs[1:], matched, progress)


def _is_transparent(node: Node) -> bool:
    """Casts, and reshapes that only regroup the axes before the last two."""
    if node.target is aten.reshape.default:
        return shape_of(node)[-2:] == shape_of(operand(node))[-2:]
    return is_cast(node)


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result is a fixed function of the operands' elements at the same place."""
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return (is_pointwise(node) and not draws) or node.target in (aten.max.other, aten.min.other)


def look_through(value: Any) -> Any:
    while isinstance(value, Node) and _is_transparent(value):
        value = operand(value)
    return value


@dataclass(frozen=True)
class Capture(Pattern):
    name: str
    kind: str
    accepts: Callable[[Any], bool]

    def match(self, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        if self.name in state.captures:
            if look_through(value) == look_through(state.captures[self.name]):
                yield state
            else:
                progress.fail(state, f"{self.name} again", value)
        elif self.accepts(value):
            yield state.bind(self.name, value)
        else:
            progress.fail(state, self.kind, value)


@dataclass(frozen=True)
class Call(Pattern):
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def match(self, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        while isinstance(value, Node) and op_name(value) != self.name and _is_transparent(value):
            value = operand(value)
        if not isinstance(value, Node) or op_name(value) != self.name:
            progress.fail(state, self.name, value)
            return
        given: dict[Any, Any] = arguments(value) if schema_of(value.target) else dict(enumerate(value.args))
        if "dim" in given and is_tensor(first := value.all_input_nodes[0]):
            rank = len(shape_of(first)) + (self.name == "stack")
            given["dim"] = _from_the_end(given["dim"], rank)
        unmentioned = {
            key: neutral for key, neutral in _NEUTRAL_OPTIONS.items() if key in list(given)[len(self.args) :]
        }
        options = [(pattern, given.get(key)) for key, pattern in (unmentioned | dict(self.kwargs)).items()]
        if len(self.args) > len(given):
            progress.fail(state, f"{self.name} with {len(self.args)} arguments", value)
            return
        swapped = [(self.args[1], self.args[0], *self.args[2:])] if self.name in _COMMUTATIVE and self.args[1:] else []
        for args in (self.args, *swapped):
            pairs = list(zip(args, given.values(), strict=False))
            if args is not self.args:  # Captures bind in the order in which the pattern was written.
                pairs[:2] = pairs[1::-1]
            yield from _match_all(pairs + options, replace(state, ops=state.ops + 1), progress)


def _from_the_end(axis: Any, rank: int) -> Any:
    if isinstance(axis, list):
        return [_from_the_end(item, rank) for item in axis]
    return axis - rank if isinstance(axis, int) and axis >= 0 else axis


@dataclass(frozen=True)
class OneOf(Pattern):
    alternatives: tuple[Any, ...]

    def match(self, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        for alternative in self.alternatives:
            yield from _match(alternative, value, state, progress)


@dataclass(frozen=True)
class Named(Pattern):
    name: str
    pattern: Any

    def match(self, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        for matched in _match(self.pattern, value, state, progress):
            yield matched.bind(self.name, value)


@dataclass(frozen=True)
class Elementwise(Pattern):
    """Any elementwise steps on the result of `start`, whose other operands do not depend on the tokens."""

    start: Pattern

    def match(self, value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        def is_step(node: Node) -> bool:
            return varies(node) is Varies.WITH_TOKENS and (is_elementwise(node) or _is_transparent(node))

        steps = ancestors([value], stop=lambda node: not is_step(node)) if isinstance(value, Node) else set()
        sources = {used for step in steps for used in step.all_input_nodes if varies(used) is Varies.WITH_TOKENS}
        sources -= steps
        state = replace(state, ops=state.ops + sum(not _is_transparent(step) for step in steps))
        if len(sources) == 1:
            yield from self.start.match(sources.pop(), state, progress)
        elif sources:
            progress.fail(state, "elementwise steps on one tensor made from the tokens", max(sources))


class _Ops:
    """`op.softmax(x, -1)` matches any overload of that op. Axes count from the end, and `...` matches anything."""

    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        return lambda *args, **kwargs: Call(name, args, kwargs)


op = _Ops()


def _tensor_capture(name: str, kind: str, accepts: Callable[[Varies], bool]) -> Pattern:
    return Capture(name, kind, lambda value: isinstance(value, Node) and is_tensor(value) and accepts(varies(value)))


def tensor(name: str) -> Pattern:
    """Any tensor. A name used twice must be the same tensor."""
    return _tensor_capture(name, "a tensor", lambda _: True)


def activation(name: str) -> Pattern:
    return _tensor_capture(name, "a tensor made from the tokens", lambda kind: kind is Varies.WITH_TOKENS)


def table(name: str) -> Pattern:
    return _tensor_capture(name, "a tensor made from positions alone", lambda kind: kind is not Varies.WITH_TOKENS)


def weight(name: str) -> Pattern:
    return _tensor_capture(name, "a weight", lambda kind: kind <= Varies.WITH_WEIGHTS)


def scalar(name: str) -> Pattern:
    """A number, or a constant tensor that holds one. Read it with `Match.number`."""

    def accepts(value: Any) -> bool:
        if isinstance(value, Node):
            return varies(value) is Varies.NEVER and is_tensor(value) and set(shape_of(value)) <= {1}
        return isinstance(value, int | float)

    return Capture(name, "a number", accepts)


def anything(name: str) -> Pattern:
    return Named(name, ...)


def one_of(*alternatives: Any) -> Pattern:
    """The first alternative with which the whole rule succeeds."""
    return OneOf(alternatives)


def named(name: str, pattern: Pattern) -> Pattern:
    """Capture the result of a part of the pattern."""
    return Named(name, pattern)
