"""Grouped-query attention (Ainslie et al., arXiv 2305.13245): share each KV head, or repeat it."""

import math
from dataclasses import dataclass

from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import operand
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass


def shared_group(attention: Node) -> int:
    """How many query heads can share one KV head, in a graph that this pass has not yet seen."""
    return math.gcd(*(_repeats(operand(attention, index)) for index in (1, 2)))


def _repeats(node: Node) -> int:
    return int(str(node.args[1])) if node.target is ops.expand_heads else 1


@dataclass(frozen=True)
class ShareHeads(Pass):
    """Folds the rules' `expand_heads` into attention. With `expand` it stays, and the cache holds the copies."""

    expand: bool = False

    name = "gqa"

    def apply(self, program: Program) -> None:
        for node in program.attentions():
            group = shared_group(node)
            if self.expand or group == 1:
                continue
            for index in (1, 2):
                repeated = operand(node, index)
                compact, rest = operand(repeated), _repeats(repeated) // group
                node.update_arg(
                    index, compact if rest == 1 else Editor(program, node).emit(ops.expand_heads, compact, rest)
                )
            ops.update_spec(node, kv_heads=ops.spec_of(node).heads // group)
