"""What chat and text completions share: the engine's requests, usage, and the JSON around the choices."""

import random
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from attnrewrite.engine.answering import Prepared
from attnrewrite.engine.engine import Engine
from attnrewrite.engine.requests import Piece, Request
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.limits import MOST_CHOICES, MOST_SERVED_LOGPROBS, MOST_SERVED_PROMPT_TOKENS
from attnrewrite.serve.bodies import Body
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served

Json = dict[str, Any]
Prompt = str | list[int] | ImagePrompt

_PASSED_ON = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_PASSED_ON |= {"logit_bias", "stop", "ignore_eos", "cache_salt"}


class Completion(ABC):
    """One request, checked and tokenised. A plain answer is the stream's chunks joined, so the two cannot differ."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, served: Served, body: Body, prompts: Sequence[Prompt], **settings: Any) -> None:
        self.served, self.body = served, body
        self.prepared = _prepare(served.engine, body, prompts, settings)
        """One for each choice: `n` for the first prompt, then `n` for the next."""
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        self._prompt_tokens = sum(len(choice.prompt) for choice in self.prepared[:: body.n])
        self._cached: dict[int, int] = {}
        self._generated = 0

    @abstractmethod
    def _write(self, index: int, piece: Piece) -> Json | None:
        """What the piece adds to its choice, as a stream spells it."""

    @abstractmethod
    def _join(self, parts: list[Json]) -> Json:
        """All that `_write` gave for one choice, as a plain answer spells it."""

    def chunk(self, index: int, piece: Piece) -> Json | None:
        self._cached.setdefault(index, piece.cached_tokens)
        self._generated += len(piece.tokens)
        if (part := self._write(index, piece)) is None:
            return None
        chunk = {**self._head, "object": self.chunk_object, "choices": [{"index": index, **part}]}
        if self.body.stream_options.include_usage:
            chunk["usage"] = self._usage() if self.body.stream_options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self, pieces: Sequence[tuple[int, Piece]]) -> Json:
        parts: list[list[Json]] = [[] for _ in self.prepared]
        for index, piece in pieces:
            if chunk := self.chunk(index, piece):
                parts[index] += chunk["choices"]
        choices = [{"index": index, **self._join(own)} for index, own in enumerate(parts)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has. What they take from each other is no hit."""
        cached = sum(count for index, count in self._cached.items() if index % self.body.n == 0)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _prepare(engine: Engine, body: Body, prompts: Sequence[Prompt], settings: Json) -> list[Prepared]:
    if len(prompts) * body.n > MOST_CHOICES:
        raise Refusal(f"{len(prompts)} prompts times n = {body.n} pass the limit of {MOST_CHOICES} choices", "n")
    shared: Json = body.model_dump(include=_PASSED_ON) | {
        "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "schema": body.response_format.wanted_schema(),
    }
    prepared, tokens, logprobs = [], 0, 0
    for prompt in prompts:
        request = Request(prompt, seed=body.seed, **shared | settings)
        first = engine.prepare(request)
        tokens += body.n * len(first.prompt)
        if request.logprobs is not None:
            scored = first.max_tokens + len(first.prompt) * request.prompt_logprobs
            logprobs += body.n * scored * (1 + request.logprobs)
        _check_size(tokens, logprobs)
        others = (replace(first.request, seed=_seed(body.seed, choice)) for choice in range(1, body.n))
        prepared += [first, *(replace(first, request=other) for other in others)]
    return prepared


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
