"""Under `fuse` on a CPU, C++ ranks, chooses and gathers keys, so that a decode step can be recorded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from attnrewrite.backends.base import Step, no_faults
from attnrewrite.backends.choosing import ChoosingKernels, places
from attnrewrite.backends.choosing.gather import Gather, GatherSpec, ListedKeys, TorchGather
from attnrewrite.backends.choosing.ranking import Choose, SlotCopier, entries_of
from attnrewrite.backends.inductor import CompiledRegion
from attnrewrite.backends.kernels import Kernel
from attnrewrite.backends.source import listed_keys
from attnrewrite.backends.torch.native import NativeAttention, softmax_definitions, write_slots
from attnrewrite.backends.torch.printer import CppPrinter
from attnrewrite.backends.torch.sources import build, definitions, read
from attnrewrite.ir.choosing import FUNCTIONS
from attnrewrite.ir.codecs import Integers
from attnrewrite.ir.nodes import TOKENS, aten


class NativeCopier(SlotCopier):
    def take(self, step: Step, store: Tensor, slots: Tensor) -> Tensor:
        _, heads, total, size = store.shape
        out = torch.empty(1, heads, len(slots), size, dtype=store.dtype, device="cpu")
        build("take.cpp")(store, out, slots, len(slots), heads, total, size * store.itemsize)
        return out

    def put(self, step: Step, store: Tensor, slots: Tensor, chunk: Tensor) -> None:
        write_slots(store, chunk, slots)


class NativeChoose(Choose):
    _region: CompiledRegion | None = None

    def __call__(
        self, step: Step, q: Tensor, summaries: Tensor, constants: Sequence[Tensor], weights: Tensor | None = None
    ) -> Tensor | None:
        spec, _ = self.spec, self._best_pages
        if step.width > 1 or not spec.function:
            return super().__call__(step, q, summaries, constants, weights)
        slots = step.derive(places.entries, spec.group, spec.width // summaries.shape[3])[0]
        shape = 1, spec.choosers, q.shape[2], min(spec.keep, slots.shape[1]) + 1
        chosen = torch.empty(shape, dtype=torch.int64, device="cpu")
        for token, row in enumerate(row for row, count in enumerate(step.counts) if count):
            given = q[0, :, token : token + 1], summaries, slots[row], *constants
            self._region = self._region or _REGIONS.setdefault(self._key(given), self._fused_rank(given))
            self._keep_best(step, self._region.run(*given)[0], slice(token, token + 1), chosen)
        return chosen

    @cached_property
    def _best_pages(self) -> Kernel:
        """It is asked for at the first step, so that no long context has to wait for it later."""
        return build("best_pages.cpp", read("widening.cpp"))

    def _keep_best(self, step: Step, ranks: Tensor, own: slice, chosen: Tensor) -> None:
        spec, faults = self.spec, step.derive(no_faults)
        self._best_pages(
            *(ranks.float().contiguous(), chosen, step.derive(places.token_places), faults, *ranks.shape, own.start),
            *(chosen.shape[2], spec.page, int(spec.ranks_own), chosen.shape[3] - 1, spec.first, spec.last),
            *(spec.layer + 1 if spec.function else 0, torch.get_num_threads()),
        )

    def _key(self, given: Sequence[Tensor]) -> Any:
        q, store, _, *constants = given
        return self.spec.function, store.shape[1::2], store.dtype, *((x.shape, x.dtype) for x in (q, *constants))

    def _fused_rank(self, given: Sequence[Tensor]) -> CompiledRegion:
        """For one query. With its products written as sums, the summaries are read where they lie, and not copied."""
        spec = self.spec

        def rank(q: Tensor, store: Tensor, slots: Tensor, *constants: Tensor) -> Tensor:
            entries = entries_of(store, spec.width)[:, slots].repeat_interleave(spec.heads // store.shape[1], 0)
            entries = entries.float() if entries.is_floating_point() else entries
            ranks: Tensor = _ProductsAsSums(FUNCTIONS[spec.function].call).run(q.float(), entries, *constants)
            return ranks.float().contiguous()

        rank.__name__ = spec.function  # The compiled code is kept under the graph's text.
        graph = fx.Graph()
        inputs = [graph.placeholder(f"input_{place}") for place in range(len(given))]
        for node, x, axis in zip(inputs, given, (None, 2, 0, *[None] * len(given)), strict=False):
            shape = [TOKENS if place == axis else size for place, size in enumerate(x.shape)]
            node.meta["val"] = torch.empty(shape, dtype=x.dtype, device="meta")
        graph.output((graph.call_function(rank, tuple(inputs)),))
        return CompiledRegion(fx.GraphModule({}, graph), inputs)


_REGIONS: dict[Any, CompiledRegion] = {}
"""Layers with one function share its compiled code."""


class _ProductsAsSums(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in (aten.bmm.default, aten.mm.default):
            return (args[0].unsqueeze(-2) * args[1].mT.unsqueeze(-3)).sum(-1)
        is_view = target is aten.view.default  # The summaries' strides are no longer those of the trace.
        return super().call_function(aten.reshape.default if is_view else target, args, kwargs)


class NativeGather:
    def __init__(self, reading: GatherSpec) -> None:
        self.reading = reading
        printer = CppPrinter()
        self.struct = printer.struct("Listed", listed_keys(reading.variant))
        self.constants = printer.constants()
        self.kernels: dict[int, Kernel] = {}
        """By the number of heads that read the same keys."""

    def __call__(self, step: Step, q: Tensor, keys: ListedKeys) -> tuple[Tensor, Tensor]:
        spec, tokens, threads = self.reading.spec, q.shape[2], torch.get_num_threads()
        lists, runs = keys.lists(spec.kv_heads), keys.slots.shape[1]
        if (group := spec.heads // lists) not in self.kernels:
            self.kernels[group] = build("gather.cpp", self._definitions(group, keys))
        splits = -(-threads // (lists * tokens))
        out = torch.empty(splits, tokens, spec.heads, spec.value_size, dtype=torch.float32, device="cpu")
        totals = torch.empty(out.shape[:3], dtype=torch.float32, device="cpu")
        choosers, _, listed = (0, 0, -(-runs * self.reading.run // self.reading.page))
        if keys.chosen is not None:
            choosers, _, listed = keys.chosen.shape
        k_scale, v_scale = keys.k[-1], keys.v[-1]
        self.kernels[group](
            *(q.contiguous(), keys.k[0], keys.v[0], k_scale, v_scale, *self.constants),
            *(step.derive(places.token_places), keys.slots, keys.positions.contiguous()),
            *(q if keys.chosen is None else keys.chosen.contiguous(), out, totals, tokens, lists, spec.kv_heads),
            *(keys.k[0].shape[2], runs, keys.slots.numel() * (len(keys.positions) > 1), choosers, listed, splits),
            *(int(k_scale.numel() > spec.kv_heads), int(v_scale.numel() > spec.kv_heads), threads),
        )
        return out, totals

    def _definitions(self, group: int, keys: ListedKeys) -> str:
        reading = self.reading
        spec = replace(reading.spec, heads=group, kv_heads=1, exact=0)
        bits = reading.codec.bits if isinstance(reading.codec, Integers) else 0
        dtypes = reading.dtype, keys.k[0].dtype, keys.v[0].dtype
        scaled = len(keys.k) > 1, len(keys.v) > 1
        own = definitions({}, {"int64_t RUN": reading.run, "int64_t CHOSEN": reading.page})
        return own + softmax_definitions(spec, [self.struct], bits, dtypes, scaled, reading.is_latent, reading.pieces)


def _gather(reading: GatherSpec) -> Gather:
    return NativeGather(reading) if NativeAttention.computes(reading.spec, reading.dtype) else TorchGather(reading)


NATIVE = ChoosingKernels(_gather, NativeChoose, NativeCopier())
