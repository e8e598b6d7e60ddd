"""The Triton backend: one generated kernel for each attention spec, so a feature that is off costs nothing."""

from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.lowering import Lowering
from attnrewrite.backends.triton.launch import RoutedLinear
from attnrewrite.backends.triton.operands import append_call, attention_call
from attnrewrite.backends.triton.replay import Replay
from attnrewrite.backends.triton.target import Target
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, target: Target) -> None:
        self.target = target

    def lower(self, program: Program, fuse: bool) -> Executable:
        lowering = Lowering(program)
        for node in list(lowering.program.graph.nodes):
            if node.target in (ops.attention, ops.append):
                prepare = attention_call if node.target is ops.attention else append_call
                launcher, pointers = prepare(lowering.program, node, self.target)
                lowering.call(node, launcher, lowering.step, **pointers)
            elif node.target is ops.routed_linear:
                lowering.call(node, RoutedLinear(self.target), *node.args, lowering.step)
        execute = lowering.finish(fuse)
        # Opaque modules, observers and collectives may wait for the host, which a captured graph cannot do.
        waits = (
            program.graph.find_nodes(op="call_module") or program.calls(ops.observe) or program.calls(ops.all_reduce)
        )
        on_card = program.device.type == "cuda" and not self.target.interpreted
        return Replay(execute, program.device) if on_card and not waits else execute

    def describe(self, attention: Node) -> str:
        if self.target.interpreted:
            return "interpreted"
        emulated = "k_scale" in attention.kwargs and not self.target.native_fp8
        return f"sm_{self.target.capability}" + (", FP8 decoded by bit shifts" if emulated else "")

    def source(self, program: Program, layer: int) -> str:
        program = program.copy()
        attentions = [node for node in program.attentions() if ops.spec_of(node).layer == layer]
        appends = [
            node for node in program.calls(ops.append) if any(a.args[1] in node.all_input_nodes for a in attentions)
        ]
        sources = [append_call(program, node, self.target)[0].source for node in appends]
        return "\n\n".join(sources + [attention_call(program, node, self.target)[0].source for node in attentions])
