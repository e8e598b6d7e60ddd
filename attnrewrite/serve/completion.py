"""What the routes that generate share: the engine's requests, usage, and the JSON around the choices."""

import json
import random
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from attnrewrite.engine.answering import Prepared
from attnrewrite.engine.requests import Piece, Request
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.serve.bodies import Body
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served
from attnrewrite.support.limits import (
    MOST_CHOICES,
    MOST_SERVED_LOGPROBS,
    MOST_SERVED_NEW_TOKENS,
    MOST_SERVED_PROMPT_TOKENS,
)

Json = dict[str, Any]
Prompt = str | list[int] | ImagePrompt

PASSED_ON = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
PASSED_ON |= {"logit_bias", "stop", "ignore_eos", "cache_salt"}
_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 48, 128
"""About what Python takes for them."""


def as_json(content: Any) -> str:
    """In ASCII, since some clients split a stream at any of Unicode's line ends."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def call_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Completion(ABC):
    """One request, checked and tokenised. A plain answer is made of the stream's parts, so the two agree."""

    def __init__(self, served: Served, body: Body, prompts: Sequence[Prompt], **settings: Any) -> None:
        self.served, self.body = served, body
        self.prepared, self.held_bytes = _prepare(served, body, prompts, settings)
        """One for each choice: `n` for the first prompt, then `n` for the next."""

    def opening(self) -> str:
        """This and the next three give a stream's events."""
        return ""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> str: ...

    @abstractmethod
    def whole(self, pieces: Sequence[tuple[int, Piece]]) -> Json: ...


def _prepare(served: Served, body: Body, prompts: Sequence[Prompt], settings: Json) -> tuple[list[Prepared], int]:
    """The choices, and the bytes that they will hold."""
    if len(prompts) * body.n > MOST_CHOICES:
        raise Refusal(f"{len(prompts)} prompts times n = {body.n} pass the limit of {MOST_CHOICES} choices", "n")
    shared: Json = body.model_dump(include=PASSED_ON) | {
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "schema": body.response_format.wanted_schema(),
        "stop_tokens": body.stop_token_ids,
    }
    engine, prepared, tokens, logprobs = served.engine, list[Prepared](), 0, 0
    for given in prompts:
        prompt = engine.vocabulary.encode(given, served.max_length) if given and isinstance(given, str) else given
        _check_size(tokens := tokens + body.n * len(prompt), logprobs)
        max_tokens = body.max_tokens
        if body.max_completion_tokens is not None:  # An upper bound, which clients often set far too high.
            room = max(engine.max_length - len(prompt), 1)
            max_tokens = min(body.max_completion_tokens, room, MOST_SERVED_NEW_TOKENS)
        request = Request(prompt, max_tokens=max_tokens, seed=body.seed, **shared | settings)
        first = engine.prepare(request)
        if request.logprobs is not None:
            scored = first.max_tokens + len(first.prompt) * request.prompt_logprobs
            _check_size(tokens, logprobs := logprobs + body.n * scored * (1 + request.logprobs))
        others = (replace(first.request, seed=_seed(body.seed, choice)) for choice in range(1, body.n))
        prepared += [first, *(replace(first, request=other) for other in others)]
    return prepared, _BYTES_A_TOKEN * tokens + _BYTES_A_LOGPROB * logprobs


def _check_size(prompt_tokens: int, logprobs: int) -> None:
    if prompt_tokens > MOST_SERVED_PROMPT_TOKENS:
        raise Refusal(f"the prompts times n pass the limit of {MOST_SERVED_PROMPT_TOKENS:,} tokens. Split the request.")
    if logprobs > MOST_SERVED_LOGPROBS:
        raise Refusal(
            f"the answer could hold over {MOST_SERVED_LOGPROBS:,} log probabilities. "
            "Ask for fewer tokens, choices or alternatives.",
            "logprobs",
        )


def _seed(seed: int | None, choice: int) -> int | None:
    """With `seed + choice`, requests with neighbouring seeds would repeat each other's choices."""
    return None if seed is None else random.Random(f"{seed} {choice}").getrandbits(63)
