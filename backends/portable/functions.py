"""Those of our ops whose definitions cannot be exported as they are."""

import math

import torch
from torch import Tensor


def angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    # As a tensor, since the ONNX exporter rounds Python numbers to float32.
    tau = torch.tensor([math.tau], dtype=torch.float64)
    turned = positions.double()[:, None] * frequencies
    return (turned - (turned / tau).floor() * tau).float()


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Each expert takes the tokens that the router sends it when the graph runs, however many they are."""
    routed = [(experts == expert).nonzero()[:, 0] for expert in range(weight.shape[0])]
    products = [x.index_select(0, own) @ weight[expert].T for expert, own in enumerate(routed)]
    return x.new_zeros(x.shape[0], weight.shape[1]).index_put((torch.cat(routed),), torch.cat(products))
