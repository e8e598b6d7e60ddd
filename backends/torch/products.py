"""Products with weights through linear.cpp, which reads them as they are stored, wide or packed."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.kernels import Kernel
from attnrewrite.backends.torch.sources import build, definitions, read

MOST_AT_ONCE = 3
"""Of weights that share an input."""
_BLOCK = 32
"""The inputs that dots.cpp rounds with one scale."""
_SOURCES = ("widening.cpp", "dots.cpp", "weights.cpp", "rounded.cpp")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Matrix(NamedTuple):
    stored: Tensor
    """A weight [outputs, inputs], or its codes. With experts, a stack of those."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None


def is_native_dtype(dtype: torch.dtype) -> bool:
    return dtype in _FLOATS


def can_read(x: Tensor, matrix: Matrix, bits: int) -> bool:
    """`bits` is 0 for a wide weight."""
    (stored, bias, scales, _), inputs = matrix, x.shape[-1]
    if x.dtype not in _FLOATS or not (x.numel() and stored.numel()) or stored.shape[-1] * 8 != inputs * (bits or 8):
        return False
    if not all(part.is_contiguous() for part in matrix if part is not None):
        return False
    if bias is not None and (bias.shape, bias.dtype) != (stored.shape[-2:-1], x.dtype):
        return False
    if scales is None:
        return stored.dtype == x.dtype
    return scales.dtype in _FLOATS and inputs // scales.shape[-1] % _BLOCK == 0


def native_products(x: Tensor, matrices: Sequence[Matrix], bits: int, experts: Tensor | None = None) -> list[Tensor]:
    """For matrices of one format, each of which `can_read`."""
    (*leading, inputs), first = x.shape, matrices[0]
    groups = 1 if first.scales is None else first.scales.shape[-1]
    scale_dtype = torch.float32 if first.scales is None else first.scales.dtype
    kernel = product_kernel(x.dtype, first.stored.dtype, scale_dtype, bits, inputs // groups if groups > 1 else 0)
    x = x.contiguous()
    results = [x.new_empty((*leading, matrix.stored.shape[-2])) for matrix in matrices]
    described: list[Any] = []
    for matrix, out in zip(matrices, results, strict=True):
        stored, bias, scales, zeros = (x if part is None else part for part in matrix)  # An absent one is not read.
        described += stored, scales, zeros, bias, out, out.shape[-1], int(zeros is not x), int(bias is not x)
    described += described[: len(described) // len(matrices)] * (MOST_AT_ONCE - len(matrices))
    routing = (x, 0) if experts is None else (experts.long().contiguous(), len(first.stored))
    kernel(x, *routing, math.prod(leading), inputs, len(matrices), torch.get_num_threads(), *described)
    return results


@cache
def product_kernel(value: torch.dtype, stored: torch.dtype, scale: torch.dtype, bits: int, group: int) -> Kernel:
    types = {"Value": value, "Stored": stored, "Scale": scale}
    before = definitions(types, {"int64_t BITS": bits, "int64_t GROUP": group}), read(*_SOURCES)
    return build("linear.cpp", "\n".join(before))
