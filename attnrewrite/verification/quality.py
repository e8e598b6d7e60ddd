"""How far one set of logits is from another."""

from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Quality:
    kl: float
    """Mean KL divergence from the original's prediction, in nats."""
    agreement: float
    """The share of tokens with the same first choice."""
    perplexity: float
    original_perplexity: float


def divergences(expected: Tensor, got: Tensor) -> Tensor:
    """KL(expected || got) for each token of logits [tokens, vocabulary]. A NaN on either side gives NaN."""
    pieces = zip(expected.split(_ROWS_AT_ONCE), got.split(_ROWS_AT_ONCE), strict=True)
    logs = ((p.cpu().double().log_softmax(-1), q.cpu().double().log_softmax(-1)) for p, q in pieces)
    return torch.cat([torch.where(p == -torch.inf, 0, p.exp() * (p - q)).sum(-1) for p, q in logs]).clamp(min=0)


def perplexity(logits: Tensor, ids: Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1].float(), ids[1:].to(logits.device)).exp())


def compare(original: Tensor, planned: Tensor, ids: Tensor) -> Quality:
    """Logits [tokens, vocabulary] for the tokens `ids`."""
    agreement = float((original.argmax(-1) == planned.argmax(-1)).float().mean())
    kl = float(divergences(original, planned).mean())
    return Quality(kl, agreement, perplexity(planned, ids), perplexity(original, ids))
