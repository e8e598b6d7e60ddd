"""The Triton backend: one generated kernel for each attention spec, so a feature that is off costs nothing."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.base import Backend, Executable
from attnrewrite.backends.choosing import ChoosingKernels, with_choosing
from attnrewrite.backends.choosing.ranking import BatchedChoose
from attnrewrite.backends.lowering import COMMON, EVERY_ATTENTION, Lowering, Lowers, Table, later
from attnrewrite.backends.mixers import mixer_table
from attnrewrite.backends.triton.copier import TritonCopier
from attnrewrite.backends.triton.gather import TritonGather
from attnrewrite.backends.triton.operands import lower_append, lower_attention
from attnrewrite.backends.triton.products import TritonProduct
from attnrewrite.backends.triton.replay import CudaGraphs, replayed_rows
from attnrewrite.backends.triton.target import FEW_ROWS, Target
from attnrewrite.backends.triton.tuning import LONGEST_SHORT_ROW
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Integers, ScaledFp8
from attnrewrite.ir.nodes import Operands, arguments, operand
from attnrewrite.ir.program import Program

_NATIVE_CODECS = ScaledFp8, Integers


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, target: Target) -> None:
        self.target, self.copier = target, TritonCopier(target)

    def lower(self, program: Program, fuse: bool) -> Executable:
        execute = (
            Lowering(program, fuse).apply(self._table(program.device), self.name).apply(COMMON, self.name).finish()
        )
        if not self._is_on_card(program):
            return execute
        if self._can_replay(program):
            execute = CudaGraphs(execute, program.device, self.copier, self.replays_drafts(program))
        return OnItsCard(execute, program.device)

    def replays_drafts(self, program: Program) -> bool:
        """Mixers and choices of keys have shapes of their own for each number of drafts."""
        chooses = any(ops.spec_of(node).chooses for node in program.attentions())
        return self._can_replay(program) and not (program.mixers or chooses)

    def _is_on_card(self, program: Program) -> bool:
        return program.device.type == "cuda" and not self.target.interpreted

    def _can_replay(self, program: Program) -> bool:
        """A capture cannot allocate without torch's caching allocator, which a sanitizer's run turns off."""
        has_allocator = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
        return self._is_on_card(program) and has_allocator and not any(map(ops.waits_for_host, program.graph.nodes))

    def why_unfused(self, device: torch.device) -> str | None:
        return None if self.target.runs_assembly else "Triton's interpreter sets the pace"

    def decode_sizes(self, most_rows: int) -> list[list[int]]:
        """One row among empty ones, which needs few pages and gives the same graph."""
        return [[1] + [0] * (rows - 1) for rows in sorted(set(map(replayed_rows, range(1, most_rows + 1))))]

    def width_class(self, width: int) -> int:
        """One token, a short row, or a wide one, whose products have tiles for few rows or for many."""
        return min(width, 2) + (width > LONGEST_SHORT_ROW) + (width > FEW_ROWS)

    def _table(self, device: torch.device) -> Table:
        table: Table = {
            # The kernels take over the rope and quantize that feed them, so the common ops wait for a second round.
            **{op: Lowers(later, entry.honours) for op, entry in COMMON.items()},
            **mixer_table(),
            ops.attention: Lowers(partial(lower_attention, self.target), EVERY_ATTENTION, _NATIVE_CODECS),
            ops.append: Lowers(partial(lower_append, self.target)),
            **dict.fromkeys((ops.routed_linear, *ops.PACKED_PRODUCTS), Lowers(self._product, "zeros bias")),
        }
        gather, choose = partial(TritonGather, self.target, device), partial(BatchedChoose, self.copier)
        return with_choosing(table, ChoosingKernels(gather, choose, self.copier))

    def _product(self, lowering: Lowering, node: Node) -> None:
        given = arguments(node)
        product = TritonProduct(self.target, given.get("bits", 0))
        parts = {name.title(): given[name] for name in ("scales", "zeros", "bias") if given.get(name)}
        lowering.call(node, product, lowering.step, given["x"], operand(node, 1), given.get("experts"), **parts)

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
        for node in appends + attentions:
            self._table(program.device)[node.target].lower(lowering, node)
        called: list[Any] = [node.target for node in sorted(lowering.from_python)]
        return "\n\n".join(function.source for function in called if hasattr(function, "source"))


@dataclass
class OnItsCard:
    """Triton launches on the current device, wherever the tensors are."""

    execute: Executable
    device: torch.device

    def __call__(self, *given: Any) -> Tensor:
        with torch.cuda.device(self.device):
            return self.execute(*given)
