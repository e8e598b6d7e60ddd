"""The Gaudi backend's table: a function of Habana's operators for each of our ops."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from attnrewrite.backends.base import Executable
from attnrewrite.backends.dense.attention import DenseAttention, absmax_scale
from attnrewrite.backends.dense.lowering import DenseLowerer
from attnrewrite.backends.dense.mixers import MIXERS
from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.attention import HpuAttention, Observer, Sdpa, SdpaFp8, why_not_sdpa
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.compiling import HpuRegion, MixerRegion
from attnrewrite.backends.hpu.experts import expert_lists, find_block, fused_experts, routed_fp8_linear, routed_linear
from attnrewrite.backends.lowering import COMMON, Lowering, Lowers, Table, angles_from_tables, calling, operands
from attnrewrite.backends.mixers import mixer_operands, mixers_by
from attnrewrite.errors import BackendUnavailable, PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import FP8
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, describe, dtype_of, is_tensor, op_name, operand, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec, Retention

_BY_PART = ("mul", "reshape", "unsqueeze", "slice", "select", "permute", "expand")
"""With real operands beside it, these treat the two parts of a complex number alike."""
_TERMS = {torch.bfloat16: 2, torch.float32: 5}
"""How many FP8 terms hold a number about as precisely as its own dtype does."""


def lower_ops(program: Program, bridge: Bridge) -> tuple[Executable, list[HpuRegion]]:
    """The graph, which takes a Placement as its step, and the regions that it calls."""
    _refuse_unsupported(program)
    lowering = Lowering(program)
    lowerer = _HpuLowerer(lowering.program, bridge)
    return lowering.apply(lowerer.table(), "hpu").finish(lowerer.compile), lowerer.regions


class _HpuLowerer(DenseLowerer):
    """It reads the graph before any op is lowered."""

    def __init__(self, program: Program, bridge: Bridge) -> None:
        super().__init__(fp8.HpuArithmetic(bridge, program.device))
        _narrow_shared_scales(program)
        self.program = program
        self.largest = bridge.fp8_max
        self.rounded = {node: operand(node) for node in program.calls(ops.round_to_fp8)}
        blocks = ((node, find_block(node)) for node in program.calls(aten.sum.dim_IntList))
        self.blocks = {node: (block, expert_lists(program, block)) for node, block in blocks if block}
        self.regions: list[HpuRegion] = []

    def table(self) -> Table:
        return {
            **COMMON,
            **super().table(),
            **mixers_by(self._mixer),
            ops.observe: Lowers(self._observe, COMMON[ops.observe].honours),
            ops.angles: Lowers(angles_from_tables),
            ops.absmax_scale: Lowers(calling(absmax_scale, self.largest)),
            ops.quantize: Lowers(self._quantize, "clipped"),
            ops.round_to_fp8: Lowers(calling(fp8.round_to_fp8, self.largest)),
            ops.routed_linear: Lowers(calling(routed_linear)),
            **dict.fromkeys(ops.PACKED_PRODUCTS, Lowers(self._packed, "zeros bias")),
            aten.sum.dim_IntList: Lowers(self._block),
            aten.to.dtype: Lowers(_cast),
            aten.view_as_real.default: Lowers(_as_real),
        }

    def compile(self, module: fx.GraphModule, inputs: list[Node]) -> Callable[..., Any]:
        self.regions.append(HpuRegion(module.forward, inputs))
        return self.regions[-1].run

    def attention(self, node: Node, spec: AttentionSpec, store: Retention, given: dict[str, Any]) -> DenseAttention:
        kind = HpuAttention if why_not_sdpa(node) else SdpaFp8 if spec.fp8_scores else Sdpa
        if kind is SdpaFp8:
            scale = torch.tensor([spec.probability_scale], dtype=torch.float32)
            given["s_scale"] = Editor(self.program, node).constant("scales", scale)
        # Every scale is an input, so that layers which differ in nothing else share their regions.
        return self.shared(kind, replace(spec, probability_scale=None), store, self.arithmetic, dtype_of(node))

    def _observe(self, lowering: Lowering, node: Node) -> None:
        given, spec = Operands(node), replace(ops.spec_of(node), layer=0)
        observer = self.shared(Observer, spec, lowering.store_specs[given.keys], self.arithmetic, dtype_of(given.keys))
        self.call(lowering, node, observer.observe, **operands(node))

    def _mixer(self, lowering: Lowering, node: Node) -> None:
        state, *others = mixer_operands(node)
        key = node.target, *((shape_of(x), dtype_of(x)) if isinstance(x, Node) else x for x in others)
        if key not in self.functions:
            self.functions[key] = MixerRegion(MIXERS[node.target], others)
            self.regions.append(self.functions[key].region)
        lowering.program.attributes[name := f"mixer_{node.name}"] = self.functions[key]
        node.op, node.target, node.args, node.kwargs = "call_module", name, (lowering.step, state, *others), {}

    def _quantize(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        if given.clipped is None:
            lowering.inline(node, fp8.quantize, given.x, given.scale)
        else:
            lowering.call(node, self.arithmetic.quantize_counting, given.x, given.scale, given.clipped, lowering.step)

    def _block(self, lowering: Lowering, node: Node) -> None:
        if node in self.blocks:
            block, weights = self.blocks[node]
            routing = block.x, block.choices, block.shares, weights, block.activation
            lowering.inline(node, fused_experts, *routing, self.largest, dtype_of(node))

    def _packed(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        if dtype_of(given.codes) != FP8:
            raise PlanError('the hpu backend has no weights of integers. Use weights.format = "fp8" on wide weights.')
        x, terms = (self.rounded[given.x], 1) if given.x in self.rounded else (given.x, _TERMS[dtype_of(node)])
        if node.target is ops.packed_linear:
            lowering.inline(node, fp8.linear, x, given.codes, given.scales, given.bias, self.largest, terms)
        else:
            lowering.inline(node, routed_fp8_linear, x, given.codes, given.scales, given.experts, self.largest, terms)


def _narrow_shared_scales(program: Program) -> None:
    """A static scale that all heads share becomes a single one, which Habana's operators take."""
    for attention in program.attentions():
        given = Operands(attention)
        scales = {f"{side}_scale": ops.stored(getattr(given, side)).parts[-1] for side in "kv"}
        for node in (scales.get(name, given.q_scale) for name in ops.spec_of(attention).shared_scales):
            program.attributes[str(node.target)] = program.attributes[str(node.target)][:, :1].clone()


def _cast(lowering: Lowering, node: Node) -> None:
    if dtype_of(operand(node)) == FP8:
        lowering.inline(node, fp8.widen, operand(node), None, dtype_of(node))


def _as_real(lowering: Lowering, node: Node) -> None:
    """Gaudi has no complex numbers, in which some models write RoPE's tables."""
    editor = Editor(lowering.program, node)

    def part(x: Node, of_angle: Any) -> Node:
        if x.target is aten.polar.default:
            return editor.emit(aten.mul.Tensor, operand(x), editor.emit(of_angle, operand(x, 1)))
        others = [other for other in x.all_input_nodes if _is_complex(other)]
        if op_name(x) not in _BY_PART or others != [operand(x)] or x.args[1:] == x.args[:1]:
            raise BackendUnavailable(f'Gaudi has no complex numbers, and {describe(x)} is one. Use backend = "torch".')
        return editor.emit(x.target, part(operand(x), of_angle), *x.args[1:], **x.kwargs)

    parts = [part(operand(node), of_angle) for of_angle in (aten.cos.default, aten.sin.default)]
    editor.replace(editor.emit(aten.stack.default, parts, -1))


def _is_complex(node: Node) -> bool:
    return is_tensor(node) and dtype_of(node).is_complex


def _refuse_unsupported(program: Program) -> None:
    for node in program.attentions() + program.mixer_calls():
        if dtype_of(node) not in (torch.float32, torch.bfloat16):
            raise BackendUnavailable(
                f"the hpu backend computes in bfloat16 or float32, and the model is in {dtype_of(node)}. "
                "Load it with dtype=torch.bfloat16."
            )
    for node in program.graph.nodes:
        if node.op == "call_module" and node.users:  # One with no result only looks on, as those of `verify` do.
            raise BackendUnavailable(
                f"the hpu backend compiles all of a step, and {node.target} runs as the model's own Python. "
                'Use backend = "torch".'
            )
        is_float64 = is_tensor(node) and dtype_of(node) in (torch.float64, torch.complex128)
        if is_float64 and (users := [user for user in node.users if user.target is not ops.angles]):
            raise BackendUnavailable(
                f"the hpu backend uses no float64, and {describe(users[0])} does. "
                'Use backend = "torch" on another device.'
            )
