"""Routed experts: one matmul for each expert that some token chose."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    chosen, order = experts.sort()
    used, counts = chosen.unique_consecutive(return_counts=True)
    groups = zip(used.tolist(), x[order].split(counts.tolist()), strict=True)
    products = [
        linear(rows, weight[expert]) if expert >= 0 else x.new_zeros(len(rows), weight.shape[1])
        for expert, rows in groups
    ]
    return x.new_empty(len(x), weight.shape[1]).index_copy_(0, order, torch.cat(products))
