"""Routed experts: one matmul for each expert that some token chose."""

from collections.abc import Callable

import torch
from torch import Tensor

_FEW_ROWS = 16


def by_expert(x: Tensor, experts: Tensor, outputs: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """`multiply` gets the rows of one expert, and its number."""

    def product(rows: Tensor, expert: int) -> Tensor:
        return x.new_zeros(len(rows), outputs) if expert < 0 else multiply(rows, expert)

    if not len(x):
        return x.new_zeros(0, outputs)
    if len(x) <= _FEW_ROWS and len(set(listed := experts.tolist())) == len(x):  # As one token's choices are.
        return torch.cat(list(map(product, x.split(1), listed)))
    chosen, order = experts.sort()
    used, counts = chosen.unique_consecutive(return_counts=True)
    products = list(map(product, x[order].split(counts.tolist()), used.tolist()))
    return x.new_empty(len(x), outputs).index_copy_(0, order, torch.cat(products))
