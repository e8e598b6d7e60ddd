"""Those of our ops whose definitions cannot be exported as they are."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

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
    x: Tensor, codes: Tensor, scales: Tensor, bits: int, experts: Tensor, zeros: Tensor | None
) -> Tensor:
    return routed_linear(x, unpack_weight(codes, scales, bits, x.dtype, zeros), experts)
