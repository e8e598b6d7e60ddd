"""The torch backend. It runs on any device, and is tuned for CPUs."""

from typing import Any

from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.lowering import Lowering
from attnrewrite.backends.torch.attention import Append, Attention
from attnrewrite.backends.torch.experts import routed_linear
from attnrewrite.backends.torch.linear import choose_linear
from attnrewrite.backends.torch.native import NativeAppend, NativeAttention, has_native_decode
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import aten, dtype_of, operand, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import StoreSpec


class TorchBackend(Backend):
    name = "torch"

    def lower(self, program: Program, fuse: bool) -> Executable:
        lowering, on_cpu = Lowering(program), program.device.type == "cpu"
        for node in lowering.program.graph.nodes:
            if node.target is ops.attention:
                spec = ops.spec_of(node)
                kind = NativeAttention if fuse and on_cpu and has_native_decode(spec, dtype_of(node)) else Attention
                extras = {name: value for name, value in node.kwargs.items() if name not in ("start", "count")}
                lowering.call(node, kind(spec, program.device), *node.args[:3], lowering.step, **extras)
            elif node.target is ops.append:
                append = NativeAppend if fuse and on_cpu else Append
                lowering.call(node, append(StoreSpec.loads(node.args[4])), *node.args[:2], lowering.step)
            elif node.target is ops.routed_linear:
                lowering.call(node, routed_linear, *node.args)
        if on_cpu and not fuse:
            _tune_linears(lowering.program)
        return lowering.finish(fuse)

    def describe(self, attention: Node) -> str:
        return ""


def _tune_linears(program: Program) -> None:
    nodes = [node for node in program.calls(aten.linear.default) if operand(node, 1).op == "get_attr"]
    nodes = [node for node in nodes if len(shape_of(operand(node, 1))) == 2 and dtype_of(node) == dtype_of(nodes[0])]
    route: Any = choose_linear([program.attributes[str(operand(node, 1).target)] for node in nodes])
    for node in nodes:
        node.target = route
