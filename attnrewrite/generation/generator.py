"""A base class that gives a model with our cache transformers' own `generate`."""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig, PreTrainedModel, StopStringCriteria
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpans
from attnrewrite.cache.undo import LONGEST_CROP
from attnrewrite.errors import ContextOverflow, InputError
from attnrewrite.generation.decoding import Decoding
from attnrewrite.hf.internals import CACHE_KEY
from attnrewrite.hf.settings import (
    NEEDS_INTERNALS,
    ONLY_FOR_SPEED,
    OURS_TO_DECIDE,
    check_one_sequence,
    check_sizes,
    reading_settings,
)

_NOT_IN_A_STREAM = {
    *("max_length", "min_length", "min_new_tokens", "max_time", "stop_strings", "forced_eos_token_id"),
    *("guidance_scale", "exponential_decay_length_penalty", "return_dict_in_generate", "token_healing"),
}


def output(cache: Cache | None, **results: Any) -> Any:
    kind = MoeCausalLMOutputWithPast if "router_logits" in results else CausalLMOutputWithPast
    return kind(**results, **{CACHE_KEY: cache})  # type: ignore[arg-type]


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
        config.keys_to_ignore_at_inference = [*getattr(config, "keys_to_ignore_at_inference", ()), CACHE_KEY]
        super().__init__(config)

        if isinstance(getattr(model, "generation_config", None), GenerationConfig):
            self.generation_config = copy.deepcopy(model.generation_config)
        for name in ONLY_FOR_SPEED:
            setattr(self.generation_config, name, None)
        self.generation_config.use_cache = True
        self._vocabulary = vocabulary
        self.training = False

    def new_cache(self, batch_size: int = 1) -> Cache:
        raise NotImplementedError

    def _agreed(self, token: Tensor) -> Tensor:
        """The token with which every rank goes on."""
        raise NotImplementedError

    def _take_images(
        self, prompt: Tensor, mask: Tensor | None, options: dict[str, Any], cache: Cache | None
    ) -> ImageSpans:
        """Removes a processor's output from `options`, and runs the tower. `prompt` follows what `cache` holds."""
        raise NotImplementedError

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """transformers' `generate`. If this raises, it is for the subclass to take the cache back."""
        cache = given_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))

        def option(name: str) -> Any:
            return kwargs.get(name, getattr(generation_config, name, None))

        def setting(name: str) -> Any:
            unset = option(name) is None and name not in kwargs
            return getattr(self.generation_config, name, None) if unset else option(name)

        for name, advice in OURS_TO_DECIDE.items():
            if option(name) is not None:
                raise InputError(f"generate does not take {name}: {advice}")
        if refused := ", ".join(filter(option, NEEDS_INTERNALS)):
            raise InputError(
                f"generate does not take {refused}: a step with a cache gives logits only. Call the model itself."
            )
        prompt = next(
            (x for x in (inputs, kwargs.get("inputs_embeds"), kwargs.get("input_ids")) if x is not None), None
        )
        if prompt is not None:
            _check_prompt(prompt, kwargs.get("attention_mask"), cache)
        batch, length = (1, 1) if prompt is None else prompt.shape[:2]
        check_sizes(setting, batch, length)
        if cache is not None and option("use_cache") is False:
            raise InputError("generate got both a cache and use_cache=False; drop one")
        mask = kwargs.get("attention_mask")
        if prompt is not None and (image_spans := self._take_images(prompt, mask, kwargs, None)):
            _check_whole(prompt, mask, setting("pad_token_id"))
            kwargs["_image_spans"] = image_spans
        # A longer mask means that the prompt is given from the cache's end on.
        kwargs["_prompt_end"] = length if mask is None else max(length, mask.shape[-1])
        keeps_recording = option("is_assistant") or (cache is not None and cache._state.recording)
        result = super().generate(inputs, generation_config, *args, **kwargs, **({CACHE_KEY: cache} if cache else {}))
        used = cache or getattr(result, CACHE_KEY, None)
        if isinstance(used, Cache) and not keeps_recording:
            used._stop_recording()
        return result

    def _prepare_position_ids_for_generation(self, *_: Any, **__: Any) -> None:
        """The cache numbers its tokens."""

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
            generation_config.max_length -= max((generation_config.max_new_tokens or 0) - LONGEST_CROP, 0)
            # An assistant drafts what it can crop, and has room for. The model that it helps may stop well before that.
            room = cache._layout.most_tokens - max(cache.lengths)
            generation_config.max_length = min(generation_config.max_length, cache.get_seq_length() + room + 1)

    def _get_candidate_generator(  # type: ignore[override]
        self,
        generation_config: Any,
        input_ids: Tensor,
        inputs_tensor: Tensor,
        model_kwargs: dict[str, Any],
        **rest: Any,
    ) -> Any:
        mask = model_kwargs.get("attention_mask")
        real = inputs_tensor.shape[1] if mask is None else int((mask != 0).sum())
        room = model_kwargs[CACHE_KEY]._layout.most_tokens - real
        # The last token of a generation is never fed.
        longest = min(generation_config.max_length - 1, input_ids.shape[1] + room)
        config = copy.copy(generation_config)
        config.max_length = longest + 1
        stops = None
        if config.stop_strings is not None:
            stops = StopStringCriteria(rest["target_tokenizer"], config.stop_strings)
            config.stop_strings = None  # transformers gives an assistant no tokenizer to look for them with.
        # A draft needs no images.
        own = {name: value for name, value in model_kwargs.items() if name not in ("_image_spans", "_prompt_end")}
        drafter = super()._get_candidate_generator(config, input_ids, inputs_tensor, model_kwargs=own, **rest)
        cut_drafts(drafter, longest, stops, config.do_sample)
        return drafter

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

        `input_ids` are appended to `cache`, and each token yielded joins it when the next is asked for. A step that
        raises leaves the cache as it was before that step. The stream ends only at `max_new_tokens` or at an
        `eos_token_id` given here. `options` are generate's sampling settings, and the rest of a processor's output.
        Logits processors see the last 1,024 tokens.
        """
        _check_prompt(input_ids, attention_mask, None)
        cache = given_cache(cache, None) or self.new_cache(len(input_ids))
        image_spans = self._take_images(input_ids, attention_mask, options, cache)
        sizes = options | {"max_new_tokens": max_new_tokens or None}  # Unlike generate, a stream may be empty.
        check_sizes(sizes.get, len(input_ids), input_ids.shape[1])
        with reading_settings():
            config, unknown = self._prepare_generation_config(None, **options)
        if refused := [*unknown, *filter(options.get, (*_NOT_IN_A_STREAM, *OURS_TO_DECIDE, *NEEDS_INTERNALS))]:
            raise InputError(f"stream does not take {', '.join(refused)}; generate may")
        check_one_sequence(config)
        config.min_length = 0
        config.forced_eos_token_id = None
        ends = options.get("eos_token_id")
        ends = torch.as_tensor([] if ends is None else ends, dtype=torch.long, device=self.device)
        decoding = Decoding(self, config, input_ids, attention_mask, image_spans, logits_processor)
        return decoding.tokens(cache, max_new_tokens, ends)


def _check_padding(mask: Tensor | None) -> None:
    if mask is not None and mask.dim() == 2 and not mask[:, -1].all():
        raise InputError("generate cannot continue a row with right padding. Pad on the left: padding_side='left'.")


def _check_whole(prompt: Tensor, mask: Tensor | None, pad_token: int | None) -> None:
    """Images are placed by counting each row's real tokens, so `generate` must count the same ones."""
    if mask is None and pad_token is not None and (prompt == pad_token).any():
        raise InputError("the prompt has images and the pad token. Pass the processor's attention_mask too.")
    if mask is not None and mask.shape != prompt.shape:
        raise InputError("with images, generate takes the whole sequence, and an attention_mask of the same shape")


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
    # transformers drops a mask that hides nothing, so forward would not see that it shows the cache's padding.
    if cache is not None and mask is not None and mask.shape == (cache.batch_size, columns):
        cache._check_past(mask, columns - cache.get_seq_length())


def cut_drafts(drafter: Any, longest: int, stops: Callable[[Tensor, None], Tensor] | None, samples: bool) -> None:
    """Changes a candidate generator so that no draft passes `longest` columns, or holds the end of a stop string.

    Nor is any longer than a crop can undo. transformers checks every draft in full, even one that passes the last token
    wanted. It looks for a stop string only at the end of what it has accepted.
    """
    draft = type(drafter).get_candidates
    own = weakref.proxy(drafter)  # A cycle would keep the assistant's cache alive after the call.
    drafter_is_full = False

    def get_candidates(input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        nonlocal drafter_is_full
        known = input_ids.shape[1]
        if drafter_is_full or known >= longest:
            return input_ids, None
        try:
            ids, logits = draft(own, input_ids, **kwargs)
        except ContextOverflow:  # A compiled assistant may hold fewer tokens than the model that it helps.
            drafter_is_full = True
            return input_ids, None
        end = min(ids.shape[1], longest, known + LONGEST_CROP)
        if stops is not None:
            end = next((last for last in range(known, end) if stops(ids[:, : last + 1], None).all()), end)
        # Dropping a token for its value would bias speculative sampling. Without logits, a draft is only a guess.
        if logits is None or end == known or (samples and stops is not None):
            return ids[:, :end], None
        return ids[:, :end], logits[:, : end - known]

    drafter.get_candidates = get_candidates
