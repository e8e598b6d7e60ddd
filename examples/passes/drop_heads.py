"""A graph pass that switches off some attention heads, to find out what they do."""

from dataclasses import dataclass

import torch

from attnrewrite.passes import Editor, Pass, Program, spec_of


@dataclass(frozen=True)
class DropHeads(Pass, name="drop_heads"):
    heads: dict[int, list[int]]
    """For some layers, the query heads whose output becomes zero."""

    def apply(self, program: Program) -> None:
        for attention in program.attentions():
            spec = spec_of(attention)
            if spec.layer in self.heads:
                gate = torch.ones(spec.heads, 1, 1)
                gate[self.heads[spec.layer]] = 0
                editor = Editor(program, attention)
                gated = editor.emit(torch.ops.aten.mul.Tensor, attention, editor.constant("gate", gate))
                editor.replace(editor.like(gated, attention))

    def report(self, layer) -> str:
        dropped = self.heads.get(layer.spec.layer)
        return f"without heads {dropped}" if dropped else ""


passes = [DropHeads({0: [1], 1: [0, 2]})]
