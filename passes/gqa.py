"""Grouped-query attention (Ainslie et al., arXiv 2305.13245): share each KV head, or repeat it."""

from dataclasses import dataclass

from torch.fx import Node

from attnrewrite.analysis.layers import shared_group
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Silent
from attnrewrite.plan import keys


@dataclass(frozen=True)
class Gqa(Section, section="gqa", phase=Phase.HEADS):
    mode: str = "grouped"

    def __post_init__(self) -> None:
        self._check("mode", keys.choice, ("grouped", "expand"))

    def choose_passes(self, planning: Planning) -> list[Pass]:
        if self.mode == "expand":
            planning.needs_heads.append('gqa.mode = "expand"')
        return [ShareHeads(expand=self.mode == "expand")]


@dataclass(frozen=True)
class ShareHeads(Silent, name="gqa", phase=Phase.HEADS):
    """Folds the rules' `expand_heads` into attention. With `expand` it stays, and the cache holds the copies."""

    expand: bool = False

    exact = True

    def apply(self, program: Program) -> None:
        for node in program.attentions():
            group = shared_group(node)
            if self.expand or group == 1:
                continue
            attention, editor = Operands(node), Editor(program, node)
            for name in ("k", "v", "k_pooled", "v_pooled"):
                if (repeated := getattr(attention, name)) is not None:
                    setattr(attention, name, _less_repeated(editor, repeated, group))
            ops.update_spec(node, kv_heads=ops.spec_of(node).heads // group)


def _less_repeated(editor: Editor, repeated: Node, group: int) -> Node:
    expansion = Operands(repeated)
    compact: Node = expansion.x
    return compact if expansion.group == group else editor.emit(ops.expand_heads, compact, expansion.group // group)
