"""Weights [..., outputs, inputs] in 8 or 4 bits.

The inputs of each output form equal *groups*, and each group has a scale. An integer code stands for
`(code - zero) * scale`. Without `zeros`, the zero is the middle code. With 4 bits, a byte holds an even input in its
low bits and the next in its high, as in ONNX Runtime and compressed-tensors. An FP8 code stands for `code * scale`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.ir import reference
from attnrewrite.ir.codecs import FP8, SMALLEST_SCALE

_SCALE_DTYPE = torch.bfloat16
"""It cannot overflow, and its rounding costs little, since the codes are chosen for the rounded scale."""
_CPU_SLAB, _ACCELERATOR_SLAB = 2**19, 2**26
"""In weights. On a CPU a slab stays in the processor's caches, and elsewhere each launch costs time."""


class Packed(NamedTuple):
    codes: Tensor
    scales: Tensor
    bits: int
    zeros: Tensor | None = None

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[-1]

    def part(self, index: int | slice | Tensor) -> "Packed":
        """Along the first axis."""
        return Packed(
            self.codes[index], self.scales[index], self.bits, None if self.zeros is None else self.zeros[index]
        )

    def slabs(self, least: int = 1) -> Iterator[slice]:
        """Parts of the first axis that are small enough to hold as floats."""
        weights = _CPU_SLAB if self.codes.is_cpu else _ACCELERATOR_SLAB
        height = max(weights // (math.prod(self.codes.shape[1:-1]) * self.inputs), least)
        return (slice(first, first + height) for first in range(0, len(self.codes), height))

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return unpack_weight(self.codes, self.scales, self.bits, dtype, self.zeros)


def unpack_weight(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype, zeros: Tensor | None = None) -> Tensor:
    """The weight that codes stand for."""
    single = codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    groups = torch.unflatten(single.float(), -1, (scales.shape[-1], -1))
    if codes.dtype != FP8:
        groups -= 2 ** (bits - 1) if zeros is None else zeros.float()[..., None]
    groups *= scales.float()[..., None]
    return groups.flatten(-2).to(dtype)


def unpack_in_slabs(
    codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype, zeros: Tensor | None = None
) -> Tensor:
    """`unpack_weight`, with little memory beside its result."""
    packed = Packed(codes, scales, bits, zeros)
    weight = codes.new_empty(*codes.shape[:-1], packed.inputs, dtype=dtype)
    for slab in packed.slabs():
        weight[slab] = packed.part(slab).unpacked(dtype)
    return weight


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bits: int, zeros: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    return linear(x, unpack_weight(codes, scales, bits, x.dtype, zeros), bias)


def packed_routed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bits: int, experts: Tensor, zeros: Tensor | None = None
) -> Tensor:
    return reference.routed_linear(x, unpack_weight(codes, scales, bits, x.dtype, zeros), experts)


def round_to_fp8(x: Tensor) -> Tensor:
    """`x` as FP8 holds it, with a scale for each token."""
    return reference.through_fp8(x).to(x.dtype)


@torch.no_grad()
def pack_weight(weight: Tensor, bits: int, group: int, fp8_max: float | None = None) -> Packed:
    """Rounds a few outputs at a time, so that it needs little memory beside its result."""
    *leading, inputs = weight.shape
    codes = weight.new_empty(*leading, inputs * bits // 8, dtype=FP8 if fp8_max else torch.uint8)
    scales = weight.new_empty(*leading, inputs // group, dtype=torch.float32 if fp8_max else _SCALE_DTYPE)
    packed = Packed(codes, scales, bits, torch.empty_like(scales, dtype=torch.uint8) if bits == 4 else None)
    if not weight.is_meta:
        _fill(packed, weight, fp8_max)
    return packed


def _fill(packed: Packed, weight: Tensor, fp8_max: float | None) -> None:
    if weight.dim() > 2:
        for index, matrix in enumerate(weight):
            _fill(packed.part(index), matrix, fp8_max)
        return
    for slab in packed.slabs():
        into = packed.part(slab)
        groups = weight[slab].float().reshape(*into.scales.shape, -1)
        if into.zeros is None:
            codes, scales = _as_fp8(groups, fp8_max) if fp8_max else _as_int8(groups)
        else:
            codes, scales, zeros = _as_int4(groups)
            into.zeros.copy_(zeros.squeeze(-1))
        into.codes.copy_(codes.flatten(1))
        into.scales.copy_(scales.squeeze(-1))


def _as_fp8(groups: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / largest).clamp(min=SMALLEST_SCALE)
    return (groups / scales).clamp_(-largest, largest), scales


def _as_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _as_stored(groups.abs().amax(-1, keepdim=True) / 127)
    return _nearest(groups, scales, 128).clamp_(0, 255), scales


def _as_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes span each group's range. The scale is then fitted to them by least squares, and they to it."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = _as_stored((high - low) / 15)
    zeros = (-low / scales).round().clamp(0, 15)
    steps = _nearest(groups, scales, zeros).clamp_(0, 15).sub_(zeros)
    scales = _as_stored((steps * groups).sum(-1, keepdim=True) / steps.square().sum(-1, keepdim=True).clamp(min=1))
    codes = _nearest(groups, scales, zeros).clamp_(0, 15)
    return codes[..., ::2] + 16 * codes[..., 1::2], scales, zeros


def _as_stored(scales: Tensor) -> Tensor:
    return scales.clamp(min=SMALLEST_SCALE).to(_SCALE_DTYPE).float()


def _nearest(groups: Tensor, scales: Tensor, zeros: Tensor | int) -> Tensor:
    return (groups / scales).round_().add_(zeros)
