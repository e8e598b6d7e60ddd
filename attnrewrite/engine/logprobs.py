"""The log-probabilities that the model itself gives to tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attnrewrite.engine.requests import Logprob
from attnrewrite.engine.sampling import not_numbers

_ROWS = 32
"""At a time, so that a chunk of a prompt needs no second copy of its logits."""


def logprobs_of(logits: Tensor, tokens: Sequence[int], alternatives: int) -> Iterator[Logprob]:
    """`logits` is [tokens, vocabulary], and each row is what the model said before that token."""
    for first in range(0, len(tokens), _ROWS):
        some = tokens[first : first + _ROWS]
        table = logits[first : first + len(some)].float().log_softmax(-1)
        own = table.gather(1, torch.tensor(some, device=table.device)[:, None])[:, 0]
        if own.isnan().any():
            raise not_numbers()
        values, likeliest = table.topk(min(alternatives, table.shape[1]))
        for token, logprob, ids, scores in zip(some, own.tolist(), likeliest.tolist(), values.tolist(), strict=True):
            yield Logprob(token, logprob, list(zip(ids, scores, strict=True)))
