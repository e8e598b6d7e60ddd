"""Decoding that its caller drives, a token at a time. transformers' `generate` cannot pause."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpans
from attnrewrite.hf.settings import logits_processors, reading_settings

if TYPE_CHECKING:
    from attnrewrite.generation.generator import Generator

_COUNT_TOKENS = (
    transformers.ExponentialDecayLengthPenalty,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
)
"""These read how many tokens there are, and never the tokens."""
_HISTORY = 1024


class Decoding:
    """Chooses each token after `prompt` as `generate` does under `config`. `given` are the caller's processors."""

    def __init__(
        self, model: "Generator", config: Any, prompt: Tensor, mask: Tensor | None, image_spans: ImageSpans, given: Any
    ) -> None:
        self._model, self._samples = model, config.do_sample
        self._history, self._length = prompt.to(model.device), prompt.shape[1]
        self._prompt_length = self._length
        self._unfed = self._history, mask, image_spans
        self._finished = torch.zeros(len(prompt), dtype=torch.bool, device=model.device)
        self._padding = None
        """For each row, the number of columns before its first real token."""
        if mask is not None:
            self._padding = (mask[:, -self._length :] != 0).int().argmax(1, keepdim=True).to(model.device)
        self._given = list(given or [])
        self._processors = logits_processors(model, config, self._history, self._given)

    def tokens(self, cache: Cache, most: int | None, ends: Tensor) -> Iterator[Tensor]:
        start = self._length
        while (most is None or self._length - start < most) and not (ends.numel() and self._finished.all()):
            # In one statement, so that no interrupt comes between a step's success and the delivery of its token.
            yield cache._all_or_nothing(lambda: self._step(cache, ends))

    def _step(self, cache: Cache, ends: Tensor) -> Tensor:
        ids, mask, image_spans = self._unfed
        scores = self._model(ids, mask, cache=cache, logits_to_keep=1, _image_spans=image_spans).logits[:, -1].float()
        if self._length == self._prompt_length:
            cache.evict()
        self._history = self._history[:, -_HISTORY:]
        for processor in self._processors:
            with nullcontext() if any(processor is given for given in self._given) else reading_settings():
                scores = processor(self._seen_by(processor), scores)
        token: Tensor = (
            self._model._agreed(torch.multinomial(scores.softmax(-1), 1)[:, 0]) if self._samples else scores.argmax(-1)
        )
        if ends.numel():
            token = torch.where(self._finished, self._history[:, -1], token)  # A finished row repeats its end token.
            self._finished = torch.isin(token, ends)
        self._unfed = token[:, None], None, ()
        self._history = torch.cat([self._history, token[:, None]], 1)
        self._length += 1
        return token.clone()

    def _seen_by(self, processor: Any) -> Tensor:
        history, latest = self._history, self._history[:, -1:]
        if type(processor) in _COUNT_TOKENS:
            return latest.expand(-1, self._length)
        if type(processor) is RepetitionPenaltyLogitsProcessor and self._padding is not None:
            # Padding earns no penalty. A token that comes twice is penalised once, so the latest can stand in for it.
            columns = torch.arange(self._length - history.shape[1], self._length, device=history.device)
            return history.where(columns >= self._padding, latest)
        return history
