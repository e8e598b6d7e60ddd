"""FP8 (e4m3) for the KV cache and for the operands of attention's two matmuls."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import dtype_of, operand
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass

CLIPPED = "clipped_0"
"""The attribute that counts values saturated under static scales."""


@dataclass(frozen=True)
class LayerFp8:
    """What is FP8 in one layer. Scales have one entry a query head; without them, each token gets its own."""

    k_cache: bool = True
    v_cache: bool = True
    matmul_qk: bool = False
    matmul_av: bool = False
    q_scales: tuple[float, ...] = ()
    k_scales: tuple[float, ...] = ()
    v_scales: tuple[float, ...] = ()
    probability_scales: tuple[float, ...] = ()


@dataclass(frozen=True)
class Quantize(Pass):
    layers: tuple[LayerFp8, ...]

    name = "fp8"
    follows = ("gqa", "parallel", "window")
    makes = (ops.absmax_scale, ops.quantize)

    def apply(self, program: Program) -> None:
        clipped = Editor(program, program.length).constant("clipped", torch.zeros((), dtype=torch.int64))
        constants: dict[tuple[float, ...], Node] = {}

        def static(editor: Editor, scales: tuple[float, ...], heads: tuple[int, ...]) -> Node:
            chosen = tuple(scales[head] for head in heads)
            if chosen not in constants:
                constants[chosen] = editor.constant("scales", torch.tensor(chosen).view(1, -1, 1, 1))
            return constants[chosen]

        for node in program.attentions():
            spec, editor = ops.spec_of(node), Editor(program, node)
            layer, heads = self.layers[spec.layer], spec.model_heads
            sides = (
                (1, "k_scale", layer.k_cache, layer.matmul_qk, layer.k_scales),
                (2, "v_scale", layer.v_cache, layer.matmul_av, layer.v_scales),
            )
            for index, keyword, in_cache, in_matmul, scales in sides:
                if not in_cache and not in_matmul:
                    continue
                wide = operand(node, index)
                scale = static(editor, scales, heads[:: spec.group]) if scales else editor.emit(ops.absmax_scale, wide)
                narrow = editor.emit(ops.quantize, wide, scale, *([clipped] if scales else []))
                node.update_arg(index, narrow if in_cache else editor.cast(narrow, dtype_of(wide)))
                node.update_kwarg(keyword, scale)
            if layer.matmul_qk and layer.q_scales:
                node.update_kwarg("q_scale", static(editor, layer.q_scales, heads))
                node.update_kwarg("clipped", clipped)
            by_operand = {"q_scale": layer.q_scales, "k_scale": layer.k_scales, "v_scale": layer.v_scales}
            static_ones = {name: scales for name, scales in by_operand.items() if scales and name in node.kwargs}
            shared = tuple(name for name, scales in static_ones.items() if len({scales[head] for head in heads}) == 1)
            ops.update_spec(node, fp8_scores=layer.matmul_qk, fp8_values=layer.matmul_av, shared_scales=shared)
            if layer.matmul_av and layer.probability_scales:
                ops.update_spec(node, probability_scale=max(layer.probability_scales[head] for head in heads))
