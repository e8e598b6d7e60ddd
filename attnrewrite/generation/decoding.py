"""Decoding that its caller drives, a token at a time. transformers' `generate` cannot pause."""

from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor
from transformers.generation import GenerationMode

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpans
from attnrewrite.errors import InputError
from attnrewrite.hf.settings import reading_settings

if TYPE_CHECKING:
    from attnrewrite.generation.generator import Generator

_COUNT_TOKENS = (
    transformers.ExponentialDecayLengthPenalty,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
)
"""These read how many tokens there are, and never the tokens."""
_OTHER_SEARCHES = ("num_beams", "penalty_alpha", "dola_layers", "constraints", "force_words_ids")


def check_one_sequence(config: Any) -> None:
    """Raises unless the settings ask for one sequence a row, greedy or sampled."""
    plain = config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    if not plain or config.num_return_sequences > 1:
        names = (*_OTHER_SEARCHES, "num_return_sequences", "prompt_lookup_num_tokens")
        named = ", ".join(name for name in names if getattr(config, name, None) not in (None, 1))
        raise InputError(
            f"a stream decodes one sequence a row, greedily or by sampling, so it does not take {named}. "
            "Remove that from the arguments or the model's generation_config.json, or call generate in Python."
        )


class Decoding:
    """Continues `prompt` on `cache`, choosing each token as `generate` does under `config`.

    The first `cached` columns of the prompt are in the cache already. With `memory`, logits processors see only that
    many of the latest tokens.
    """

    def __init__(
        self,
        model: "Generator",
        config: Any,
        prompt: Tensor,
        cache: Cache,
        *,
        mask: Tensor | None = None,
        cached: int = 0,
        processors: Any = None,
        memory: int | None = None,
        image_spans: ImageSpans = (),
    ) -> None:
        self.model = model
        self.cache = cache
        self.samples = config.do_sample
        self.memory = memory
        self.history = prompt.to(model.device)
        self.length = prompt.shape[1]
        self.unfed = self.history[:, cached:]
        self.mask = mask
        self.image_spans = image_spans
        self.padding = None
        """For each row, the number of columns before its first real token."""
        if mask is not None:
            self.padding = (mask[:, -self.length :] != 0).int().argmax(1, keepdim=True).to(model.device)
        self.given = LogitsProcessorList(processors or [])
        with reading_settings():
            model._prepare_special_tokens(config, True, device=model.device)
            self.processors = model._get_logits_processor(
                config, self.length, self.history, None, self.given, str(model.device), {}
            )

    def choose(self) -> Tensor:
        """Feeds what the cache lacks, in one call, and returns the next token of each row."""
        result = self.model(self.unfed, self.mask, cache=self.cache, logits_to_keep=1, _image_spans=self.image_spans)
        scores: Tensor = result.logits[:, -1].float()
        if self.memory:
            self.history = self.history[:, -self.memory :]
        for processor in self.processors:
            if any(processor is given for given in self.given):
                scores = processor(self._seen_by(processor), scores)
            else:
                with reading_settings():
                    scores = processor(self._seen_by(processor), scores)
        if self.samples:
            return self.model._agreed(torch.multinomial(scores.softmax(-1), 1)[:, 0])
        return scores.argmax(-1)

    def append(self, token: Tensor) -> None:
        """Goes on with these tokens. The next `choose` feeds them."""
        self.unfed = token[:, None]
        self.mask = None
        self.image_spans = ()
        self.history = torch.cat([self.history, self.unfed], 1)
        self.length += 1

    def _seen_by(self, processor: Any) -> Tensor:
        history, latest = self.history, self.history[:, -1:]
        if type(processor) in _COUNT_TOKENS:
            return latest.expand(-1, self.length)
        if type(processor) is RepetitionPenaltyLogitsProcessor and self.padding is not None:
            # Padding earns no penalty. A token that comes twice is penalised once, so the latest can stand in for it.
            columns = torch.arange(self.length - history.shape[1], self.length, device=history.device)
            return history.where(columns >= self.padding, latest)
        return history
