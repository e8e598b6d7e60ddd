"""FP8 through Habana's operators, each of which multiplies by the scale it is given."""

import torch
from torch import Tensor

from attnrewrite.backends.dense.attention import Arithmetic, absmax_scale
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.ir.codecs import FP8


def quantize(x: Tensor, scale: Tensor | None = None) -> Tensor:
    """Only a single scale goes into the operator."""
    if scale is not None and scale.numel() > 1:
        x, scale = x.float() / scale, None
    factor = None if scale is None else scale.view(1).reciprocal()
    narrow: Tensor = torch.ops.hpu.cast_to_fp8_v2(x, factor, False, False, FP8)[0]
    return narrow


def widen(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The real values that `x` stands for."""
    if x.dtype == FP8 and (scale is None or scale.numel() == 1):
        wide: Tensor = torch.ops.hpu.cast_from_fp8(x, None if scale is None else scale.view(1), dtype)
        return wide
    if scale is None:
        return x
    return ((widen(x, None, torch.float32) if x.dtype == FP8 else x.float()) * scale).to(dtype)


def narrow(x: Tensor) -> Tensor:
    """A store that the plan keeps wide holds FP8 values all the same, if its matmul takes FP8."""
    return x if x.dtype == FP8 else quantize(x)


class HpuArithmetic(Arithmetic):
    quantize = staticmethod(quantize)
    widen = staticmethod(widen)

    def __init__(self, bridge: Bridge, device: torch.device) -> None:
        self.bridge = bridge
        self.device = device
        self.fp8_max = bridge.fp8_max

    def fp8_matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        product: Tensor = torch.ops.hpu.fp8_gemm_v2(a, False, narrow(b), transpose_b, None, torch.float32)
        return product


def linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, largest: float, terms: int) -> Tensor:
    """With an FP8 weight, which the operator multiplies only by FP8.

    So `x` becomes a sum of `terms` FP8 tensors, each of which holds four more bits of it. They go in as further rows,
    and the weight is read once.
    """
    rest, narrow, factors = x.reshape(-1, x.shape[-1]).float(), [], []
    for term in range(terms):
        factors.append(absmax_scale(rest, largest))
        narrow.append(quantize(rest, factors[-1]))
        rest = rest - widen(narrow[-1], factors[-1], torch.float32) if term + 1 < terms else rest
    operands = torch.cat(narrow), False, codes, True, None, torch.float32, torch.cat(factors), scales.view(-1)
    out: Tensor = torch.ops.hpu.fp8_gemm_v2(*operands).view(terms, *x.shape[:-1], -1).sum(0)
    return (out if bias is None else out + bias).to(x.dtype)


def round_to_fp8(x: Tensor, largest: float) -> Tensor:
    scale = absmax_scale(x, largest)
    return widen(quantize(x, scale), scale, x.dtype)
