"""Makes the graph's tables (RoPE angles, position embeddings) functions of a new `positions` input.

A traced graph counts its tokens from 0 with `arange`, slices of a buffer or a running sum. Each of those is lifted
to read `positions`. What is built on them must then treat each position by itself, and never read the length.
"""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.analysis.tokenwise import check_tokenwise
from attnrewrite.capture.convert import Unexplained
from attnrewrite.capture.lengths import narrow_to_steady
from attnrewrite.expr.bounds import FALSE, exactly
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.elements import Elements
from attnrewrite.ir.evaluate import Evaluator, at_positions, last_holding
from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    ancestors,
    arguments,
    aten,
    describe,
    dtype_of,
    grows,
    inputs_of,
    is_activation,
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
from attnrewrite.ir.simplify import simplify
from attnrewrite.ir.specs import FULL
from attnrewrite.ir.walk import UnknownOp
from attnrewrite.support.torch_private import schema_of

_NOT_BY_POSITION = "it is not a function of each token's position alone"

_WITH_A_NUMBER = {
    aten.masked_fill.Tensor: aten.masked_fill.Scalar,
    aten.index_fill.int_Tensor: aten.index_fill.int_Scalar,
    aten.fill.Tensor: aten.fill.Scalar,
}
"""Given their number as a tensor on a card, these ops would wait for it."""
_INDEX_OPERAND = {"embedding": 1, "gather": 2, "index_select": 2, "index": 1}


def position_tables(program: Program) -> list[Node]:
    """Tensors made from positions that meet tensors made from tokens."""
    return [
        node
        for node in program.graph.nodes
        if node.op != "output"
        and varies(node) is Varies.WITH_POSITION
        and is_tensor(node)
        and any(user.op != "output" and is_activation(user) for user in node.users)
    ]


def lift_positions(program: Program) -> None:
    _shorten_spare_entries(program)
    original = program.copy()
    own_tables = dict(zip(position_tables(program), position_tables(original), strict=True))
    positions = Editor(program, program.logits).add_input("positions", [TOKENS], torch.int64, Varies.WITH_POSITION)
    needed = ancestors(own_tables, stop=lambda node: varies(node) is not Varies.WITH_POSITION or _is_summary(node))
    summaries = set(filter(_is_summary, (*inputs_of(needed), *own_tables)))

    # Both are worked out before the first edit, while the graph still counts from 0.
    replacements = {node: _frozen(program, node) for node in summaries}
    replacements |= {node: lifted for node in sorted(needed) if (lifted := _from_positions(program, node, positions))}
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)

    lifted_tables = {replacements.get(node, node): own for node, own in own_tables.items()}
    # A table that ends where the model's code branches may be one that the branch rebuilds, so the branch goes first.
    _limit_to_tables(program, list(lifted_tables))
    _compare(program, Evaluator(original, min(program.traced_length, program.limit.tokens)), lifted_tables)
    _fold_constants(program)
    simplify(program)
    try:
        check_tokenwise(program, Varies.WITH_POSITION)
    except Unexplained as error:
        raise Unexplained(error.node, _NOT_BY_POSITION) from None


def _is_summary(node: Node) -> bool:
    """A tensor with no entry for each token that still depends on their number, such as the largest position."""
    return varies(node) is Varies.WITH_POSITION and is_tensor(node) and not token_axes_of(node)


def _frozen(program: Program, node: Node) -> Node:
    if program.fixed:
        program.consult([node])
        program.limit_to(program.traced_length, "the plan fixed the model's arithmetic there")
    else:
        narrow_to_steady(program, node, describe(node))
    return Editor(program, node).constant("frozen", Evaluator(program, program.traced_length)(node))


def _limit_to_tables(program: Program, tables: list[Node]) -> None:
    failed: list[Node] = []

    def fits(length: int) -> bool:
        evaluate = at_positions(program, torch.tensor([length - 1]))
        for table in tables:
            try:
                evaluate(table)
            except (IndexError, RuntimeError):
                failed.append(table)
                return False
        return True

    last = last_holding(fits, 1, FULL)
    if last == 0:
        raise Unexplained(failed[-1], "it cannot be computed for one token by itself")
    if failed:
        program.limit_to(last, f"the model's table of positions ends there ({describe(failed[-1])})")


def _compare(program: Program, own: Evaluator, tables: dict[Node, Node]) -> None:
    """Holds the lifted tables, at shuffled positions, to the model's own."""
    shuffled = torch.randperm(own.length, generator=torch.Generator().manual_seed(0))[:61]
    positions = torch.cat([shuffled, torch.tensor([own.length - 1, 0])])
    lifted = at_positions(program, positions)
    for table, own_table in tables.items():
        expected, got = own(own_table), lifted(table)
        if (axis := sole_token_axis(own_table)) is not None:
            expected = expected.index_select(axis, positions)
        elif token_axes_of(own_table):
            expected, got = expected.unique(), got.unique()
            expected = expected[:1] if len(expected) == 1 else expected[:0]
        if not _close(got, expected):
            raise Unexplained(table, _NOT_BY_POSITION)


def _close(got: Tensor, expected: Tensor) -> bool:
    if got.shape != expected.shape or not (got.is_floating_point() or got.is_complex()):
        return torch.equal(got, expected)
    tolerance = 4 * torch.finfo(got.dtype).eps
    return torch.allclose(got, expected, rtol=tolerance, atol=tolerance)


def _fold_constants(program: Program) -> None:
    """Compute once what depends on nothing, such as a table of 32,768 angles that a model rebuilds on every call."""
    program.classify()
    evaluate = Evaluator(program, 1)
    for node in list(program.graph.nodes):
        is_constant = node.op == "call_function" and varies(node) is Varies.NEVER and is_tensor(node)
        if is_constant and any(user.op == "output" or varies(user) is not Varies.NEVER for user in node.users):
            editor, value = Editor(program, node), evaluate(node)
            for user in [user for user in node.users if user.target in _WITH_A_NUMBER and user.args[-1] is node]:
                user.target = _WITH_A_NUMBER[user.target]
                user.update_arg(len(user.args) - 1, value.item())
            editor.replace(editor.constant("folded", value))


def _follows_length(node: Node, *names: str) -> bool:
    return any(isinstance(arguments(node).get(name), Node) for name in names)


def _is_uniform(node: Node) -> bool:
    """Whether every token gets the same, as in a mask of ones. Only then is a running sum a product."""
    sources = ancestors([node], stop=lambda used: not token_axes_of(used))
    return all(is_pointwise(used) or op_name(used) in ("full", "expand", "reshape", "permute") for used in sources)


def _shorten_spare_entries(program: Program) -> None:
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


def _from_positions(program: Program, node: Node, positions: Node) -> Node | None:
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
    is_cut = name == "slice" and token_axes_of(operand(node)) and not dtype_of(node).is_floating_point
    if is_cut and value_of(node).numel() == TOKENS and (offset := _offset_from_position(program, node)) is not None:
        return editor.like(editor.emit(aten.add.Tensor, positions, int(offset)), node)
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
    return _offset_from_position(program, index) == 0


def _offset_from_position(program: Program, index: Node) -> float | None:
    """For one number a token: by how much it exceeds the position, if that is the same for all."""
    last = program.limit.tokens - 1
    token, lengths = exactly([0, 0, last]), exactly([1, last + 1, last + 1])
    with suppress(UnknownOp):
        elements = Elements(Evaluator(program, program.traced_length), lengths)
        read = elements.at(index, tuple(token if grows(size) else FALSE for size in shape_of(index)))
        return (read - token).constant
    return None
