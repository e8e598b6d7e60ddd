"""Routed experts in shapes that do not depend on the routing."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    chosen = experts[:, None]
    if x.shape[0] < weight.shape[0]:  # Fetching a matrix for each row reads less than visiting every expert.
        products = weight.index_select(0, experts.clamp(min=0)) @ x[:, :, None]
        return torch.where(chosen >= 0, products[:, :, 0], 0)
    out = x.new_zeros(x.shape[0], weight.shape[1])
    for expert in range(weight.shape[0]):
        out = torch.where(chosen == expert, linear(x, weight[expert]), out)
    return out
