"""A model that is refused, and then accepted through the rule in custom_rule.py."""

import torch
from custom_rule import softmax_by_hand
from torch import Tensor, nn

import attnrewrite


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        scores = (q @ k.mT).masked_fill(future, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (weights / weights.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2)


model = nn.Sequential(nn.Embedding(100, 32), Attention(), nn.Linear(32, 100))
try:
    attnrewrite.compile(model)
except attnrewrite.UnsupportedModel as refusal:
    print(f"Refused: {refusal}\n")

fast = attnrewrite.compile(model, rules=[softmax_by_hand])
ids = torch.randint(100, (1, 50))
torch.testing.assert_close(fast(ids).logits, model(ids))
print(f"Accepted: {fast.report}")
