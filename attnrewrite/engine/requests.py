"""What an engine is asked, and what it answers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

from attnrewrite.errors import Error, InputError
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.markup.reading import Reading
from attnrewrite.markup.replies import Event, Thought
from attnrewrite.support import limits
from attnrewrite.support.limits import check_count, check_number

FinishReason = Literal["stop", "length"]

_MOST_BIAS = 100
_OPTIONAL_NUMBERS = {
    "temperature": (0, limits.MOST_TEMPERATURE),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
}
_OPTIONAL_COUNTS = {
    "max_tokens": (0, limits.MOST_NEW_TOKENS),
    "top_k": (0, limits.MOST_TOKENS),
    "logprobs": (0, limits.MOST_LOGPROBS),
    "seed": (-(2**63), 2**64 - 1),
}


class QueueFull(Error):
    """The engine holds as many requests as it may. The same request can be sent again later."""


class EngineStopped(Error):
    """The engine has been closed, or its thread has failed."""


@dataclass(frozen=True)
class Request:
    """A prompt, and how to answer it. A sampler setting that is None takes the checkpoint's value."""

    prompt: str | Sequence[int] | ImagePrompt
    """Text to continue, token ids, what `Engine.encode_chat` gives, or a processor's output for one prompt."""
    _: KW_ONLY
    max_tokens: int | None = None
    """None is the checkpoint's `max_new_tokens`, or else 4,096, and in either case no more than fits."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    """0 keeps every token."""
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    """The answer ends before the first of these."""
    stop_tokens: Sequence[int] = ()
    """These end the answer too, and are no part of its text."""
    ignore_eos: bool = False
    """Go on past whatever ends the model's replies."""
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many of the likeliest tokens."""
    prompt_logprobs: bool = False
    schema: Mapping[str, Any] | None = None
    """A JSON schema that the answer must follow."""
    cache_salt: str = ""
    """Requests with different salts share no cached prefix."""
    special_tokens: bool = False
    """Keep special tokens in the text. The token that ends the answer is left out all the same."""
    continues_text: bool = True
    """False for a turn of a chat, which starts a text of its own and ends where the chat template closes it."""
    reading: Reading | None = None
    """How to tell the reply's content from its reasoning and its calls. `markup.reading_of` makes one."""

    def __post_init__(self) -> None:
        # Containers are copied, since the engine reads them later and from another thread.
        checked: dict[str, Any] = {
            "prompt": _checked_prompt(self.prompt),
            "stop": _checked_stops(self.stop),
            "stop_tokens": _checked_stop_tokens(self.stop_tokens),
            "logit_bias": _checked_bias(self.logit_bias),
            "schema": None if self.schema is None else checked_schema(self.schema),
        }
        for name in ("presence_penalty", "frequency_penalty"):
            checked[name] = check_number(name, getattr(self, name), -2, 2)
        for name, span in _OPTIONAL_NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = check_number(name, value, *span)
        for name, (least, most) in _OPTIONAL_COUNTS.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = check_count(name, value, most, least)
        for name in ("ignore_eos", "prompt_logprobs", "special_tokens", "continues_text"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false")
        if not isinstance(self.cache_salt, str):
            raise InputError("cache_salt must be a string")
        if self.max_tokens == 0 and not self.prompt_logprobs:
            raise InputError("max_tokens is 0, which asks for nothing. Use 1 or more, or ask for prompt_logprobs.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


class Logprob(NamedTuple):
    """A token's log-probability under the model itself, before any temperature, penalty or schema."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at that place, with theirs, in falling order."""


@dataclass(frozen=True)
class Piece:
    """The next part of an answer. `text` is what `tokens` spell, but for an end token or a stop string."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """For every token of the prompt but its first. Only the first piece has them."""
    finish_reason: FinishReason | None = None
    """None in every piece but the last."""
    cached_tokens: int = 0
    """The tokens of the prompt that did not have to be computed."""
    spelt: list[str | None] = field(default_factory=list)
    """For each token, None if all of it is in `text`, and otherwise the part that is."""
    events: list[Event] = field(default_factory=list)
    """Under a `reading`, more of the reasoning and the calls."""

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Thought))


@dataclass(frozen=True)
class Answer:
    """A whole answer. `tokens` includes the end token or the stop string, and `text` does not."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    reasoning: str = ""

    @classmethod
    def of(cls, pieces: Sequence[Piece], reason: FinishReason, prompt_tokens: int) -> Self:
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [logprob for piece in pieces for logprob in piece.logprobs],
            pieces[0].prompt_logprobs,
            reason,
            prompt_tokens,
            pieces[0].cached_tokens,
            "".join(piece.reasoning for piece in pieces),
        )


def _checked_prompt(prompt: Any) -> str | tuple[int, ...] | ImagePrompt:
    if isinstance(prompt, Mapping):
        prompt = ImagePrompt.of(prompt)
    if isinstance(prompt, ImagePrompt):
        if not prompt.inputs:
            return _checked_prompt(prompt.tokens)
        check_count("the number of tokens in a prompt with images", len(prompt), limits.MOST_IMAGE_PROMPT_TOKENS)
        return prompt
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise InputError(f"the prompt is of type {type(prompt).__name__}; give a text, or a list of token ids")
    if not prompt:
        raise InputError("the prompt is empty. Give some text, or at least one token.")
    if len(prompt) > limits.MOST_PROMPT_LENGTH:
        unit = "characters" if isinstance(prompt, str) else "tokens"
        raise InputError(f"the prompt has {len(prompt):,} {unit}; use at most {limits.MOST_PROMPT_LENGTH:,}")
    if isinstance(prompt, str):
        return prompt
    if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, prompt))):
        raise InputError("the prompt must be a text, or a flat list of token ids. For a chat, use encode_chat.")
    return tuple(map(int, prompt))


def _checked_stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
        raise InputError("stop must be a string or a list of strings, none of them empty")
    if len(stops) > limits.MOST_STOPS or any(len(text) > limits.MOST_STOP_LENGTH for text in stops):
        raise InputError(
            f"stop takes at most {limits.MOST_STOPS} strings, of at most {limits.MOST_STOP_LENGTH:,} characters each"
        )
    return tuple(stops)


def _checked_stop_tokens(tokens: Any) -> tuple[int, ...]:
    if not isinstance(tokens, Sequence) or len(tokens) > limits.MOST_STOPS:
        raise InputError(f"the stop tokens must be a list of at most {limits.MOST_STOPS} ids")
    return tuple(check_count("a stop token", token, limits.MOST_TOKENS, least=0) for token in tokens)


def _checked_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError("logit_bias must map token ids to numbers")
    tokens = [check_count("a token in logit_bias", token, limits.MOST_TOKENS, least=0) for token in bias]
    return {token: check_number(f"logit_bias[{token}]", bias[token], -_MOST_BIAS, _MOST_BIAS) for token in tokens}


def checked_schema(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, Mapping):
        raise InputError('the schema must be a JSON object, such as {"type": "object"}')
    try:
        text = json.dumps(dict(schema), separators=(",", ":"), allow_nan=False)
        copied: dict[str, Any] = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None
    if len(text) > limits.MOST_SCHEMA_BYTES:
        raise InputError(f"the schema takes {len(text):,} bytes; use at most {limits.MOST_SCHEMA_BYTES:,}")
    return copied
