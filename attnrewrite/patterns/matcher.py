"""Patterns that read like the maths, and a backtracking matcher that remembers how far it got."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.fx import Node

from attnrewrite.ir.nodes import (
    Varies,
    ancestors,
    arguments,
    aten,
    describe,
    inputs_of,
    is_activation,
    is_cast,
    is_pointwise,
    is_random,
    is_tensor,
    op_name,
    operand,
    shape_of,
    varies,
)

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


@dataclass(frozen=True)
class Pattern:
    """Build these with `tensor`, `scalar`, `op`, `one_of`, `named` and the arithmetic operators."""

    match: Callable[[Any, Bindings, Progress], Iterator[Bindings]]
    """Gives each way in which a value matches, and tells the progress of each that fails."""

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
        has_patterns = isinstance(pattern, list | tuple) and any(isinstance(item, Pattern) for item in pattern)
        progress.fail(state, f"a list of {len(pattern)}" if has_patterns else repr(pattern), value)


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
    return (is_pointwise(node) and not is_random(node)) or node.target in (aten.max.other, aten.min.other)


def look_through(value: Any) -> Any:
    while isinstance(value, Node) and _is_transparent(value):
        value = operand(value)
    return value


def _capture(name: str, kind: str, accepts: Callable[[Any], bool]) -> Pattern:
    def match(value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        if name in state.captures:
            if look_through(value) == look_through(state.captures[name]):
                yield state
            else:
                progress.fail(state, f"{name} again", value)
        elif accepts(value):
            yield state.bind(name, value)
        else:
            progress.fail(state, kind, value)

    return Pattern(match)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Pattern:
    def match(value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        while isinstance(value, Node) and op_name(value) != name and _is_transparent(value):
            value = operand(value)
        if not isinstance(value, Node) or op_name(value) != name:
            progress.fail(state, name, value)
            return
        given = arguments(value)
        if len(args) > len(given):
            progress.fail(state, f"{name} with {len(args)} arguments", value)
            return
        if "dim" in given and is_tensor(first := value.all_input_nodes[0]):
            given["dim"] = _from_the_end(given["dim"], len(shape_of(first)) + (name == "stack"))
        unmentioned = {key: neutral for key, neutral in _NEUTRAL_OPTIONS.items() if key in list(given)[len(args) :]}
        options = [(pattern, given.get(key)) for key, pattern in (unmentioned | kwargs).items()]
        values = list(given.values())
        orders = [values, [*values[1::-1], *values[2:]]] if name in _COMMUTATIVE and args[1:] else [values]
        for order in orders:
            pairs = list(zip(args, order, strict=False))
            yield from _match_all(pairs + options, replace(state, ops=state.ops + 1), progress)

    return Pattern(match)


def _from_the_end(axis: Any, rank: int) -> Any:
    if isinstance(axis, list):
        return [_from_the_end(item, rank) for item in axis]
    return axis - rank if isinstance(axis, int) and axis >= 0 else axis


def elementwise(start: Pattern) -> Pattern:
    """Any elementwise steps on the result of `start`, whose other operands do not depend on the tokens."""

    def is_step(node: Node) -> bool:
        return is_activation(node) and (is_elementwise(node) or _is_transparent(node))

    def match(value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        steps = ancestors([value], stop=lambda node: not is_step(node)) if isinstance(value, Node) else set()
        sources = set(filter(is_activation, inputs_of(steps)))
        state = replace(state, ops=state.ops + sum(not _is_transparent(step) for step in steps))
        if len(sources) == 1:
            yield from start.match(sources.pop(), state, progress)
        elif sources:
            progress.fail(state, "elementwise steps on one tensor made from the tokens", max(sources))

    return Pattern(match)


class _Ops:
    """`op.softmax(x, -1)` matches any overload of that op. Axes count from the end, and `...` matches anything."""

    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        return partial(_call, name)


op = _Ops()


def _tensor_capture(name: str, kind: str, accepts: Callable[[Varies], bool]) -> Pattern:
    return _capture(name, kind, lambda value: isinstance(value, Node) and is_tensor(value) and accepts(varies(value)))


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

    return _capture(name, "a number", accepts)


def anything(name: str) -> Pattern:
    return named(name, ...)


def one_of(*alternatives: Any) -> Pattern:
    """The first alternative with which the whole rule succeeds."""

    def match(value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        for alternative in alternatives:
            yield from _match(alternative, value, state, progress)

    return Pattern(match)


def named(name: str, pattern: Any) -> Pattern:
    """Capture the result of a part of the pattern."""

    def match(value: Any, state: Bindings, progress: Progress) -> Iterator[Bindings]:
        for matched in _match(pattern, value, state, progress):
            yield matched.bind(name, value)

    return Pattern(match)
