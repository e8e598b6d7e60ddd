"""Vectors as codes of 8 or 4 bits. Saved caches hold these, so nothing here may change without a new format version.

Each vector has a *range*, which is a scale and an offset. A code stands for `code * scale + offset`. With 4 bits, a
byte holds a channel of the vector's first half in its low bits, and the same channel of the second half in its high.
"""

import torch
from torch import Tensor

RANGE_DTYPE = torch.bfloat16
"""It cannot overflow, and its rounding costs little, since the codes are chosen for the rounded range."""
_SMALLEST_SCALE = 1e-20


def code_range(x: Tensor, bits: int) -> Tensor:
    """[..., 2]: the scale and the offset that spread each vector of `x` over all codes."""
    offset = x.amin(-1, keepdim=True).to(RANGE_DTYPE)
    scale = (x.amax(-1, keepdim=True).float() - offset.float()) / (2**bits - 1)
    return torch.cat([scale.clamp(min=_SMALLEST_SCALE).to(RANGE_DTYPE), offset], -1)


def pack(x: Tensor, ranges: Tensor, bits: int) -> Tensor:
    """The nearest codes, as uint8 [..., size * bits / 8]."""
    scale, offset = ranges.float().chunk(2, -1)
    codes = ((x.float() - offset) / scale).round().clamp(0, 2**bits - 1)
    if bits == 4:
        low, high = codes.chunk(2, -1)
        codes = low + 16 * high
    return codes.to(torch.uint8)


def unpack(packed: Tensor, ranges: Tensor, bits: int) -> Tensor:
    """The float32 vectors that codes stand for."""
    scale, offset = ranges.float().chunk(2, -1)
    codes = packed if bits == 8 else torch.cat([packed & 15, packed >> 4], -1)
    return codes.float().mul_(scale).add_(offset)
