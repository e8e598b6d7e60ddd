"""Runs the output head on the wanted tokens only. For a long prompt, all logits would outweigh the cache."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, Varies, ancestors, aten, descendants, is_tensor, shape_of, token_axes, varies
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Phase, Silent


@dataclass(frozen=True)
class SelectLogits(Silent, name="rows", phase=Phase.LOGITS):
    """Adds the input `keep`, the indices of the packed tokens whose logits are wanted.

    Reports of format version 1 know it by the name "rows".
    """

    exact = True

    def apply(self, program: Program) -> None:
        keep = Editor(program, program.logits).add_input("keep", [TOKENS], torch.int64, Varies.WITH_TOKENS)
        tail, cut = _earliest_cut(program)
        first = min(tail, default=program.graph.output_node())
        for node in sorted(cut):
            kept = Editor(program, node.next if node > first else first)
            selected = kept.emit(aten.index_select.default, node, token_axes(shape_of(node))[0], keep)
            node.replace_all_uses_with(selected, lambda user: user in tail or user.op == "output")


def _earliest_cut(program: Program) -> tuple[set[Node], set[Node]]:
    """The nodes that can run on fewer tokens, and the tensors that enter them. No attention or mixer follows them."""
    before = ancestors(program.calls(ops.attention) + program.calls(ops.append) + program.mixer_calls())
    # Whatever reads the length or a table would need its own selection, so the tail starts after it.
    counted = descendants([program.length, program.input("positions")], stop=_from_tokens)
    before |= ancestors(user for node in counted for user in node.users if user.op != "output")
    while True:
        tail = {node for node in ancestors([program.logits], stop=before.__contains__) if _from_tokens(node)}
        cut = {used for node in tail for used in node.all_input_nodes if _from_tokens(used)} - tail
        unfit = [user for node in cut if not _has_token_axis(node) for user in node.users if user in tail]
        if not unfit:
            return tail, cut if tail else {program.logits}
        before |= ancestors(unfit)


def _from_tokens(node: Node) -> bool:
    return node.op != "output" and varies(node) is Varies.WITH_TOKENS


def _has_token_axis(node: Node) -> bool:
    return is_tensor(node) and TOKENS in shape_of(node)
