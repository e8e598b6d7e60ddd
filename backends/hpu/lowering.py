"""Chooses each attention's lowering, and swaps Gaudi's functions in for our ops."""

from typing import Any

import torch
from torch.fx import Node

from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.angles import angle_tables, angles
from attnrewrite.backends.hpu.attention import Fused, FusedFp8
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.experts import routed_linear
from attnrewrite.backends.hpu.slots import Append
from attnrewrite.backends.hpu.unfused import Observer, Unfused
from attnrewrite.backends.lowering import Lowering
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import aten, describe, dtype_of, is_tensor, operand
from attnrewrite.ir.program import Program
from attnrewrite.ir.reference import FP8
from attnrewrite.ir.specs import AttentionSpec, StoreSpec
from attnrewrite.passes.fp8 import PROBABILITY_SCALE, TENSOR_SCALE

_SCALES = ("q_scale", "k_scale", "v_scale")


def why_unfused(attention: Node) -> list[str]:
    """What the fused kernels cannot express in this attention."""
    spec, given = ops.spec_of(attention), attention.kwargs
    any_fp8 = spec.fp8_scores or spec.fp8_values
    one_scale_each = all(isinstance(_scale(given.get(name)), float) for name in _SCALES)
    obstacles = {
        "softcap": spec.softcap,
        "sink logits": given.get("sink_logits"),
        "sinks at cache positions": given.get("sink_query"),
        "ALiBi, which a bfloat16 mask would round": spec.slopes and (any_fp8 or dtype_of(attention) != torch.float32),
        "FP8 in only one matmul": spec.fp8_scores != spec.fp8_values,
        "FP8 scales for each token or head": spec.fp8_scores and spec.fp8_values and not one_scale_each,
    }
    return [reason for reason, present in obstacles.items() if present]


def _scale(argument: Any) -> Any:
    """A static scale that all heads share, as a number."""
    return argument.meta.get(TENSOR_SCALE, argument) if isinstance(argument, Node) else argument


def lower_ops(program: Program, bridge: Bridge) -> Lowering:
    """The lowered graph takes a Frame as its step."""
    _refuse_unsupported(program)
    lowering = Lowering(program)
    frame = lowering.step
    for node in list(lowering.program.graph.nodes):
        args: Any = node.args
        extras = {name: _scale(value) for name, value in node.kwargs.items() if name not in ("start", "count")}
        if node.target is ops.attention:
            spec = ops.spec_of(node)
            kind = Unfused if why_unfused(node) else FusedFp8 if spec.fp8_scores else Fused
            if kind is FusedFp8:
                extras["probability_scale"] = node.meta[PROBABILITY_SCALE]
            lowering.call(node, kind(spec, bridge, program.device), *args[:3], frame, **extras)
        elif node.target is ops.append:
            lowering.call(node, Append(StoreSpec.loads(args[4])), *args[:2], frame)
        elif node.target is ops.observe:
            observer = Observer(AttentionSpec.loads(args[3]), bridge, program.device)
            lowering.call(node, observer, *args[:3], frame, **extras)
        elif node.target is ops.routed_linear:
            lowering.call(node, routed_linear, *args)
        elif node.target is ops.angles:
            tables = angle_tables(program.attributes[args[1].target])
            lowering.call(node, angles, args[0], Editor(lowering.program, node).constant("angles", tables))
        elif node.target is ops.absmax_scale:
            lowering.call(node, fp8.absmax_scale, args[0], bridge.fp8_max)
        elif node.target is ops.quantize and len(args) > 2:
            lowering.call(node, fp8.quantize_counting, args[0], _scale(args[1]), args[2], bridge.fp8_max, frame)
        elif node.target is ops.quantize:
            lowering.call(node, fp8.quantize, *args)
        elif node.target is aten.to.dtype and dtype_of(operand(node)) == FP8:
            lowering.call(node, fp8.widen, args[0], None, args[1])
    return lowering


def _refuse_unsupported(program: Program) -> None:
    for node in program.attentions():
        if dtype_of(node) not in (torch.float32, torch.bfloat16):
            raise BackendUnavailable(
                f"the hpu backend computes in bfloat16 or float32, and the model is in {dtype_of(node)}. "
                "Load it with dtype=torch.bfloat16."
            )
    for node in program.graph.nodes:
        if node.op == "call_module":
            raise BackendUnavailable(
                f"the hpu backend compiles whole steps, and {node.target} runs as the model's own Python. "
                'Use backend = "torch".'
            )
        is_float64 = is_tensor(node) and dtype_of(node) in (torch.float64, torch.complex128)
        if is_float64 and (users := [user for user in node.users if user.target is not ops.angles]):
            raise BackendUnavailable(
                f"the hpu backend uses no float64, and {describe(users[0])} does. "
                'Use backend = "torch" on another device.'
            )
