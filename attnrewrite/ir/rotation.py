"""The Hadamard rotation under which a codec may store vectors. Saved caches hold such vectors, so it may not change."""

import math
from functools import reduce

import torch
from torch import Tensor

_WIDEST = 128


def block_of(size: int) -> int:
    """How many channels of a vector are rotated together."""
    return math.gcd(size, _WIDEST)


def hadamard(block: int, undoes: bool) -> Tensor:
    """Hadamard's, with the signs of the Rudin-Shapiro sequence on its rows, so that a constant vector spreads too."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")
    matrix = reduce(torch.kron, [pair] * (block.bit_length() - 1), pair[:1, :1])
    signs = torch.tensor([(-1) ** (row & row >> 1).bit_count() for row in range(block)], device="cpu")
    shrinks_by: int = 2 ** (block.bit_length() // 2)
    return matrix * signs[:, None] * (shrinks_by / block if undoes else 1 / shrinks_by)


def rotated(x: Tensor, back: bool = False, are_queries: bool = False) -> Tensor:
    """Vectors as attention has them under a rotation, or from there back to the model's."""
    matrix = hadamard(block := block_of(x.shape[-1]), back != are_queries).to(x)
    return (torch.unflatten(x, -1, (-1, block)) @ (matrix.T if back else matrix)).flatten(-2)
