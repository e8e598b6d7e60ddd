"""Chooses a token from one row of scores, in float32 on the host, and reports the model's own log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnrewrite.engine.requests import Logprob
from attnrewrite.errors import Error

Scores = NDArray[np.float32]

LEAST_TEMPERATURE = 1e-5
"""Below this, decoding is greedy."""
BLOCK = 256
_FLOORS = (1e-2, 1e-4, 1e-6, 0.0)
"""How far below the likeliest token top_p looks, in turn. Only what lies above a floor is sorted."""
_ROWS = 32
"""Of log-probabilities at a time, so that a chunk of a prompt needs no second copy of its logits."""


def check_peak(peak: float) -> None:
    """Of a row's scores. A NaN counts as the highest."""
    if peak == -math.inf:
        raise Error("no token may come next: the schema and the generation settings rule out every one")
    if not math.isfinite(peak):
        raise _not_numbers()


def check_logprob(logprob: float) -> None:
    if math.isnan(logprob):
        raise _not_numbers()


def _not_numbers() -> Error:
    return Error("the model's logits are NaN or infinite for this request. In float16, try bfloat16 or float32.")


@dataclass(frozen=True)
class Sampler:
    """The filters apply in transformers' order: top_k, top_p, min_p. Tokens that tie are kept or dropped together."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < LEAST_TEMPERATURE or self.top_k == 1 or self.top_p == 0

    def choose(self, scores: Scores, random: np.random.Generator) -> int:
        best = int(scores.argmax())
        check_peak(float(scores[best]))
        return best if self.is_greedy else _draw(self.weights(scores), noise_for(len(scores), random))

    def weights(self, scores: Scores) -> Scores:
        """In proportion to each token's chance. The likeliest has 1, so every filter keeps it."""
        with np.errstate(over="ignore", under="ignore"):
            weights: Scores = np.exp((scores - scores.max()) / np.float32(self.temperature))
        least, kept = 0.0, weights
        if 0 < self.top_k < len(weights):
            least = float(np.partition(weights, -self.top_k)[-self.top_k])
            kept = weights[weights >= least]
        if self.top_p < 1:
            least = _least_in_nucleus(kept, self.top_p)
        if least := max(least, self.min_p):
            weights *= weights >= least
        return weights


def _least_in_nucleus(weights: Scores, share: float) -> float:
    wanted = share * float(weights.sum())
    for floor in _FLOORS:
        above = weights[weights > floor]
        if above.sum() >= wanted:
            break
    falling = np.sort(above)[::-1]
    return float(falling[np.searchsorted(falling.cumsum(dtype=np.float64)[:-1], wanted)])


def noise_for(vocabulary: int, random: np.random.Generator) -> Scores:
    """For the races of one draw. The host makes it, so a seed means the same on every device."""
    return random.standard_exponential(-(-vocabulary // BLOCK) + BLOCK).astype(np.float32)


def _draw(weights: Scores, noise: Scores) -> int:
    """A race among blocks of tokens, then one inside the winning block.

    A request's logits move in their last bits with its neighbours in the batch. That hardly ever changes who wins a
    race, whereas it would shift a cumulative sum past many unlikely tokens. Two short races need little noise.
    """
    first = BLOCK * _race(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), noise)
    return first + _race(weights[first : first + BLOCK], noise[-BLOCK:])


def _race(weights: Scores, noise: Scores) -> int:
    return int((weights / noise[: len(weights)]).argmax())


def logprobs_of(logits: Tensor, tokens: Sequence[int], alternatives: int) -> Iterator[Logprob]:
    """`logits` is [tokens, vocabulary], and each row is what the model said before that token."""
    for first in range(0, len(tokens), _ROWS):
        some = tokens[first : first + _ROWS]
        table = logits[first : first + len(some)].float().log_softmax(-1)
        own = table.gather(1, torch.tensor(some, device=table.device)[:, None])[:, 0]
        values, likeliest = table.topk(min(alternatives, table.shape[1]))
        for token, logprob, ids, scores in zip(some, own.tolist(), likeliest.tolist(), values.tolist(), strict=True):
            check_logprob(logprob)
            yield Logprob(token, logprob, list(zip(ids, scores, strict=True)))
