"""Which of transformers' generation settings a compiled model takes, and up to which sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.generation import GenerationMode, LogitsProcessorList

from attnrewrite.errors import Error, InputError
from attnrewrite.support.limits import MOST_NEW_TOKENS, MOST_ROWS, MOST_TOKENS, check_count

Setting = Callable[[str], Any]
"""Gives the value of a setting by its name, or None."""

OURS_TO_DECIDE = {
    "cache_implementation": "the plan decides what the cache is",
    "compile_config": "set fuse = true in the plan",
    "prefill_chunk_size": "set buckets.chunk in the plan",
}
NEEDS_INTERNALS = ("output_attentions", "output_hidden_states", "dola_layers", "assistant_early_exit", "use_mtp")
ONLY_FOR_SPEED = (*OURS_TO_DECIDE, "assistant_early_exit", "use_mtp")
"""These say how the original should run, and leave its tokens alone."""

_MOST = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens"), MOST_NEW_TOKENS),
    **dict.fromkeys(("prompt_lookup_num_tokens", "num_assistant_tokens"), MOST_NEW_TOKENS),
    **dict.fromkeys(("max_length", "min_length", "max_cache_len", "top_k"), MOST_TOKENS),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "max_matching_ngram_size"), MOST_TOKENS),
    **dict.fromkeys(("assistant_lookbehind", "target_lookbehind"), MOST_TOKENS),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), MOST_ROWS),
}
_FROM_ONE = ("max_new_tokens", "max_length", "num_beams", "num_return_sequences", "prompt_lookup_num_tokens")
_OTHER_SEARCHES = ("num_beams", "penalty_alpha", "dola_layers", "constraints", "force_words_ids")


def check_sizes(setting: Setting, batch: int, prompt_length: int) -> None:
    """Raises for a count past its limit, before anything is allocated for it."""
    counts = {name: value for name in _MOST if (value := setting(name)) is not None}
    if "max_new_tokens" in counts:
        counts.pop("max_length", None)  # transformers overwrites it.
    for name, value in counts.items():
        # transformers also takes floats and tensors, and reads a negative count as "off".
        try:
            in_range = value <= _MOST[name] and (value >= 1 or name not in _FROM_ONE)
        except TypeError:
            in_range = False
        if not in_range:
            check_count(name, value, _MOST[name], least=int(name in _FROM_ONE))

    beams = counts.get("num_beams", 1)
    rows = batch * max(beams, counts.get("num_return_sequences", 1))
    check_count("the number of rows, with their beams and return sequences,", int(rows), MOST_ROWS)
    length = prompt_length + counts["max_new_tokens"] if "max_new_tokens" in counts else counts.get("max_length", 0)
    if beams > 1 and rows * length > MOST_TOKENS:
        raise InputError(
            f"beam search sets aside {rows:,} rows of {length:,} tokens at its start, and the limit is "
            f"{MOST_TOKENS:,} tokens in all. Lower num_beams or max_new_tokens."
        )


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


def logits_processors(model: Any, config: Any, prompt: Tensor, given: list[Any]) -> list[Any]:
    """Those that `generate` would use, on the prompt's device."""
    own, device = LogitsProcessorList(given), str(prompt.device)
    with reading_settings():
        model._prepare_special_tokens(config, True, device=device)
        return list(model._get_logits_processor(config, prompt.shape[1], prompt, None, own, device, {}))


@contextmanager
def reading_settings() -> Iterator[None]:
    """Turns what transformers raises over a setting into our error."""
    try:
        yield
    except Error:
        raise
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(
            f"a generation setting is not usable: {str(error).rstrip('.')}. "
            "Correct it in the arguments, or in the model's generation_config.json."
        ) from error
