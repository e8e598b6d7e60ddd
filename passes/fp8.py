"""FP8 (e4m3) for the KV cache and for the operands of attention's two matmuls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import FP8_MAX, ScaledFp8
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, dtype_of
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Unreported
from attnrewrite.passes.codecs import BlockRotation, refuse_second_codec, store_through
from attnrewrite.passes.observe import Observe
from attnrewrite.plan import keys, precision
from attnrewrite.plan.precision import LayerFp8
from attnrewrite.plan.quant_config import QuantConfig, read_quant_config


@dataclass(frozen=True)
class Fp8(Section, section="fp8", phase=Phase.PRECISION):
    """Keys left unset come from `quant_config`, or else mean an FP8 cache with dynamic scales."""

    kv: bool | None = None
    attention: bool | None = None
    scales: str | None = None
    quant_config: str | None = None

    paths = ("scales", "quant_config")
    needs_attention = True

    def __post_init__(self) -> None:
        self._check("kv", keys.flag)
        self._check("attention", keys.flag)
        self._check("scales", _scales)
        self._check("quant_config", keys.path)

    def choose_passes(self, planning: Planning) -> list[Pass]:
        model, layers = planning.model, planning.layers
        wishes = precision.Wishes(self.kv, self.attention, self.scales)
        if self.quant_config is None:
            chosen = precision.from_plan(wishes, model, layers, planning.fp8_max)
        else:
            config = read_quant_config(self.quant_config)
            if unused := config.not_applied([layer.module for layer in layers], dict(model.named_modules())):
                planning.warn(f"Not applied from {config.path}: {'; '.join(unused)}.")
            if config.mode != "quantize":
                return self._unquantized(config, planning)
            chosen = precision.from_quant_config(config, wishes, model, layers, planning.fp8_max)
        if not (rounded := {x for x in chosen if x.k_cache or x.v_cache or x.matmul_qk or x.matmul_av}):
            return []
        if rounded != {LayerFp8()}:
            planning.needs_heads.append("FP8 matmuls" if self.attention else "the FP8 scales of each head")
        return [Quantize(tuple(chosen), planning.fp8_max)]

    def _unquantized(self, config: QuantConfig, planning: Planning) -> list[Pass]:
        if self.kv or self.attention or self.scales:
            raise PlanError(
                f"{config.path} has mode {config.mode.upper()}, which conflicts with the plan's other fp8 keys"
            )
        if config.mode != "measure":
            return []
        planning.needs_heads.append("the measuring of each head")
        planning.notes.append(f"Measuring in full precision, into {config.stats}.")
        return [Observe(config.prepare_stats())]


def _scales(key: str, value: Any) -> str:
    return "dynamic" if (name := keys.path(key, value)).lower() == "dynamic" else name


@dataclass(frozen=True)
class Quantize(Unreported, name="fp8", phase=Phase.PACKING):
    """Its section comes before [latent], which must know whether the heads are needed. The pass comes after."""

    layers: tuple[LayerFp8, ...]
    largest: float = FP8_MAX
    """The largest FP8 value on the hardware."""

    rounds = True
    makes = (ops.absmax_scale, ops.quantize, ops.decode)

    def fingerprint(self) -> Any:
        layers = [
            [x.k_cache, x.v_cache, x.matmul_qk, x.matmul_av, x.q_scales, x.k_scales, x.v_scales] for x in self.layers
        ]
        return [*layers, [self.largest]]

    def apply(self, program: Program) -> None:
        clipped = Editor(program, program.length).constant("clipped", torch.zeros((), dtype=torch.int64))

        for node in program.attentions():
            spec, editor = ops.spec_of(node), Editor(program, node)
            layer, heads = self.layers[spec.layer], spec.model_heads
            refuse_second_codec(node)
            if spec.latent_size:
                if layer.k_cache:
                    store_through(editor, _with_dynamic_scale, 0, BlockRotation(False))
                continue
            attention = Operands(node)
            sides = (
                ("k", layer.k_cache, layer.matmul_qk, layer.k_scales),
                ("v", layer.v_cache, layer.matmul_av, layer.v_scales),
            )
            static_ones = {"q_scale": layer.q_scales} if layer.matmul_qk and layer.q_scales else {}
            for side, in_cache, in_matmul, scales in sides:
                if not in_cache and not in_matmul:
                    continue
                wide = getattr(attention, side)
                scale = _static(editor, scales, heads[:: spec.group]) if scales else editor.emit(ops.absmax_scale, wide)
                narrow = editor.emit(ops.quantize, wide, scale, *([clipped] if scales else []))
                held = narrow if in_cache else editor.cast(narrow, dtype_of(wide))
                setattr(attention, side, editor.emit(ops.decode, [held, scale], ScaledFp8.name))
                if scales:
                    static_ones[f"{side}_scale"] = scales
                if side == "v" and in_matmul:
                    attention.v_scale = scale
            if layer.matmul_qk and layer.q_scales:
                attention.q_scale = _static(editor, layer.q_scales, heads)
                attention.clipped = clipped
            shared = tuple(name for name, scales in static_ones.items() if len({scales[head] for head in heads}) == 1)
            ops.update_spec(node, fp8_scores=layer.matmul_qk, fp8_values=layer.matmul_av, shared_scales=shared)
            if layer.matmul_av and layer.probability_scales:
                ops.update_spec(node, probability_scale=max(layer.probability_scales[head] for head in heads))


def _static(editor: Editor, scales: tuple[float, ...], heads: tuple[int, ...]) -> Node:
    """Equal scales are not merged, so the graph of a layer does not depend on their values."""
    return editor.constant("scales", torch.tensor([scales[head] for head in heads]).view(1, -1, 1, 1))


def _with_dynamic_scale(editor: Editor, x: Node) -> Node:
    scale = editor.emit(ops.absmax_scale, x)
    return editor.emit(ops.decode, [editor.emit(ops.quantize, x, scale), scale], ScaledFp8.name)
