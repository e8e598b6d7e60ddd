"""The backend for Intel Gaudi. It has been checked against a stand-in for Habana's API, and not run on a card."""

from contextlib import AbstractContextManager
from threading import Lock
from typing import Any

from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.eager import Compiled
from attnrewrite.backends.hpu.lazy import Home, Replayed
from attnrewrite.backends.hpu.lowering import lower_ops, why_unfused
from attnrewrite.backends.hpu.shapes import StaticShapes, padded_width
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.tracing_lock import TRACING


class HpuBackend(Backend):
    name = "hpu"
    compiles_store_shapes = True

    def __init__(self, bridge: Bridge) -> None:
        self.bridge, self.fp8_max = bridge, bridge.fp8_max
        # A model's graphs for ids and for embeddings work on the same caches.
        self.homes: dict[Any, Home] = {}
        # In eager mode any step may be compiled by Dynamo.
        self.lock: AbstractContextManager[Any] = Lock() if bridge.lazy else TRACING

    def lower(self, program: Program, fuse: bool) -> Executable:
        if self.bridge.lazy and program.calls(ops.all_reduce) and not self.bridge.captures_collectives:
            raise BackendUnavailable(
                "parallel.tensor puts collectives in HPU graphs. "
                "Set PT_HPU_ENABLE_LAZY_COLLECTIVES=true before Python starts, or PT_HPU_LAZY_MODE=0."
            )
        # Gaudi's compiler fuses the whole step in either mode, so `fuse` has nothing to add.
        graph = lower_ops(program, self.bridge).finish(fuse=False)
        mode = Replayed(graph, self.bridge, self.homes) if self.bridge.lazy else Compiled(graph)
        return StaticShapes(mode, [store.spec for store in program.stores for _ in store.parts], self.lock)

    def describe(self, attention: Node) -> str:
        if reasons := why_unfused(attention):
            return f"matmul and softmax for {' and '.join(reasons)}"
        return "fp8_fused_sdpa" if ops.spec_of(attention).fp8_scores else "FusedSDPA"

    def padded_width(self, width: int, chunk: int) -> int:
        return padded_width(width, chunk)

    def width_class(self, width: int) -> int:
        return width
