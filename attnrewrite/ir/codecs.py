"""Codecs: the forms in which a store can hold keys and values.

Saved caches hold what these encode, so no built-in one may change without a new format version.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 1e-20
"""Keeps an all-zero vector from dividing by zero."""
RANGE_DTYPE = torch.bfloat16
"""It cannot overflow, and its rounding costs little, since the codes are chosen for the rounded range."""


class Codec:
    """Turns each key or value into a few tensors, its *parts*, and back. Both ways are plain torch code.

    A vector is the last axis. The axes before it may be any, and no vector's result may depend on another's.
    """

    @property
    def name(self) -> str:
        """For reports."""
        return type(self).__name__.lower()

    def encode(self, x: Tensor) -> Sequence[Tensor]:
        """From float32 [..., size] to parts [..., n], each of its own width and dtype."""
        raise NotImplementedError("a codec needs an encode method")

    def decode(self, *parts: Tensor) -> Tensor:
        """The vectors [..., size] that the parts stand for."""
        raise NotImplementedError("a codec needs a decode method")

    @property
    def is_built_in(self) -> bool:
        return type(self) in (ScaledFp8, Integers)


@dataclass(frozen=True)
class ScaledFp8(Codec):
    """FP8 (e4m3) numbers and their scale. A static scale is a constant of the graph, and is not stored."""

    name = "fp8"

    def encode(self, x: Tensor) -> Sequence[Tensor]:
        return quantize(x, scale := absmax_scale(x)), scale

    def decode(self, *parts: Tensor) -> Tensor:
        narrow, scale = parts
        return narrow.float() * scale


def absmax_scale(x: Tensor) -> Tensor:
    """The float32 scale, for each token and head, that maps its largest value to FP8's."""
    return (x.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)


def quantize(x: Tensor, scale: Tensor, clipped: Tensor | None = None) -> Tensor:
    """`x / scale` in FP8, saturating. `clipped` counts the values that did, on the device."""
    scaled = x.float() / scale
    if clipped is not None:
        clipped += (scaled.abs() > FP8_MAX).sum()
    return scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8)


@dataclass(frozen=True)
class Integers(Codec):
    """Codes of 8 or 4 bits, and a *range*, which is a scale and an offset. A code stands for `code * scale + offset`.

    With 4 bits, a byte holds a channel of the vector's first half in its low bits, and the same channel of the second
    half in its high.
    """

    bits: int

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    def encode(self, x: Tensor) -> Sequence[Tensor]:
        most = 2**self.bits - 1
        # The cast comes first, since the Inductor of torch 2.11 drops one that is cast back at once.
        least = x.to(RANGE_DTYPE).amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - least.float()) / most
        ranges = torch.cat([step.clamp(min=SMALLEST_SCALE).to(RANGE_DTYPE), least], -1)
        scale, offset = ranges.float().chunk(2, -1)
        codes = ((x - offset) / scale).round().clamp(0, most)
        if self.bits == 4:
            low, high = codes.chunk(2, -1)
            codes = low + 16 * high
        return codes.to(torch.uint8), ranges

    def decode(self, *parts: Tensor) -> Tensor:
        codes, ranges = parts
        scale, offset = ranges.float().chunk(2, -1)
        codes = codes if self.bits == 8 else torch.cat([codes & 15, codes >> 4], -1)
        return codes.float().mul_(scale).add_(offset)


CODECS: dict[str, Codec] = {codec.name: codec for codec in (ScaledFp8(), Integers(8), Integers(4))}
"""An op cannot take an object, so a graph names its codecs by these keys."""


def key_of(codec: Codec) -> str:
    """The key of a user's codec holds none of the user's text, and is good in this process alone."""
    if codec.is_built_in:
        return codec.name
    return next(key for number in count() if CODECS.setdefault(key := f"own_{number}", codec) is codec)


def encode(x: Tensor, codec: str) -> list[Tensor]:
    """The parts that stand for the vectors of `x` in a store."""
    wide = x.to(torch.float32, copy=not CODECS[codec].is_built_in)  # A user's code may write to it, or return it.
    return [part.contiguous() for part in CODECS[codec].encode(wide)]


def decode(parts: Sequence[Tensor], codec: str) -> Tensor:
    """The float32 vectors that the parts of a store, or of a chunk, stand for."""
    if not CODECS[codec].is_built_in:
        parts = [part.clone() for part in parts]
    return CODECS[codec].decode(*parts).float()
