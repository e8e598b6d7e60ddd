"""A plain torch module in nanoGPT's style, with hooks through which tests mutate its attention."""

import math

import torch
from torch import nn

from tests.tiny_models import VOCAB


def future(length):
    return torch.arange(length) > torch.arange(length)[:, None]


class Attention(nn.Module):
    def __init__(self, hooks):
        super().__init__()
        self.qkv, self.out, self.hooks = nn.Linear(32, 96), nn.Linear(32, 32), hooks

    def forward(self, x):
        batch, length, width = x.shape
        x = self.hooks.get("before", lambda x: x)(x)
        q, k, v = (t.view(batch, length, 4, 8).transpose(1, 2) for t in self.qkv(3 * x).split(width, dim=2))
        scores = self.hooks.get("scores", lambda s: s)((q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1))))
        scores = scores.masked_fill(self.hooks.get("hidden", future)(length), -math.inf)
        weights = self.hooks.get("softmax", lambda s: s.softmax(-1))(scores)
        return self.out((weights @ v).transpose(1, 2).contiguous().view(batch, length, width))


class PlainGPT(nn.Module):
    def __init__(self, positions=None, last_only=False, mlp=None, **hooks):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCAB, 32), positions and nn.Embedding(positions, 32)
        self.attention, self.mlp = Attention(hooks), mlp() if mlp else nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5))
        self.head, self.last_only = nn.Linear(32, VOCAB), last_only
        self.eval()

    def forward(self, idx):
        x = self.tokens(idx)
        if self.positions:
            assert idx.shape[1] <= self.positions.num_embeddings
            x = x + self.positions(torch.arange(idx.shape[1]))
        x = x + self.attention(x)
        x = x + self.mlp(x)
        return (self.head(x[:, [-1], :]), None) if self.last_only else self.head(x)
