"""Makes the graph's tables (RoPE angles, position embeddings) functions of a new `positions` input.

A traced graph counts its tokens from 0 with `arange`, slices of a buffer or a running sum. Each of those is lifted
to read `positions`, and the lifted tables are compared with the model's own at several lengths.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.capture.branches import limit_while
from attnrewrite.capture.convert import Unexplained
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.evaluate import Evaluator, at_positions, last_holding, thresholds
from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    ancestors,
    arguments,
    aten,
    describe,
    dtype_of,
    is_tensor,
    op_name,
    operand,
    shape_of,
    token_axes,
    varies,
)
from attnrewrite.ir.program import Limit, Program
from attnrewrite.ir.simplify import simplify
from attnrewrite.ir.specs import FULL

_USUAL_PROOF = 1100
_LONGEST_PROOF = 2**17
_INDEX_OPERAND = {"embedding": 1, "gather": 2, "index_select": 2, "index": 1}


def position_tables(program: Program) -> list[Node]:
    """Tensors made from positions that meet tensors made from tokens."""
    return [
        node
        for node in program.graph.nodes
        if node.op != "output"
        and varies(node) is Varies.WITH_POSITION
        and is_tensor(node)
        and any(user.op != "output" and varies(user) is Varies.WITH_TOKENS for user in node.users)
    ]


def lift_positions(program: Program, fixed: bool) -> None:
    """With `fixed`, what depends on the total length keeps its value for the traced length, at every length."""
    original = program.copy()
    own_tables = dict(zip(position_tables(program), position_tables(original), strict=True))
    positions = Editor(program, program.logits).add_input("positions", [TOKENS], torch.int64, Varies.WITH_POSITION)
    needed = ancestors(own_tables, stop=lambda node: varies(node) is not Varies.WITH_POSITION or _is_summary(node))
    summaries = {used for node in needed for used in node.all_input_nodes if _is_summary(used)}
    summaries |= set(filter(_is_summary, own_tables))

    # Both are worked out before the first edit, while the graph still counts from 0.
    replacements = {node: _frozen(program, node, fixed) for node in summaries}
    local_indices = [node for node in needed if _reads_own_rows(program, node)]
    replacements |= {node: lifted for node in needed if (lifted := _lifted(program, node, positions))}
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    for node in local_indices:
        _index_locally(program, node)

    lifted_tables = {replacements.get(node, node): own for node, own in own_tables.items()}
    # A table that ends where the model's code branches may be one that the branch rebuilds, so the branch goes first.
    program.limit = min(program.limit, _table_end(program, list(lifted_tables)))
    for length in _proof_lengths(original, program.limit, fixed):
        _compare(program, Evaluator(original, length), lifted_tables)
    _fold_constants(program)
    simplify(program)


def _is_summary(node: Node) -> bool:
    """A tensor with no entry for each token that still depends on their number, such as the largest position."""
    return varies(node) is Varies.WITH_POSITION and is_tensor(node) and not token_axes(shape_of(node))


def _frozen(program: Program, node: Node, fixed: bool) -> Node:
    value = Evaluator(program, program.traced_length)(node)

    def unchanged(length: int) -> bool:
        return torch.equal(Evaluator(program, length)(node), value)

    if fixed:
        program.limit = min(program.limit, Limit(program.traced_length, "the plan fixed the model's arithmetic there"))
    else:
        program.limit = min(program.limit, limit_while(unchanged, thresholds([node]), program, describe(node), fixed))
    return Editor(program, node).constant("frozen", value)


def _lifted(program: Program, node: Node, positions: Node) -> Node | None:
    """`node` in terms of `positions`, if it is one of the ways to count tokens."""
    axes = token_axes(shape_of(node)) if is_tensor(node) else []
    if len(axes) != 1 or shape_of(node)[axes[0]] != TOKENS:
        return None
    editor, name = Editor(program, node), op_name(node)
    if name == "arange":
        first, second = Evaluator(program, 2)(node).tolist()
        steps = editor.emit(aten.mul.Tensor, editor.cast(positions, dtype_of(node)), second - first)
        return editor.emit(aten.add.Tensor, steps, first) if first else steps
    if name == "slice" and not token_axes(shape_of(operand(node))):
        first = arguments(node)["start"] or 0
        if isinstance(first, int) and first >= 0 and arguments(node)["step"] == 1:
            rows = editor.emit(aten.add.Tensor, positions, first) if first else positions
            return editor.emit(aten.index_select.default, operand(node), axes[0], rows)
    if name == "cumsum" and arguments(node)["dim"] % len(shape_of(node)) == axes[0]:
        # Right for a sum of equal steps, as over a mask of ones. The comparison catches any other.
        counts = editor.reshape(
            editor.emit(aten.add.Tensor, positions, 1), [TOKENS, *[1] * len(shape_of(node)[axes[0] + 1 :])]
        )
        return editor.cast(editor.emit(aten.mul.Tensor, operand(node), counts), dtype_of(node))
    return None


def _index_of(node: Node) -> Node | None:
    index: Any = node.args[_INDEX_OPERAND[op_name(node)]] if op_name(node) in _INDEX_OPERAND else None
    if isinstance(index, list):
        following = [item for item in index if item is not None and token_axes(shape_of(item))]
        return following[0] if len(following) == 1 else None
    return index if isinstance(index, Node) else None


def _reads_own_rows(program: Program, node: Node) -> bool:
    """Whether `node` looks positions up in a table that has just one row a token, as in cos[:length][positions]."""
    index = _index_of(node)
    if index is None or not token_axes(shape_of(operand(node))):
        return False
    return torch.equal(Evaluator(program, program.traced_length)(index).flatten(), torch.arange(program.traced_length))


def _index_locally(program: Program, node: Node) -> None:
    index, editor = _index_of(node), Editor(program, node)
    assert index is not None
    rows = editor.emit(aten.arange.default, program.length, device=program.device)
    node.replace_input_with(index, editor.reshape(rows, shape_of(index)))


def _table_end(program: Program, tables: list[Node]) -> Limit:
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

    last = last_holding(fits, [1, FULL])
    if last == 0:
        raise Unexplained(failed[-1], "it cannot be computed for one token by itself")
    return (
        Limit() if last is None else Limit(last, f"the model's table of positions ends there ({describe(failed[-1])})")
    )


def _proof_lengths(original: Program, limit: Limit, fixed: bool) -> Iterator[int]:
    if fixed:
        yield original.traced_length
        return
    marks = thresholds(position_tables(original))
    yield from (2, 5, original.traced_length)
    yield min(max(_USUAL_PROOF, 2 * max(marks, default=0) + 2), _LONGEST_PROOF, limit.tokens)


def _compare(program: Program, own: Evaluator, tables: dict[Node, Node]) -> None:
    shuffled = torch.randperm(own.length, generator=torch.Generator().manual_seed(0))[:61]
    positions = torch.cat([shuffled, torch.tensor([own.length - 1, 0])])
    lifted = at_positions(program, positions)
    for table, own_table in tables.items():
        expected, got = own(own_table), lifted(table)
        axes = token_axes(shape_of(own_table))
        if len(axes) == 1 and shape_of(own_table)[axes[0]] == TOKENS:
            expected = expected.index_select(axes[0], positions)
        elif axes:
            expected, got = expected.unique(), got.unique()
            expected = expected[:1] if len(expected) == 1 else expected[:0]
        if not _close(got, expected):
            raise Unexplained(table, "it is not a function of each token's position alone")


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
            editor = Editor(program, node)
            editor.replace(editor.constant("folded", evaluate(node)))
