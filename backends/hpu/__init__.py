"""The backend for Intel Gaudi. It has been checked against a stand-in for Habana's API, and not run on a card."""

from collections.abc import Iterable

from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable, Shape
from attnrewrite.backends.hpu.attention import can_page, why_not_sdpa
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.compiling import StaticShapes
from attnrewrite.backends.hpu.lowering import lower_ops
from attnrewrite.backends.padded import Padded
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program

_NARROWEST_CHUNK, _NEXT_CHUNK = 64, 256
"""Below the second, reading the weights takes as long as the arithmetic, so a width between them would gain little."""


class HpuBackend(Backend):
    name = "hpu"
    pads = True
    compiles_store_shapes = True

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.fp8_max = bridge.fp8_max

    def lower(self, program: Program, fuse: bool) -> Executable:
        # Gaudi's compiler takes all of a step, so `fuse` has nothing to add.
        graph, _ = lower_ops(program, self.bridge)
        stores = sum(len(store.parts) for store in program.stores)
        pages = all(map(can_page, program.attentions())) and not program.calls(ops.observe)
        return Padded(StaticShapes(graph, stores), program, StaticShapes(graph, stores, True) if pages else None)

    def count_compilations(self, program: Program, shapes: Iterable[Shape]) -> int:
        met = set(shapes)
        return sum(region.count(met) for region in lower_ops(program, self.bridge)[1])

    def describe(self, attention: Node) -> str:
        if reasons := why_not_sdpa(attention):
            return f"matmul and softmax for {' and '.join(reasons)}"
        if ops.spec_of(attention).latent_size:
            return "FusedSDPA for long chunks, else matmul and softmax on the latent"
        return "fp8_fused_sdpa" if ops.spec_of(attention).fp8_scores else "FusedSDPA"

    def padded_width(self, width: int, chunk: int) -> int:
        rounded = _NARROWEST_CHUNK if width <= _NARROWEST_CHUNK else max(_NEXT_CHUNK, 1 << (width - 1).bit_length())
        return 1 if width == 1 else min(rounded, chunk)

    def width_class(self, width: int) -> int:
        return width
