"""A base class that gives a model with our cache transformers' own `generate`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PretrainedConfig, PreTrainedModel
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from attnrewrite.errors import InputError
from attnrewrite.runtime.cache import Cache

CACHE_KEY = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""transformers renamed it between 5.17 and 5.27."""

_STREAM_HISTORY = 1024
_OURS_TO_DECIDE = {
    "cache_implementation": "the plan decides what the cache is",
    "compile_config": "set fuse = true in the plan",
    "prefill_chunk_size": "set buckets.chunk in the plan",
}
_NEEDS_INTERNALS = ("output_attentions", "output_hidden_states", "dola_layers", "assistant_early_exit")
_NOT_IN_A_STREAM = {
    *("max_length", "min_length", "min_new_tokens", "max_time", "stop_strings", "forced_eos_token_id"),
    *("guidance_scale", "exponential_decay_length_penalty", "return_dict_in_generate", "token_healing"),
}


def output(logits: Tensor, cache: Cache | None, loss: Tensor | None) -> Any:
    return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE_KEY: cache})  # type: ignore[arg-type]


def given_cache(cache: Any, past_key_values: Any) -> Cache | None:
    if cache is not None and past_key_values is not None:
        raise InputError("cache and past_key_values are two names for one argument; pass one")
    cache = past_key_values if cache is None else cache
    if cache is not None and not isinstance(cache, Cache):
        raise InputError(f"a compiled model cannot use a {type(cache).__name__}. Make a cache with its new_cache().")
    return cache  # type: ignore[no-any-return]


class Generator(PreTrainedModel, GenerationMixin):
    _supports_sdpa = True
    generation_config: Any

    def __init__(self, model: nn.Module, vocabulary: int) -> None:
        # A copy, since PreTrainedModel writes to its config.
        own = getattr(model, "config", None)
        config = copy.deepcopy(own) if isinstance(own, PretrainedConfig) else PretrainedConfig()
        config._attn_implementation, config._experts_implementation = "sdpa", "eager"
        if not hasattr(config.get_text_config(), "vocab_size"):
            config.vocab_size = vocabulary
        super().__init__(config)
        if isinstance(getattr(model, "generation_config", None), GenerationConfig):
            self.generation_config = copy.deepcopy(model.generation_config)
        # These described the original's cache.
        self.generation_config.cache_implementation, self.generation_config.use_cache = None, True
        self.training = False

    def new_cache(self, batch_size: int = 1) -> Cache:
        raise NotImplementedError

    def _agreed(self, token: Tensor) -> Tensor:
        """The token with which every rank goes on."""
        raise NotImplementedError

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """transformers' `generate`, with its arguments and its results."""
        cache = given_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))

        def option(name: str) -> Any:
            return kwargs.get(name, getattr(generation_config, name, None))

        for name, advice in _OURS_TO_DECIDE.items():
            if option(name) is not None:
                raise InputError(f"generate does not take {name}: {advice}")
        for name in filter(option, _NEEDS_INTERNALS):
            raise InputError(f"generate does not take {name}: a compiled graph gives logits only")
        prompt = next(
            (x for x in (inputs, kwargs.get("inputs_embeds"), kwargs.get("input_ids")) if x is not None), None
        )
        if prompt is not None:
            _check_prompt(prompt, kwargs.get("attention_mask"), cache)
        if cache is None:
            result = super().generate(inputs, generation_config, *args, **kwargs)
            if isinstance(made := getattr(result, CACHE_KEY, None), Cache) and not getattr(
                generation_config, "is_assistant", False
            ):
                made._stop_recording()
            return result
        if option("use_cache") is False:
            raise InputError("generate got both a cache and use_cache=False; drop one")
        with cache._transaction():
            return super().generate(inputs, generation_config, *args, **kwargs, **{CACHE_KEY: cache})

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        *_: Any,
        **__: Any,
    ) -> None:
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        cache = model_kwargs.get(CACHE_KEY)
        _check_padding(model_kwargs.get("attention_mask"))  # transformers may have inferred it from the pad token.
        if cache is None and generation_config.use_cache:
            cache = model_kwargs[CACHE_KEY] = self.new_cache(batch_size * copies)
        elif cache is not None and cache.get_seq_length() and generation_mode == GenerationMode.ASSISTED_GENERATION:
            raise InputError("transformers' assisted decoding feeds the whole prompt again, so it needs an empty cache")
        elif cache is not None and copies > 1 and cache.batch_size == batch_size:
            cache.reorder_cache(torch.arange(batch_size).repeat_interleave(copies))
        if cache is not None and generation_config.is_assistant:
            cache.activate_past_recording()

    def stream(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        cache: Cache | None = None,
        max_new_tokens: int | None = None,
        logits_processor: Any = None,
        **options: Any,
    ) -> Iterator[Tensor]:
        """Yield new tokens, one [batch] tensor a step, in constant time and memory if the plan has a window.

        `input_ids` are appended to `cache`, and each token yielded joins it when the next is asked for. The stream
        ends only at `max_new_tokens` or at an `eos_token_id` given here. `options` are generate's sampling settings;
        logits processors see the last 1,024 tokens.
        """
        _check_prompt(input_ids, attention_mask, None)
        config, unknown = self._prepare_generation_config(None, **options)
        for name in (
            *unknown,
            *(name for name in (*_NOT_IN_A_STREAM, *_OURS_TO_DECIDE, *_NEEDS_INTERNALS) if options.get(name)),
        ):
            raise InputError(f"stream does not take {name}; generate may")
        if (
            config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
            or config.num_return_sequences > 1
        ):
            raise InputError("stream decodes one sequence a row, greedily or by sampling; use generate for the rest")
        config.min_length, config.forced_eos_token_id = 0, None
        self._prepare_special_tokens(config, True, device=self.device)
        history = input_ids.to(self.device)
        processors = self._get_logits_processor(
            config, history.shape[1], history, None, LogitsProcessorList(logits_processor or []), str(self.device), {}
        )
        ends = options.get("eos_token_id")
        ends = torch.as_tensor([] if ends is None else ends, dtype=torch.long, device=self.device)
        cache = self.new_cache(len(history)) if cache is None else cache

        def tokens(history: Tensor) -> Iterator[Tensor]:
            fresh, mask, produced = history, attention_mask, 0
            finished = torch.zeros(len(history), dtype=torch.bool, device=self.device)
            while produced != max_new_tokens and not (ends.numel() and finished.all()):
                history = history[:, -_STREAM_HISTORY:]
                scores = processors(history, self(fresh, mask, cache=cache, logits_to_keep=1).logits[:, -1].float())
                token = (
                    self._agreed(torch.multinomial(scores.softmax(-1), 1)[:, 0])
                    if config.do_sample
                    else scores.argmax(-1)
                )
                if ends.numel():
                    token = torch.where(finished, history[:, -1], token)  # A finished row repeats its end token.
                    finished = torch.isin(token, ends)
                fresh, mask, produced = token[:, None], None, produced + 1
                history = torch.cat([history, fresh], 1)
                yield token.clone()

        return tokens(history)


def _check_padding(mask: Tensor | None) -> None:
    if mask is not None and mask.dim() == 2 and not mask[:, -1].all():
        raise InputError("generate cannot continue a row with right padding. Pad on the left: padding_side='left'.")


def _check_prompt(prompt: Any, mask: Tensor | None, cache: Cache | None) -> None:
    if not isinstance(prompt, Tensor) or prompt.dim() < 2:
        raise InputError("the prompt must be a tensor of token ids shaped [batch, tokens]")
    if not prompt.numel():
        raise InputError("the prompt is empty. Give at least one token, such as the tokenizer's BOS.")
    _check_padding(mask)
    columns = max(prompt.shape[1], 0 if mask is None else mask.shape[-1])
    if cache is not None and columns <= cache.get_seq_length():
        raise InputError(
            f"the cache holds {cache.get_seq_length()} tokens and the prompt only {columns}. As in transformers, "
            "pass the whole sequence with at least one new token; stream() takes just the new ones."
        )
