"""RoPE's angles at any position, for a device that has no float64 or is slow in it."""

import math

import torch
from torch import Tensor

_BASE, _DIGITS = 1024, 3
"""Enough for every position below FULL."""


def angle_tables(frequencies: Tensor) -> Tensor:
    """The angle of each value of each digit of a position, reduced on the host, as float32 [digits, base, size]."""
    positions = torch.arange(_BASE, device="cpu") * _BASE ** torch.arange(_DIGITS, device="cpu")[:, None]
    return (torch.remainder(positions[..., None] * frequencies.cpu().double() + math.pi, math.tau) - math.pi).float()


def angles(positions: Tensor, tables: Tensor) -> Tensor:
    parts = [tables[digit].index_select(0, positions // _BASE**digit % _BASE) for digit in range(_DIGITS)]
    return torch.stack(parts).sum(0)
