"""Products with packed weights in torch's own ops, for any device. They unpack a slab at a time."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.ir.packed import Packed

_CPU_SLAB, _ACCELERATOR_SLAB = 2**19, 2**26
"""In weights. On a CPU a slab stays in the processor's caches, and elsewhere each launch costs time."""


def slab_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    height = max((_CPU_SLAB if x.is_cpu else _ACCELERATOR_SLAB) // weight.inputs, 64)
    slabs = (slice(first, first + height) for first in range(0, len(weight.codes), height))
    parts = [linear(x, weight.part(slab).unpacked(x.dtype), None if bias is None else bias[slab]) for slab in slabs]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
