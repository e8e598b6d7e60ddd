"""Chooses tokens on a card, for all rows at once. Given the same noise, they are those that `Sampler` would choose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from attnrewrite.backends.pages import Numbers
from attnrewrite.engine.requests import Logprob
from attnrewrite.engine.sampling import BLOCK, Sampler, Scores
from attnrewrite.support.devices import to_device


def samples_on(device: torch.device) -> bool:
    """A CPU is quicker a row at a time, and Gaudi would compile these ops for every shape."""
    return device.type == "cuda"


class Row(NamedTuple):
    """All that decides one token, beside its logits."""

    sampler: Sampler
    noise: Scores | None = None
    """None if it is greedy."""
    repetition: tuple[Numbers, float] | None = None
    """Distinct tokens, and their penalty."""
    bias: tuple[Numbers, Scores] | None = None
    """Distinct tokens, and what is added to each."""
    allowed: NDArray[np.bool_] | None = None
    alternatives: int | None = None
    """If log-probabilities are wanted: of how many of the likeliest tokens."""


class Choice(NamedTuple):
    token: int
    peak: float
    """The highest score. The token counts only if that is finite."""
    logprob: Logprob | None


class SampledRows:
    """Making one only queues the work. `read` is the one wait for the card."""

    def __init__(self, logits: Tensor, rows: Sequence[Row]) -> None:
        self._rows = rows
        scores = _adjusted(logits.to(torch.float32, copy=True), rows)
        peaks, self.tokens = scores.max(-1)
        if drawn := [index for index, row in enumerate(rows) if row.noise is not None]:
            places, own = to_device(drawn, logits.device), [rows[index] for index in drawn]
            weights = weights_of(scores.sub_(peaks[:, None])[places], [row.sampler for row in own])
            self.tokens[places] = _draw(weights, _column([row.noise for row in own], logits))
        self._results = [x.to("cpu", non_blocking=True) for x in (self.tokens, peaks, *self._logprobs(logits))]
        self._copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def read(self) -> list[Choice]:
        if self._copied is not None:
            self._copied.synchronize()
        tokens, peaks, *logprobs = (x.tolist() for x in self._results)
        reports, choices = zip(*logprobs, strict=True), []
        for token, peak, row in zip(tokens, peaks, self._rows, strict=True):
            logprob = None
            if row.alternatives is not None:
                own, values, likeliest = next(reports)
                logprob = Logprob(token, own, list(zip(likeliest, values, strict=True))[: row.alternatives])
            choices.append(Choice(token, peak, logprob))
        return choices

    def _logprobs(self, logits: Tensor) -> list[Tensor]:
        wanted = {index: row.alternatives for index, row in enumerate(self._rows) if row.alternatives is not None}
        if not wanted:
            return []
        places = to_device(list(wanted), logits.device)
        table = logits[places].float().log_softmax(-1)
        own = table.gather(1, self.tokens[places, None])[:, 0]
        return [own, *table.topk(min(max(wanted.values()), table.shape[1]))]


def _column(values: Any, like: Tensor) -> Tensor:
    return to_device(np.array(values, np.float32).reshape(len(values), -1), like.device)


def _adjusted(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """In the order of a `Chooser`: the repetition penalty, the biases and the schema."""
    flat = scores.view(-1)
    if listed := _listed([row.repetition for row in rows], scores):
        places, penalties = listed
        seen = flat[places]
        flat.index_copy_(0, places, torch.where(seen < 0, seen * penalties, seen / penalties))
    if listed := _listed([row.bias for row in rows], scores):
        flat.index_add_(0, *listed)
    if masks := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}:
        places, allowed = (to_device(np.array(list(x)), scores.device) for x in (masks, masks.values()))
        scores.index_copy_(0, places, scores[places].masked_fill_(~allowed, -torch.inf))
    return scores


def _listed(rows: Sequence[tuple[Numbers, Any] | None], scores: Tensor) -> tuple[Tensor, Tensor] | None:
    """The places of all rows' tokens among the flat scores, and the number for each."""
    if not (given := [(index, *own) for index, own in enumerate(rows) if own is not None]):
        return None
    places = np.concatenate([tokens + index * scores.shape[1] for index, tokens, _ in given])
    numbers = np.concatenate([np.full(len(tokens), own, np.float32) for _, tokens, own in given])
    return to_device(places, scores.device), to_device(numbers, scores.device)


def weights_of(shifted: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """As `Sampler.weights`, in place, from scores whose highest is 0."""
    size = shifted.shape[1]
    temperature, top_p, least = _column([(x.temperature, x.top_p, x.min_p) for x in samplers], shifted).split(1, 1)
    weights, counts = shifted.div_(temperature).exp_(), [min(x.top_k or size, size) for x in samplers]
    if min(counts) < size or any(x.top_p < 1 for x in samplers):
        falling = weights.sort(descending=True).values
        last = falling.gather(1, to_device(counts, weights.device)[:, None] - 1)
        totals = (falling * (falling >= last)).cumsum(1, dtype=torch.float64)
        inside = (totals[:, :-1] < top_p * totals[:, -1:]).sum(1, keepdim=True)
        least = least.maximum(last).maximum(falling.gather(1, inside) * (top_p < 1))
    return weights.mul_(weights >= least)


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    """The two races of `sampling.py`. A row of NaN gives some token, and no index past the end."""
    blocks = pad(weights, (0, -weights.shape[1] % BLOCK)).view(len(weights), -1, BLOCK)
    block = (blocks.sum(2) / noise[:, :-BLOCK]).argmax(1)
    inside = blocks[torch.arange(len(blocks), device=block.device), block] / noise[:, -BLOCK:]
    return (block * BLOCK + inside.argmax(1)).clamp(max=weights.shape[1] - 1)
