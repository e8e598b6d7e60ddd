"""The portable backend: standard torch ops that change no input and read no value on the host. Export writes these."""

from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable, Step
from attnrewrite.backends.padded import Padded
from attnrewrite.backends.portable.frame import Frame, Ring, Stored
from attnrewrite.backends.portable.lowering import Portable
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir.program import Program


class PortableBackend(Backend):
    """Runs what an export would hold on the runtime's own cache, without the time that writing a file takes."""

    name = "portable"
    pads = True

    def lower(self, program: Program, fuse: bool) -> Executable:
        if program.device.type != "cpu":
            raise BackendUnavailable(f"the portable backend runs on the CPU, and the model is on {program.device}.")
        graph = Portable(program)

        def run(tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *tensors: Tensor) -> Tensor:
            frame = Frame(step.extents[0], step.extents[1], step.width)
            stores = [Stored(x, Ring(sinks, x.shape[2])) for x, sinks in zip(tensors, graph.sinks, strict=True)]
            logits: Tensor = graph(tokens, positions, keep, frame, stores)
            for stored in stores:
                stored.past.copy_(frame.present(stored))
            return logits

        return Padded(run, program)

    def describe(self, attention: Node) -> str:
        return ""
