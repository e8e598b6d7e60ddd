"""Makes the graph's tables (RoPE angles, position embeddings) functions of a new `positions` input.

A traced graph counts its tokens from 0 with `arange`, slices of a buffer or a running sum. Each of those is lifted
to read `positions`. What is built on them must then treat each position by itself, and never read the length.
"""

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.analysis.counting import from_positions, shorten_spare_entries
from attnrewrite.analysis.tokenwise import check_tokenwise
from attnrewrite.capture.convert import Unexplained
from attnrewrite.capture.lengths import narrow_to_steady
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.evaluate import Evaluator, at_positions, last_holding
from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    ancestors,
    aten,
    describe,
    inputs_of,
    is_activation,
    is_tensor,
    sole_token_axis,
    token_axes_of,
    varies,
)
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import simplify
from attnrewrite.ir.specs import FULL

_NOT_BY_POSITION = "it is not a function of each token's position alone"

_WITH_A_NUMBER = {
    aten.masked_fill.Tensor: aten.masked_fill.Scalar,
    aten.index_fill.int_Tensor: aten.index_fill.int_Scalar,
    aten.fill.Tensor: aten.fill.Scalar,
}
"""Given their number as a tensor on a card, these ops would wait for it."""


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
    shorten_spare_entries(program)
    original = program.copy()
    own_tables = dict(zip(position_tables(program), position_tables(original), strict=True))
    positions = Editor(program, program.logits).add_input("positions", [TOKENS], torch.int64, Varies.WITH_POSITION)
    needed = ancestors(own_tables, stop=lambda node: varies(node) is not Varies.WITH_POSITION or _is_summary(node))
    summaries = set(filter(_is_summary, (*inputs_of(needed), *own_tables)))

    # Both are worked out before the first edit, while the graph still counts from 0.
    replacements = {node: _frozen(program, node) for node in summaries}
    replacements |= {node: lifted for node in sorted(needed) if (lifted := from_positions(program, node, positions))}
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
