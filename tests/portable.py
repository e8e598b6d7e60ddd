"""Runs what an export would hold on the runtime's own cache, without the time that writing a file takes."""

from attnrewrite.backends.base import Backend
from attnrewrite.backends.padded import Padded
from attnrewrite.backends.portable.frame import Carried, PortableFrame
from attnrewrite.backends.portable.lowering import Portable


class PortableBackend(Backend):
    name = "portable"
    pads = True

    def lower(self, program, fuse):
        graph = Portable(program)
        specs = [store.spec for store in program.stores for _ in store.parts]

        def run(tokens, positions, keep, step, /, *tensors):
            capacities = {spec: store.shape[2] for spec, store in zip(specs, tensors, strict=False)}
            frame = PortableFrame(step.extents[0], step.extents[1], step.width, capacities)
            carried = list(map(Carried, tensors))
            logits = graph(tokens, positions, keep, frame, carried)
            for own in carried:
                own.past.copy_(own.present)
            return logits

        return Padded(run, program)
