"""Writes one element of a model's scores, masks or biases as an expression of the head and the two positions."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.expr import bounds
from attnrewrite.expr.expressions import (
    FALSE,
    FULL,
    SCORE,
    TRUE,
    ZERO,
    Expr,
    H,
    K,
    Q,
    Sum,
    apply,
    cast,
    number,
    steps,
    substitute,
    where,
)
from attnrewrite.expr.intervals import Intervals
from attnrewrite.expr.pointwise import COMPARING, Condition, Inexpressible, Translator, Value
from attnrewrite.expr.variants import follows_distance
from attnrewrite.ir.elements import Elements
from attnrewrite.ir.evaluate import Evaluator, call_on_numbers, last_holding
from attnrewrite.ir.nodes import (
    arguments,
    describe,
    dtype_of,
    grows,
    is_activation,
    is_cast,
    is_tensor,
    op_name,
    operand,
    shape_of,
    size_at,
    value_of,
)
from attnrewrite.ir.program import SHORTEST, Program
from attnrewrite.ir.walk import UnknownOp, Walk, with_place
from attnrewrite.patterns.matcher import is_elementwise
from attnrewrite.patterns.tables import computed_at_each_length, read_stored

FOLLOWING = Expr("following", "int", (), None)
"""How many tokens follow the two in question. An expression in which this remains depends on the length."""
COUNTS_IN_HALF = "counts positions in half precision"

_COMPUTING = ("arange", "full", "scalar_tensor", "fill", "eye", "outer", "diff", "cumsum", "cat", "stack")
"""These steps of the walk may give a value that their dtype does not hold."""
_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
_ORDERING = (*COMPARING, "abs", "neg", "relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum")
_SUMS = ("add", "sub", "rsub")
_DIVISIONS = ("remainder", "fmod", "floor_divide")
_ROUNDING = ("floor", "ceil", "trunc", "round", "sign", *_DIVISIONS)
_MOST_CASES = 32


def intervals_for(heads: int, length: int = FULL) -> Intervals:
    """Intervals that also know FOLLOWING."""
    intervals = Intervals(heads, length)
    intervals.known[FOLLOWING] = (0, length - 1)
    return intervals


class Lifter(Walk[Expr]):
    """Lifts the pairs in which the key does not follow the query, or with `later` those in which it does.

    Either way `k <= q` in the expressions. For later keys, `k` is the query and `q + 1` is the key.
    """

    def __init__(self, program: Program, heads: int, dtype: torch.dtype, later: bool) -> None:
        self.program = program
        self.dtype = dtype
        self.later = later
        self.pair = (K, Q + 1) if later else (Q, K)
        self.length = Q + (1 + later) + FOLLOWING
        self.translator = Translator()
        self.unlifted = ""
        """The op for which some operand was computed instead, if one was."""
        self._intervals = intervals_for(heads)
        self._elements = Elements(Evaluator(program, program.traced_length), bounds.exactly([1, program.limit.tokens]))
        self._computed = cache(partial(computed_at_each_length, program))
        self._known: dict[tuple[Node, tuple[Expr, ...]], Expr] = {}
        self._approximate: dict[Expr, Node] = {}
        """Expressions that may differ from the model's values in their last bit, and the ops that they stand for."""

    def index(self, outer: Sequence[int]) -> tuple[Expr, ...]:
        """Where the head and the pair lie in scores whose axes before [queries, keys] are `outer`."""
        return (*self.unravel(H, outer), *self.pair)

    def decided(self, root: Expr) -> Expr:
        """`root` without the conditions that have one answer for all our pairs."""
        ranges = {x: self._intervals(x) for x in steps(root) if x.kind == "bool" and x.args}
        return substitute(root, {x: number(bool(low)) for x, (low, high) in ranges.items() if low == high})

    def at(self, node: Node, index: tuple[Expr, ...] = ()) -> Expr:
        if is_activation(node):
            index = self.index(shape_of(node)[:-2])
        index = tuple(Sum.of(place).expression() for place in index)
        if (node, index) not in self._known:
            try:
                self._known[node, index] = self.decided(self._derived(node, index))
            except Inexpressible as error:
                raise UnknownOp(f"{describe(node)} (it uses {error})") from error
        return self._known[node, index]

    def beside_scores(self, node: Node, index: tuple[Expr, ...]) -> Expr:
        """The element of an operand that meets the score at `index`. What cannot be lifted may yet be computed."""
        try:
            return self.broadcast(node, index)
        except UnknownOp as error:
            # Only an op that is not known at all: a known one has said why it has no expression.
            if error.__cause__ is None and not is_activation(node) and (table := self._computed(node)) is not None:
                self.unlifted = self.unlifted or str(error)
                with suppress(Inexpressible):
                    return read_stored(table, index[len(index) - table.dim() :])
            raise

    def _derived(self, node: Node, index: tuple[Expr, ...]) -> Expr:
        if is_activation(node):
            return self._step(node, index)
        if node is self.program.length:
            return self.length
        if (value := self._elements.steady(node)) is not None:
            return read_stored(value, index) if isinstance(value, Tensor) else number(value)
        if node.target in _ON_SIZES and isinstance(value_of(node), int):
            return number(node.target(*(self.broadcast(x, ()) for x in node.args)))  # type: ignore[operator]
        if not is_tensor(node):
            raise UnknownOp(f"{describe(node)}, which reads the length")
        if (moved := self._moved(node, index)) is not None:
            return self._held_in(dtype_of(node), moved) if op_name(node) in _COMPUTING else moved
        if not is_elementwise(node):
            return self._held_in(dtype_of(node), self._summary(node))
        return self._pointwise(node, {used: self.broadcast(used, index) for used in node.all_input_nodes})

    def _step(self, node: Node, index: tuple[Expr, ...]) -> Expr:
        """A step on the scores. These are not rounded, since our backends keep their scores precise."""
        if op_name(node) == "matmul":
            return SCORE
        if op_name(node) == "reshape" or is_cast(node):
            return self.at(operand(node))
        inputs = {used: self.beside_scores(used, index) for used in node.all_input_nodes}
        return self._translated(node, inputs, lambda dtype: torch.float32 if dtype.is_floating_point else dtype)

    def _pointwise(self, node: Node, inputs: dict[Node, Expr]) -> Expr:
        dtypes = {dtype_of(x) for x in (node, *inputs) if is_tensor(x)}
        if dtypes != {torch.bool} and _cases(*inputs.values()) <= _MOST_CASES:
            return _case_by_case(node, inputs)
        if (whole := self._on_whole_numbers(node, inputs)) is not None:
            return whole
        result = self.decided(self._translated(node, inputs, lambda dtype: dtype))
        name = op_name(node)
        in_float64 = torch.float64 in dtypes and name not in ("to", "where", "masked_fill")
        if in_float64 and self.dtype != torch.float64:
            raise Inexpressible("float64 in a model of less precision")
        if in_float64 or name in ("log10", "rsqrt") or (name == "pow" and result.op == "exp2"):
            self._approximate[result] = node
        if result.kind != "float" or name in _ROUNDING or node.kwargs.get("rounding_mode"):
            for part in steps(result):
                if part in self._approximate:
                    raise Inexpressible(f"the last bit of {describe(self._approximate[part])}")
        return result

    def _translated(self, node: Node, inputs: dict[Node, Expr], typed: Callable[[torch.dtype], torch.dtype]) -> Expr:
        def value(x: Node) -> Any:
            return Value(inputs[x], typed(dtype_of(x))) if is_tensor(x) else inputs[x]

        name = op_name(node)
        dtype = typed(dtype_of(node))
        given = {key: value(x) if isinstance(x, Node) else x for key, x in arguments(node).items()}
        on_cpu = self.program.device.type == "cpu"
        if name in COMPARING:
            # Only the shapes say which operand has its way with the dtype.
            examples: Any = map_arg(node.args, value_of)
            common = typed(torch.result_type(*examples))
            given = {key: self._in_dtype(common, x) for key, x in given.items()}
        elif _is_half(dtype) and (name in ("remainder", "fmod", "pow") or (on_cpu and name in _SUMS)):
            # These kernels round a number to the tensor's precision before they use it.
            given |= {key: self._in_dtype(dtype, x).expr for key, x in given.items() if type(x) in (int, float)}
            given["alpha"] = given["alpha"].value if "alpha" in given else 1
        elif _is_half(dtype) and on_cpu and name in ("mul", "div") and _has_no_axes(node.args[1]):
            given["other"] = inputs[operand(node, 1)]  # These take it as a number, and keep its precision.
        return self.translator.call(name, given, dtype).expr

    def _in_dtype(self, dtype: torch.dtype, x: Any) -> Value:
        if isinstance(x, Value):
            return x if x.dtype == dtype else self.translator.held_in(dtype, x.expr)
        return self.translator.held_in(dtype, number(x))

    def _on_whole_numbers(self, node: Node, inputs: dict[Node, Expr]) -> Expr | None:
        """An op on floats that hold positions, as one on integers, in which a distance or a window shows."""
        name = op_name(node)
        dtypes = {dtype_of(x) for x in (node, *inputs) if is_tensor(x)} - {torch.bool, torch.int64}
        is_cut = name == "to" and dtype_of(node) == torch.int64
        keeps_whole = is_cut or name in (*_ORDERING, *_SUMS, *_DIVISIONS)
        if not keeps_whole or dtypes not in ({torch.float32}, {torch.float64}):
            return None
        (dtype,) = dtypes
        largest = int(2 / torch.finfo(dtype).eps)
        named = {"self": operand(node)} if is_cut else arguments(node)
        operands = {key: inputs[x] if isinstance(x, Node) else x for key, x in named.items()}
        whole = {key: _whole(number(x), largest) for key, x in operands.items() if x is not None and key != "alpha"}
        if None in whole.values() or operands.get("alpha", 1) != 1:
            return None
        moving = [x for x in whole.values() if x is not None and x.op != "number"]
        if name in _SUMS and all(map(follows_distance, moving)):
            return None
        given = operands | {key: Value(x, torch.int64) for key, x in whole.items() if x is not None}
        result = self.translator.call(name, given, torch.bool if name in COMPARING else torch.int64).expr
        # Rounding keeps the order of one value and small numbers, so that alone sets no limit.
        if name not in _ORDERING or len(moving) > 1:
            for x in (*moving, result):
                self._require(apply("abs", x) <= largest, f"rounds positions to {dtype}")
        return result if is_cut or name in COMPARING else cast(result, "float")

    def _summary(self, node: Node) -> Expr:
        """For an op that reads many elements, such as the last position or whether a query sees any key."""
        elements = self._elements_up_to(self.program.limit.tokens)
        offset = None if shape_of(node) else (elements.at(node) - elements.length).constant
        if offset is not None and offset.is_integer():
            return self.length + int(offset)
        return number(self._uniform(node))

    def _uniform(self, node: Node, first_along: int | None = None) -> float:
        """The one value that bounds give to all elements of `node`, or to the first ones along an axis."""

        def value(length: int) -> float | None:
            anywhere = [bounds.between(0, size_at(size, length) - 1) for size in shape_of(node)]
            index = anywhere if first_along is None else with_place(anywhere, first_along, bounds.FALSE)
            return self._elements_up_to(length).at(node, tuple(index)).constant

        shortest, longest = sorted((self.program.traced_length, self.program.limit.tokens))
        if (found := value(shortest)) is None:
            raise UnknownOp(describe(node))
        if (last := last_holding(lambda length: value(length) == found, shortest, longest)) < longest:
            self._require(Q + int(self.later) < last, f"may get another result from {describe(node)}")
        return found

    def _elements_up_to(self, length: int) -> Elements:
        return Elements(self._elements.constants, bounds.exactly([SHORTEST.tokens, length]))

    def _held_in(self, dtype: torch.dtype, x: Expr) -> Expr:
        if x.op == "where" and _cases(x) <= _MOST_CASES:
            return where(x.args[0], *(self._held_in(dtype, case) for case in x.args[1:]))
        return self.translator.held_in(dtype, x).expr

    def _require(self, holds: Expr, problem: str) -> None:
        self.translator.conditions.append(Condition(holds, problem))

    def _number(self, value: Any) -> Expr:
        return number(value)

    def _from_the_start(self, place: Expr, size: int) -> Expr:
        wrapped = place + self._size(size)
        shortest_and_longest = (ZERO, number(self.program.limit.tokens - 1 - self.later) - Q)
        at_the_ends = (Sum.of(substitute(wrapped, {FOLLOWING: end})) for end in shortest_and_longest)
        intervals = intervals_for(self._intervals.heads, self.program.limit.tokens)
        is_linear = Sum.of(wrapped).terms.keys() <= {Q, K, FOLLOWING}
        fits = is_linear and all(intervals.of_sum(end)[0] >= 0 for end in at_the_ends)
        return self.decided(where(place < 0, wrapped if fits else apply("maximum", wrapped, 0), place))

    def _chosen(self, place: Expr, size: int) -> Expr:
        if not grows(size):
            self._require((place >= -size) & (place < size), f"reads past the end of a table of {size:,} entries")
        return self.decided(where(place < 0, place + self._size(size), place))

    def _wrapped(self, place: Expr, size: int) -> Expr:
        least, most = self._intervals(place)
        return ZERO if size == 1 else place if least >= 0 and most < size else place % size

    def _unless_positive(self, offset: Expr, element: Expr) -> Expr:
        return where(offset > 0, FALSE, element)

    def _either(self, condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
        """A branch that no pair takes is not lifted, since its indices mean nothing."""
        condition = self.decided(condition)
        if condition.op == "number":
            return then() if condition is TRUE else otherwise()
        return where(condition, then(), otherwise())

    def _joined(self, pieces: Sequence[Node], index: list[Expr], axis: int) -> Expr:
        if len(pieces) == 1:
            return self.at(pieces[0], tuple(index))
        size = self._size(shape_of(pieces[0])[axis])
        return self._either(
            index[axis] < size,
            lambda: self.at(pieces[0], tuple(index)),
            lambda: self._joined(pieces[1:], with_place(index, axis, index[axis] - size), axis),
        )

    def _op_arange(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        value = super()._op_arange(node, index, given)
        dtype = dtype_of(node)
        if _is_half(dtype):
            # Past this, how torch rounds depends on the width of the processor's vectors.
            self._require(apply("abs", value) <= int(2 / torch.finfo(dtype).eps), COUNTS_IN_HALF)
        return value

    def _op_stack(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        place = index.pop(given["dim"])
        *pieces, result = (self.at(piece, tuple(index)) for piece in given["tensors"])
        for count, piece in reversed(list(enumerate(pieces))):
            result = where(place <= count, piece, result)
        return result

    def _op_gather(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        axis = given["dim"]
        index[axis] = self._chosen(self.at(given["index"], tuple(index)), shape_of(operand(node))[axis])
        return self.at(operand(node), tuple(index))

    def _op_repeat_interleave(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        if not isinstance(given["repeats"], int) or given.get("dim") is None:
            raise UnknownOp(describe(node))
        index[given["dim"]] //= given["repeats"]
        return self.at(operand(node), tuple(index))

    def _op_slice_scatter(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        axis = given["dim"]
        size = shape_of(node)[axis]
        offset = index[axis] - self._from_the_start(self.broadcast(given["start"] or 0, ()), size)
        inside = (offset >= 0) & ((offset % given["step"]).equals(0) if given["step"] != 1 else TRUE)
        if isinstance(given["end"], Node) or (given["end"] is not None and given["end"] < FULL):
            inside &= index[axis] < self._from_the_start(self.broadcast(given["end"], ()), size)
        return self._scattered(node, index, inside, with_place(index, axis, offset // given["step"]))

    def _op_select_scatter(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        others = list(index)
        place = others.pop(given["dim"])
        chosen = self._from_the_start(self.broadcast(given["index"], ()), shape_of(node)[given["dim"]])
        return self._scattered(node, index, place.equals(chosen), others)

    def _scattered(self, node: Node, index: list[Expr], inside: Expr, source_index: list[Expr]) -> Expr:
        return self._either(
            inside,
            lambda: self.at(operand(node, 1), tuple(source_index)),
            lambda: self.at(operand(node), tuple(index)),
        )

    def _op_cumsum(self, node: Node, index: list[Expr], given: dict[str, Any]) -> Expr:
        """Bounds know a running sum only if its steps are equal, and its first entry is then the step."""
        step = self._uniform(node, first_along=given["dim"])
        if not step.is_integer():
            raise UnknownOp(describe(node))
        axis: int = given["dim"]
        return (index[axis] + 1) * int(step)


def _is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def _has_no_axes(x: Any) -> bool:
    return isinstance(x, Node) and is_tensor(x) and not shape_of(x)


def _whole(x: Expr, largest: int) -> Expr | None:
    """The integer that `x` holds, if it is sure to hold one."""
    if x.op == "number":
        return number(int(x.value)) if abs(x.value) < largest and x.value == int(x.value) else None
    inner = x.args[0] if x.op == "to_float" else x
    return inner if inner.kind == "int" else None


def _cases(*values: Expr) -> int:
    """How many combinations of numbers the values choose among. Too many, unless each is a choice of numbers."""
    count = 1
    for x in values:
        if x.op == "where":
            count *= _cases(x.args[1]) + _cases(x.args[2])
        elif x.op != "number":
            count *= 2 if x.kind == "bool" else _MOST_CASES + 1
    return count


def _case_by_case(node: Node, inputs: dict[Node, Expr]) -> Expr:
    """The op itself runs on each combination, so `(1 - mask) * lowest` stays a choice between two numbers."""
    for used, x in inputs.items():
        if x.op != "number":
            condition, *cases = x.args if x.op == "where" else (x, TRUE, FALSE)
            return where(condition, *(_case_by_case(node, inputs | {used: case}) for case in cases))
    return number(call_on_numbers(node, {used: x.value for used, x in inputs.items()}))
