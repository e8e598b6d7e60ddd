"""The ways in which a traced graph counts its tokens from 0, each restated in terms of any positions."""

import math
from contextlib import suppress
from typing import Any

from torch.fx import Node, map_arg

from attnrewrite.expr.bounds import FALSE, exactly
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.elements import Elements
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    ancestors,
    arguments,
    aten,
    dtype_of,
    grows,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    shape_of,
    sole_token_axis,
    token_axes,
    token_axes_of,
    value_of,
    varies,
)
from attnrewrite.ir.program import Program
from attnrewrite.ir.walk import UnknownOp
from attnrewrite.support.torch_private import schema_of

_INDEX_OPERAND = {"embedding": 1, "gather": 2, "index_select": 2, "index": 1}


def _follows_length(node: Node, *names: str) -> bool:
    return any(isinstance(arguments(node).get(name), Node) for name in names)


def _is_uniform(node: Node) -> bool:
    """Whether every token gets the same, as in a mask of ones. Only then is a running sum a product."""
    sources = ancestors([node], stop=lambda used: not token_axes_of(used))
    return all(is_pointwise(used) or op_name(used) in ("full", "expand", "reshape", "permute") for used in sources)


def shorten_spare_entries(program: Program) -> None:
    """Build `table(2 * length)[:length]` as `table(length)`. Lifting checks that its entries do not interact."""

    def shortened(node: Node, size: int) -> Node:
        if not is_tensor(node):
            return program.length if value_of(node) == size else node
        if size not in shape_of(node) or schema_of(node.target) is None:
            return node
        editor, given = Editor(program, node), arguments(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda used: shortened(used, size))
        if op_name(node) == "arange" and not _follows_length(node, "start", "step"):
            start, step = given.get("start", 0), given.get("step", 1)
            end = editor.linear_in_length(step, start)
            return editor.emit(aten.arange.start_step, start, end, step, dtype=dtype_of(node), device=program.device)
        return editor.emit(node.target, *args, **kwargs)

    for node in program.calls(aten.slice.Tensor):
        given, is_table = arguments(node), varies(node) is Varies.WITH_POSITION and len(token_axes_of(node)) == 1
        if is_table and not given["start"] and given["step"] == 1 and shape_of(node)[given["dim"]] == TOKENS:
            size = shape_of(operand(node))[given["dim"]]
            with suppress(RuntimeError):  # Its parts do not fit together at the shorter size.
                if grows(size) and shape_of(table := shortened(operand(node), size)) == shape_of(node):
                    node.replace_all_uses_with(table)
    program.prune()


def from_positions(program: Program, node: Node, positions: Node) -> Node | None:
    """`node` in terms of `positions`, if it is one of the ways to count tokens."""
    if (axis := sole_token_axis(node)) is None:
        return None
    editor, name = Editor(program, node), op_name(node)
    if name == "arange" and not _follows_length(node, "start", "step"):
        first, second = Evaluator(program, 2)(node).tolist()
        steps = editor.emit(aten.mul.Tensor, editor.cast(positions, dtype_of(node)), second - first)
        return editor.emit(aten.add.Tensor, steps, first) if first else steps
    if name == "slice" and not token_axes_of(operand(node)):
        first = arguments(node)["start"] or 0
        if isinstance(first, int) and first >= 0 and arguments(node)["step"] == 1:
            places = editor.emit(aten.add.Tensor, positions, first) if first else positions
            return editor.emit(aten.index_select.default, operand(node), axis, places)
    if _reads_own_entries(program, node):
        sizes = editor.reshape_sizes(shape_of(node))
        return editor.emit_known(value_of(node), aten.reshape.default, operand(node), sizes)
    if name == "cumsum" and arguments(node)["dim"] % len(shape_of(node)) == axis and _is_uniform(operand(node)):
        counts = editor.reshape(
            editor.emit(aten.add.Tensor, positions, 1), [TOKENS, *[1] * len(shape_of(node)[axis + 1 :])]
        )
        return editor.cast(editor.emit(aten.mul.Tensor, operand(node), counts), dtype_of(node))
    return None


def _index_of(node: Node) -> Node | None:
    index: Any = node.args[_INDEX_OPERAND[op_name(node)]] if op_name(node) in _INDEX_OPERAND else None
    if isinstance(index, list):
        following = [item for item in index if item is not None and token_axes_of(item)]
        return following[0] if len(following) == 1 else None
    return index if isinstance(index, Node) else None


def _reads_own_entries(program: Program, node: Node) -> bool:
    """Whether `node` looks positions up in a table that has just one entry a token, as in cos[:length][positions]."""

    def around_tokens(node: Node) -> list[tuple[int, int]]:
        shape = shape_of(node)
        return [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in token_axes(shape)]

    index = _index_of(node)
    if index is None or value_of(index).numel() != TOKENS or around_tokens(operand(node)) != around_tokens(node):
        return False
    last = program.limit.tokens - 1
    token, lengths = exactly([0, 0, last]), exactly([1, last + 1, last + 1])
    with suppress(UnknownOp):
        elements = Elements(Evaluator(program, program.traced_length), lengths)
        read = elements.at(index, tuple(token if grows(size) else FALSE for size in shape_of(index)))
        return (read - token).constant == 0
    return False
