"""The Triton backend: one generated kernel for each attention spec, so a feature that is off costs nothing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.decoding import decode_first
from attnrewrite.backends.lowering import COMMON, Lowering, Table, later
from attnrewrite.backends.mixers import mixer_table
from attnrewrite.backends.table import EVERY_ATTENTION, Lowers
from attnrewrite.backends.torch.rows import TorchAppend
from attnrewrite.backends.triton.operands import append_call, attention_call
from attnrewrite.backends.triton.products import TritonProduct
from attnrewrite.backends.triton.replay import CudaGraphs, replayed_rows
from attnrewrite.backends.triton.target import Target
from attnrewrite.backends.triton.tuning import LONGEST_SHORT_ROW
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Integers, ScaledFp8
from attnrewrite.ir.nodes import Operands, arguments
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import StoreSpec

_NATIVE_CODECS = ScaledFp8, Integers


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, target: Target) -> None:
        self.target = target

    def lower(self, program: Program, fuse: bool) -> Executable:
        execute = Lowering(program, fuse).apply(self._table(), self.name).apply(COMMON, self.name).finish()
        on_card = program.device.type == "cuda" and not self.target.interpreted
        # The host chooses which states a mixer reads, and a CUDA graph would keep that choice.
        needs_host = program.mixers or any(map(ops.waits_for_host, program.graph.nodes))
        execute = CudaGraphs(execute, program.device) if on_card and not needs_host else execute
        return OnItsCard(execute, program.device) if on_card else execute

    def why_unfused(self, device: torch.device) -> str | None:
        return None if self.target.runs_assembly else "Triton's interpreter sets the pace"

    def decode_sizes(self, most_rows: int) -> list[list[int]]:
        """One row among empty ones, which needs few pages and gives the same graph."""
        return [[1] + [0] * (rows - 1) for rows in sorted(set(map(replayed_rows, range(1, most_rows + 1))))]

    def width_class(self, width: int) -> int:
        """One token, a short row, or a wide one."""
        return min(width, 2) + (width > LONGEST_SHORT_ROW)

    def _table(self) -> Table:
        return {
            # The kernels take over the rope and quantize that feed them, so the common ops wait for a second round.
            **{op: Lowers(later, entry.honours) for op, entry in COMMON.items()},
            **mixer_table(),
            ops.attention: Lowers(self._attention, EVERY_ATTENTION, _NATIVE_CODECS),
            ops.append: Lowers(self._append),
            ops.routed_linear: Lowers(self._routed_linear),
            **dict.fromkeys(ops.PACKED_PRODUCTS, Lowers(self._packed_product, "zeros bias")),
        }

    def _attention(self, lowering: Lowering, node: Node) -> None:
        step = decode_first(lowering, node)
        launcher, pointers = attention_call(lowering, node, self.target)
        lowering.call(node, launcher, step, **pointers)

    def _append(self, lowering: Lowering, node: Node) -> None:
        if call := append_call(lowering, node, self.target):
            lowering.call(node, call[0], lowering.step, **call[1])
        else:
            given = Operands(node)
            lowering.call(node, TorchAppend(StoreSpec.loads(given.spec)), given.stores, given.chunks, lowering.step)

    def _routed_linear(self, lowering: Lowering, node: Node) -> None:
        lowering.call(node, TritonProduct(self.target), lowering.step, *node.args)

    def _packed_product(self, lowering: Lowering, node: Node) -> None:
        given = arguments(node)
        parts = {name.title(): given[name] for name in ("scales", "zeros", "bias") if given.get(name)}
        operands = given["x"], given["codes"], given.get("experts")
        lowering.call(node, TritonProduct(self.target, given["bits"]), lowering.step, *operands, **parts)

    def describe(self, attention: Node) -> str:
        if self.target.interpreted:
            return "interpreted"
        has_fp8 = isinstance(ops.stored(Operands(attention).k).codec, ScaledFp8)
        emulated = has_fp8 and not self.target.native_fp8
        return f"sm_{self.target.capability}" + (", FP8 decoded by bit shifts" if emulated else "")

    def source(self, program: Program, layer: int) -> str:
        lowering = Lowering(program)
        program = lowering.program
        attentions = [node for node in program.attentions() if ops.spec_of(node).layer == layer]
        stores = {part for node in attentions for x in node.all_input_nodes for part in ops.stored(x).parts}
        appends = [node for node in program.calls(ops.append) if not stores.isdisjoint(Operands(node).stores)]
        lowering.read_natively(_NATIVE_CODECS)
        for node in attentions:
            decode_first(lowering, node)
        calls: list[Any] = [*filter(None, (append_call(lowering, node, self.target) for node in appends))]
        return "\n\n".join(x.source for x, _ in calls + [attention_call(lowering, x, self.target) for x in attentions])


@dataclass
class OnItsCard:
    """Triton launches on the current device, wherever the tensors are."""

    execute: Executable
    device: torch.device

    def __call__(self, *given: Any) -> Tensor:
        with torch.cuda.device(self.device):
            return self.execute(*given)
