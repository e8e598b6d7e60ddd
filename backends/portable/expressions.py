"""Spells the ops of mask and score expressions so that they keep torch's values in ONNX."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attnrewrite.expr.expressions import Expr
from attnrewrite.expr.formula import IN_TORCH, Formula, Functions


def portable_formula(root: Expr, dtype: torch.dtype) -> Formula:
    return Formula(root, torch.device("cpu"), dtype, _IN_ONNX)


def _in_float64(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A logarithm often picks a table's entry, where a runtime's error in the last bit would pick another."""
    return lambda x: function(x.double()).to(x.dtype)


def _log2(x: Tensor) -> Tensor:
    """ONNX has only the natural logarithm, and the quotient can miss a power of two."""
    # As a tensor, since the ONNX exporter rounds Python numbers to float32.
    near = x.log() / torch.tensor(math.log(2), dtype=torch.float64)
    whole = near.round()
    return torch.where(whole.exp2() == x, whole, near)


def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of `1 + x`, which would lose a small `x`."""
    total = 1 + x
    return torch.where((total == 1) | (total == math.inf), x, total.log() * (x / (total - 1)))


def _sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's own gives 0 for a small result, whose logarithm is then -inf."""
    return (1 + (-x).exp()).reciprocal()


_IN_ONNX: Functions = {
    **IN_TORCH,
    "log": _in_float64(torch.log),
    "log2": _in_float64(_log2),
    "log1p": _in_float64(_log1p),
    "sigmoid": _sigmoid,
}
