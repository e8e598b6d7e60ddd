"""Products with packed weights, and with experts. Rows are sorted by expert on the device, so nothing waits for it."""

import math
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.triton.generate import load, render
from attnrewrite.backends.triton.target import Target
from attnrewrite.ir.codecs import FP8


class TritonProduct:
    def __init__(self, target: Target, bits: int = 0) -> None:
        """`bits` is 0 for a weight that is not packed."""
        self.target = target
        self.bits = bits
        self.kernel: Any = None

    def __call__(self, step: Step, x: Tensor, weight: Tensor, experts: Tensor | None = None, **parts: Tensor) -> Tensor:
        """`parts` may hold Scales, Zeros and Bias."""
        rows, outputs = math.prod(x.shape[:-1]), weight.shape[-2]
        # A row whose expert is -1 is in no tile.
        allocate = x.new_empty if experts is None else x.new_zeros
        out = allocate((*x.shape[:-1], outputs), dtype=self.target.output_dtype(x.dtype))
        pointers = {"X": x.contiguous(), "Weight": weight.view(torch.uint8) if weight.dtype == FP8 else weight}
        pointers |= {name: part.contiguous() for name, part in parts.items()} | {"Out": out}
        if self.kernel is None:
            self.kernel = load(self._source(x, weight, pointers)).product
        tiles = self.target.product_tiles(rows if experts is None else -(-rows // len(weight)), x.dtype)
        count = -(-rows // tiles.pairs)
        if experts is not None:
            pointers |= _sorted(step, experts, len(weight))
            count = min(count + len(weight), rows)
        self.kernel[(count, -(-outputs // tiles.keys))](
            **pointers,
            rows=rows,
            BLOCK_M=tiles.pairs,
            BLOCK_N=tiles.keys,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=255,
        )
        return out.to(x.dtype)

    def _source(self, x: Tensor, weight: Tensor, pointers: dict[str, Tensor]) -> str:
        inputs, experts = x.shape[-1], len(weight) if weight.dim() == 3 else 0
        group = inputs // pointers["Scales"].shape[-1] if self.bits else inputs
        depth = 32 if x.dtype == torch.float32 and not self.target.interpreted else 128 if self.bits else 64
        return render(
            "product",
            pointers=list(pointers),
            inputs=inputs,
            outputs=weight.shape[-2],
            strides=weight.stride(),
            experts=experts,
            expert_block=1 << max(experts - 1, 1).bit_length(),
            bits=self.bits,
            fp8=weight.dtype == FP8,
            group=group,
            depth=depth,
            run=depth if group == inputs else math.gcd(group, depth),
            dot_dtype=self.target.dot_dtype(x.dtype),
            native_fp8=self.target.native_fp8,
        )


def _sorted(step: Step, experts: Tensor, count: int) -> dict[str, Tensor]:
    """The products of one block share their choices, and so the sort."""
    latest, found = step.memo.get(_sorted, (None, {}))
    if latest is not experts:
        chosen, order = experts.long().sort()
        found = {"Order": order, "Bounds": torch.searchsorted(chosen, torch.arange(count + 1, device=order.device))}
        step.memo[_sorted] = experts, found
    return found  # type: ignore[no-any-return]
