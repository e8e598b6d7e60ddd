"""The torch backend. It runs on any device, and is tuned for CPUs."""

import torch
from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.decoding import decode_first
from attnrewrite.backends.lowering import COMMON, Lowering, Table, as_defined, from_python, later
from attnrewrite.backends.mixers import mixer_table
from attnrewrite.backends.table import EVERY_ATTENTION, Lowers
from attnrewrite.backends.toolchain import obstacle
from attnrewrite.backends.torch.attention import TiledAttention
from attnrewrite.backends.torch.latent import TiledLatent
from attnrewrite.backends.torch.native import (
    NativeAppend,
    NativeAttention,
    NativeConvolution,
    NativeScan,
    has_native_decode,
)
from attnrewrite.backends.torch.products import is_native_dtype, product_kernel
from attnrewrite.backends.torch.projections import lower_projections
from attnrewrite.backends.torch.replay import RecordedDecode
from attnrewrite.backends.torch.rows import TorchAppend
from attnrewrite.backends.torch.sources import build
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Integers, ScaledFp8
from attnrewrite.ir.nodes import Operands, dtype_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import StoreSpec


def _attention(lowering: Lowering, node: Node) -> None:
    spec, given, device = ops.spec_of(node), Operands(node), lowering.program.device
    kind = NativeAttention if _is_native(lowering) and has_native_decode(spec, dtype_of(node)) else TiledAttention
    extras = {name: value for name, value in node.kwargs.items() if name not in ("start", "count")}
    step, store = decode_first(lowering, node), lowering.store_specs[given.k]
    if spec.latent_size:
        lowering.call(node, TiledLatent(kind, spec, store, device), step, given.q, given.k, **extras)
    else:
        lowering.call(
            node, kind(spec, store, device, lowering.codecs.get(node)), given.q, given.k, given.v, step, **extras
        )


def _append(lowering: Lowering, node: Node) -> None:
    given, kind = Operands(node), NativeAppend if _is_native(lowering) else TorchAppend
    lowering.call(node, kind(StoreSpec.loads(given.spec)), given.stores, given.chunks, lowering.step)


def _unpack_weight(lowering: Lowering, node: Node) -> None:
    """Unfused, the definition would hold all of a weight in float32, which the op itself does not."""
    (as_defined if lowering.fuse else from_python)(lowering, node)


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
        lowering.apply({**_TABLE, **mixers}, self.name)
        lower_projections(lowering, self.builds)
        execute = lowering.finish()
        needs_host = any(ops.waits_for_host(node) and node.target not in ops.MIXERS for node in program.graph.nodes)
        return RecordedDecode(execute, program) if _is_native(lowering) and not needs_host else execute

    def describe(self, attention: Node) -> str:
        return ""
