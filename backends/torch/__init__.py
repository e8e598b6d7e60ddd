"""The torch backend. It runs on any device, and is tuned for CPUs."""

from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.lowering import Lowering
from attnrewrite.backends.torch.attention import Append, Attention
from attnrewrite.backends.torch.experts import routed_linear
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import StoreSpec


class TorchBackend(Backend):
    name = "torch"

    def lower(self, program: Program, fuse: bool) -> Executable:
        lowering = Lowering(program)
        for node in lowering.program.graph.nodes:
            if node.target is ops.attention:
                extras = {name: value for name, value in node.kwargs.items() if name not in ("start", "count")}
                lowering.call(
                    node, Attention(ops.spec_of(node), program.device), *node.args[:3], lowering.step, **extras
                )
            elif node.target is ops.append:
                lowering.call(node, Append(StoreSpec.loads(node.args[4])), *node.args[:2], lowering.step)
            elif node.target is ops.routed_linear:
                lowering.call(node, routed_linear, *node.args)
        return lowering.finish(fuse)

    def describe(self, attention: Node) -> str:
        return ""
