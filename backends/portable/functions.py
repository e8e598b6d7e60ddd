"""Those of our ops, and of the ops in expressions, that cannot be exported as they are defined."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attnrewrite.expr.expressions import Expr
from attnrewrite.expr.formula import IN_TORCH, Formula, Functions
from attnrewrite.ir.packed import unpack_weight


def angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    # As a tensor, since the ONNX exporter rounds Python numbers to float32.
    tau = torch.tensor([math.tau], dtype=torch.float64)
    turned = positions.double()[:, None] * frequencies
    return (turned - (turned / tau).floor() * tau).float()


def routed(x: Tensor, experts: Tensor, count: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Each expert takes the tokens that the router sends it when the graph runs, however many they are."""
    rows = [(experts == expert).nonzero()[:, 0] for expert in range(count)]
    products = torch.cat([multiply(x.index_select(0, own), expert) for expert, own in enumerate(rows)])
    return x.new_zeros(x.shape[0], products.shape[1]).index_put((torch.cat(rows),), products)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    return routed(x, experts, len(weight), lambda rows, expert: rows @ weight[expert].T)


def packed_routed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bits: int, experts: Tensor, zeros: Tensor | None = None
) -> Tensor:
    return routed_linear(x, unpack_weight(codes, scales, bits, x.dtype, zeros), experts)


def portable_formula(root: Expr, dtype: torch.dtype) -> Formula:
    """A mask or a score function that keeps torch's values in ONNX."""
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
