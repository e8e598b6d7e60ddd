"""Attention over a latent. One kernel reads it as it is, and for long rows the usual one reads its expansion."""

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.decoding import side_by_side
from attnrewrite.backends.latent import Chosen, Given, RaggedLatent
from attnrewrite.backends.pages import StepTable, gather, spread
from attnrewrite.backends.triton.launch import POINTERS, Side, TritonAttention
from attnrewrite.backends.triton.target import Target
from attnrewrite.backends.triton.tuning import LONGEST_SHORT_ROW
from attnrewrite.ir import latent
from attnrewrite.ir.specs import PAGE, AttentionSpec, Retention
from attnrewrite.support.devices import to_device

_MOST_EXPANDED_BYTES = 2**30
"""A long context is expanded a few heads at a time, to stay within this."""


class TritonLatent(RaggedLatent):
    longest_always_absorbed = LONGEST_SHORT_ROW

    def __init__(
        self,
        spec: AttentionSpec,
        store: Retention,
        extras: list[str],
        dtype: torch.dtype,
        target: Target,
        device: torch.device,
    ) -> None:
        """`extras` holds SinkQ and SinkLogits, if the kernels take them."""
        self.spec = spec
        self.store = store
        sides = Side(spec.shared_size), Side(spec.latent_size)
        self.absorbing = TritonAttention(
            spec.absorbed, store, *sides, None, ["Q", "K", *extras], dtype, target, device, form="absorbed"
        )
        sides = Side(spec.key_size), Side(spec.value_size)
        self.expanding = TritonAttention(
            spec, store, *sides, None, ["Q", "K", "V", *extras], dtype, target, device, form="some heads"
        )
        self.source = f"{self.absorbing.source}\n\n{self.expanding.source}"

    def _absorbed(self, step: Step, given: Given, rows: Chosen | None) -> Tensor:
        kernel, out = self.absorbing, self.absorbing.new_output(given["q"], step)
        arguments = kernel.arguments(step, {POINTERS[name]: x for name, x in given.items() if name != "v"})
        kernel.launch(step, True, arguments, out, np.ones(len(step.counts), np.bool_) if rows is None else rows)
        return kernel.packed(out)

    def _expanded(self, step: Step, given: Given, weights: tuple[Tensor, Tensor], rows: Chosen) -> Tensor:
        spec, kernel, latents, out = self.spec, self.expanding, given["k"], self.expanding.new_output(given["q"], step)
        if (key := (_compacted, self.store, rows.tobytes())) not in step.memo:
            step.memo[key] = _compacted(step.tables[self.store], rows)
        slots, pages = step.memo[key]
        held = gather(latents, slots)
        deferred = step.deferred(latents) if step.tables[self.store].has_deferred else None
        arguments = kernel.arguments(step, {POINTERS[name]: x for name, x in given.items()})
        arguments |= {"Pages": pages, "slots": len(slots)}

        head_bytes = (len(slots) + len(out)) * (2 * spec.key_size + spec.value_size) * latents.itemsize
        at_once = max(_MOST_EXPANDED_BYTES // head_bytes, 1)
        for first in range(0, spec.kv_heads, at_once):
            some = [weight[first : first + at_once] for weight in weights]
            arguments |= {"lowest_head": first * spec.group, "heads": len(some[0]) * spec.group}
            kernel.launch(step, False, arguments | self._heads(held, deferred, *some), out, rows)
        return kernel.packed(out)

    def _heads(
        self, held: Tensor, deferred: Tensor | None, key_weight: Tensor, value_weight: Tensor
    ) -> dict[str, Tensor]:
        """The kernel's stores for the heads of these weights. In a ring, new tokens may be in the chunk alone."""
        k, v = latent.expand(held, key_weight, value_weight, self.spec)
        if not self.expanding.deferrable:
            return {"K": k, "V": v}
        new_k, new_v = (k, v) if deferred is None else latent.expand(deferred, key_weight, value_weight, self.spec)
        return {"K": k, "V": v, "KChunk": new_k, "VChunk": new_v}


def _compacted(table: StepTable, rows: Chosen) -> tuple[Tensor, Tensor]:
    """The slots of these rows, in whole pages, and the page table of a copy that holds just those."""
    used = np.where(rows, np.add(table.starts, table.counts).clip(max=table.capacity), 0)
    firsts, sizes = side_by_side(used)
    row, own = spread(np.zeros_like(sizes), sizes)
    slots = table.place(row, np.minimum(own, used[row] - 1))  # A row's last page may be a short one.
    pages = firsts[:, None] + PAGE * np.arange(table.firsts.shape[1])
    return to_device(slots, table.device), to_device(pages, table.device)
