"""The checkpoint's generation settings, as they apply to one request."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria, UnbatchedClassifierFreeGuidanceLogitsProcessor

from attnrewrite.engine.requests import Request
from attnrewrite.engine.sampling import Sampler
from attnrewrite.errors import InputError
from attnrewrite.hf.endings import Ending, reply_ending
from attnrewrite.hf.settings import check_one_sequence, check_sizes, logits_processors, reading_settings
from attnrewrite.hf.text import Message, message
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.support.limits import MOST_TEMPERATURE, check_number

Processor = Callable[[Tensor, Tensor], Tensor]
"""As in transformers: from the tokens [1, length] and their scores [1, vocabulary] to new scores."""

_USUAL_LENGTH = 4096
_ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "prompt_lookup_num_tokens": None}
_NOT_IN_A_BATCH = {"guidance_scale": 1, "max_time": None}
_ANY_TALK = (message("user", "Hello"),)
_RARE_SAMPLERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "watermarking_config": None}
"""With the value that turns each off. If one is on, transformers does all the filtering, in its own order."""


class Settings:
    """Read once, so that a checkpoint that cannot be followed is refused before any request.

    A turn of a chat ends with what the tokenizer's chat template, or else `template`, writes after a reply to `talk`.
    """

    def __init__(
        self, model: CompiledModel, tokenizer: Any, talk: Sequence[Message] = _ANY_TALK, template: str | None = None
    ) -> None:
        self._model, self.tokenizer = model, tokenizer
        runner = parts_of(model).runner
        self.unusable = [*range(runner.id_count, runner.vocabulary)]
        """The tokens that are never chosen, since the model could not read them."""
        if runner.padding_id is not None:
            self.unusable.append(runner.padding_id)
        own = model.generation_config
        with reading_settings():
            self._config = config = model._prepare_generation_config(None, **_ONE_SEQUENCE)[0]
            check_sizes(lambda name: getattr(config, name, None), 1, 1)
            check_one_sequence(config)
        if config.token_healing:
            raise InputError(
                "the model's generation_config.json sets token_healing, which would strip the prompt of its "
                "special tokens. Remove it there."
            )
        self.max_time: float | None = config.max_time
        self.usual_length: int = own.max_new_tokens or _USUAL_LENGTH
        self._has_rare_sampler = bool(self._turned_on(_RARE_SAMPLERS))
        # transformers' own default of top_k = 50 is no part of the checkpoint, and clients do not expect it.
        with reading_settings():
            self._sampler = Sampler(
                check_number("temperature", config.temperature, 0, MOST_TEMPERATURE) if config.do_sample else 0.0,
                max(int(own.top_k or 0), 0),
                check_number("top_p", min(config.top_p, 1), 0, 1),
                check_number("min_p", config.min_p or 0, 0, 1),
            )
        self._endings = {
            continues: self._within_logits(reply_ending(config, tokenizer, () if continues else talk, template))
            for continues in (True, False)
        }
        with reading_settings():
            stops = self._endings[True].stop_strings
            self._stop_strings = StopStringCriteria(tokenizer, stops) if stops else None
        self._try_processors()

    def check_for_a_batch(self) -> None:
        if names := ", ".join(self._turned_on(_NOT_IN_A_BATCH)):
            raise InputError(
                f"the engine cannot honour {names}, which the model's generation_config.json sets. Remove it there."
            )

    def ending(self, request: Request) -> Ending:
        ending, reading = self._endings[request.continues_text], request.reading
        ending = replace(ending, tokens=[*ending.tokens, *(reading.ends if reading else ())])
        if request.schema is not None or (reading and reading.grammar and not reading.strict):
            ending = Ending(ending.tokens, [], "", "")  # JSON may hold any text, and ends by itself.
        elif request.ignore_eos:
            ending = Ending([], [], "", "")
        return self._within_logits(replace(ending, tokens=[*ending.tokens, *request.stop_tokens]))

    @property
    def reply_ends(self) -> list[int]:
        return self._endings[False].tokens

    def ends_in_stop_string(self, tokens: list[int]) -> bool:
        """By transformers' rule for the checkpoint's stop strings, which also sees special tokens and the prompt."""
        criteria = self._stop_strings
        return criteria is not None and bool(criteria(torch.tensor([tokens[-criteria.maximum_token_len :]]), None))

    def choosing(
        self, request: Request, prompt: Tensor, max_tokens: int, own: list[Processor]
    ) -> tuple[list[Processor], Sampler]:
        """What changes the scores, with `own` after the checkpoint's, and what then chooses among them."""
        given = {name: value for name in asdict(self._sampler) if (value := getattr(request, name)) is not None}
        sampler = replace(self._sampler, **given)
        config, length = copy.copy(self._config), prompt.shape[1]
        config.do_sample = self._has_rare_sampler and not sampler.is_greedy
        if config.do_sample:
            vars(config).update(asdict(sampler))
            sampler = Sampler(temperature=1.0)
        if request.repetition_penalty is not None:
            config.repetition_penalty = request.repetition_penalty
        config.eos_token_id = self._endings[request.continues_text].tokens or None
        config.pad_token_id = 0  # Nothing is padded, and transformers would warn of its absence.
        config.max_length = length + max_tokens
        if config.min_new_tokens is not None:
            config.min_length = length + config.min_new_tokens
        processors = logits_processors(self._model, config, prompt, own)
        return [*map(self._for_the_host, processors)], sampler

    def _turned_on(self, off: dict[str, Any]) -> list[str]:
        return [name for name in off if getattr(self._config, name, None) not in (None, off[name])]

    def _for_the_host(self, processor: Processor) -> Processor:
        """Guidance runs the model, and so needs its tensors on the model's device."""
        if not isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor):
            return processor
        device = self._model.device
        return lambda tokens, scores: processor(tokens.to(device), scores.to(device)).cpu()

    def _within_logits(self, ending: Ending) -> Ending:
        """A tokenizer may know more tokens than its model."""
        return replace(ending, tokens=[token for token in ending.tokens if 0 <= token < self._model._vocabulary])

    def _try_processors(self) -> None:
        """Some check their settings only when they first run."""
        prompt = torch.zeros(1, 1, dtype=torch.long)
        for processor in self.choosing(Request([0]), prompt, 1, [])[0]:
            with reading_settings():
                processor(prompt, torch.zeros(1, self._model._vocabulary))
