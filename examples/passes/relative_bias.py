"""A learned relative bias: each head adds its own number for each distance between a query and a key.

attnrewrite generate MODEL --passes examples/passes/relative_bias.py --prompt "Hello"
"""

import torch

from attnrewrite.passes import ScoreMod

HEADS, DISTANCES = 128, 64

# Random numbers stand in for trained ones, which you would load here. A model with fewer heads reads the first rows.
bias = 0.2 * torch.randn(HEADS, DISTANCES, generator=torch.Generator().manual_seed(0))


def relative_bias(score, b, h, q, k):
    return score + bias[h, (q - k).clamp(max=DISTANCES - 1)]


passes = [ScoreMod(relative_bias)]
