"""The torch backend. It runs on any device, and is tuned for CPUs."""

import torch
from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.choosing import ChoosingKernels, with_choosing
from attnrewrite.backends.decoding import decode_first
from attnrewrite.backends.lowering import COMMON, EVERY_ATTENTION, Lowering, Lowers, Table, as_defined, later, operands
from attnrewrite.backends.mixers import mixer_table
from attnrewrite.backends.toolchain import obstacle
from attnrewrite.backends.torch.attention import TiledAttention, TiledLatent
from attnrewrite.backends.torch.choosing import NATIVE
from attnrewrite.backends.torch.native import NativeAppend, NativeAttention, NativeConvolution, NativeScan
from attnrewrite.backends.torch.products import is_native_dtype, product_kernel
from attnrewrite.backends.torch.projections import lower_projections
from attnrewrite.backends.torch.replay import RecordedDecode
from attnrewrite.backends.torch.rows import TorchAppend
from attnrewrite.backends.torch.sources import build
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Integers, ScaledFp8
from attnrewrite.ir.nodes import Operands, dtype_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import Retention


def _attention(lowering: Lowering, node: Node) -> None:
    spec, device, step = ops.spec_of(node), lowering.program.device, decode_first(lowering, node)
    is_native = _is_native(lowering) and NativeAttention.computes(spec, dtype_of(node))
    kind = NativeAttention if is_native else TiledAttention
    store, codec = lowering.store_specs[Operands(node).k], lowering.codecs.get(node)
    attend = TiledLatent(kind, spec, store, device) if spec.latent_size else kind(spec, store, device, codec)
    lowering.call(node, attend, step=step, **operands(node))


def _append(lowering: Lowering, node: Node) -> None:
    given, kind = Operands(node), NativeAppend if _is_native(lowering) else TorchAppend
    lowering.call(node, kind(Retention.loads(given.spec)), given.stores, given.chunks, lowering.step)


def _unpack_weight(lowering: Lowering, node: Node) -> None:
    """Unfused, the definition would hold all of a weight in float32, which the op itself does not."""
    if lowering.fuse:
        as_defined(lowering, node)


def _is_native(lowering: Lowering) -> bool:
    return lowering.fuse and lowering.program.device.type == "cpu"


_TABLE: Table = {
    **COMMON,
    ops.attention: Lowers(_attention, EVERY_ATTENTION, native_codecs=(ScaledFp8, Integers)),
    ops.append: Lowers(_append),
    ops.unpack_weight: Lowers(_unpack_weight, "zeros"),
    **dict.fromkeys((ops.routed_linear, *ops.PACKED_PRODUCTS), Lowers(later, "zeros bias")),
}


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, builds: bool = True) -> None:
        self.builds = builds
        """Otherwise it uses torch's own ops alone, and times none of them."""

    def why_unfused(self, device: torch.device) -> str | None:
        return obstacle() if device.type == "cpu" else f"the torch backend is not tuned for {device.type}"

    def build_early(self, weights: torch.dtype | None) -> None:
        build("append.cpp")
        build("replay.cpp", with_torch=False)
        if weights and is_native_dtype(weights):
            product_kernel(weights, weights, torch.float32, 0, 0)

    def without_building(self) -> "TorchBackend":
        plain = TorchBackend(builds=False)
        plain.note = self.note
        return plain if self.builds else self

    def lower(self, program: Program, fuse: bool) -> Executable:
        lowering = Lowering(program, fuse)
        mixers = mixer_table(NativeConvolution, NativeScan) if _is_native(lowering) else mixer_table()
        lowering.apply(
            with_choosing({**_TABLE, **mixers}, NATIVE if _is_native(lowering) else ChoosingKernels()), self.name
        )
        lower_projections(lowering, self.builds)
        execute = lowering.finish()
        needs_host = any(map(ops.waits_for_host, program.graph.nodes))
        return RecordedDecode(execute, program) if _is_native(lowering) and not needs_host else execute
