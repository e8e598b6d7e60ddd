"""Products with packed weights in torch's own ops, for any device. They unpack a slab at a time."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.ir.packed import Packed


def slab_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    slabs = weight.slabs(least=64)
    parts = [linear(x, weight.part(slab).unpacked(x.dtype), None if bias is None else bias[slab]) for slab in slabs]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
