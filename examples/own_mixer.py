"""A model with a recurrence that the catalogue does not know, and the entry that explains it.

python examples/own_mixer.py
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, scaled_dot_product_attention

import attnrewrite
from attnrewrite.patterns import mixer, scan

VOCABULARY, HEADS, SIZE = 100, 2, 8
WIDTH = HEADS * SIZE


def retention(queries: Tensor, keys: Tensor, values: Tensor, gates: Tensor) -> Tensor:
    """The model's own code. Its tensors are [batch, tokens, heads, size], and `gates` has no last axis."""
    state, results = torch.zeros(len(keys), HEADS, SIZE, SIZE), []
    for q, k, v, gate in zip(queries.unbind(1), keys.unbind(1), values.unbind(1), gates.unbind(1), strict=True):
        state = gate.sigmoid()[..., None, None] * state + k[..., None] * v[..., None, :]
        results.append((q[..., None] * state).sum(-2))
    return torch.stack(results, 1)


class Hybrid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.to_mixer = nn.Linear(WIDTH, 3 * WIDTH)
        self.to_gates = nn.Linear(WIDTH, HEADS)
        self.to_attention = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embedding(input_ids)
        q, k, v = self.to_mixer(x).unflatten(-1, (3, HEADS, SIZE)).unbind(2)
        x = x + retention(q, k, v, self.to_gates(x) + 2).flatten(2)
        q, k, v = self.to_attention(x).unflatten(-1, (3, HEADS, SIZE)).transpose(1, 3).unbind(2)
        return self.head(x + scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


@mixer(gates=(1, 4))
def gated_retention(queries: Tensor, keys: Tensor, values: Tensor, gates: Tensor) -> Tensor:
    return scan(queries, keys, values, logsigmoid(gates))


if __name__ == "__main__":
    model, ids = Hybrid().eval(), torch.randint(VOCABULARY, (1, 40))
    fast = attnrewrite.compile(model, rules=[gated_retention])
    print(fast.report)
    cache = fast.new_cache()
    logits = torch.cat([fast(chunk, cache=cache).logits for chunk in ids.split(13, 1)], 1)
    print(f"largest difference from the original: {(logits - model(ids)).abs().max():.0e}")
