"""Routed experts: one matmul for each expert that some token chose."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.backends.torch.linear import Route

_FEW_ROWS = 16
"""Up to here an expert's weight is read for so few tokens that the memory sets the pace."""


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor, for_few: Route = linear) -> Tensor:
    def product(rows: Tensor, expert: int) -> Tensor:
        if expert < 0:
            return x.new_zeros(len(rows), weight.shape[1])
        return (for_few if len(rows) <= _FEW_ROWS else linear)(rows, weight[expert], None)

    if 0 < len(x) <= _FEW_ROWS and len(set(listed := experts.tolist())) == len(x):  # As one token's choices are.
        return torch.cat(list(map(product, x.split(1), listed)))
    chosen, order = experts.sort()
    used, counts = chosen.unique_consecutive(return_counts=True)
    products = list(map(product, x[order].split(counts.tolist()), used.tolist()))
    return x.new_empty(len(x), weight.shape[1]).index_copy_(0, order, torch.cat(products))
