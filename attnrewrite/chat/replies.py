"""One answer on a `Cache`, for the commands `chat` and `generate`. It is chosen and spelt as the engine's are."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.engine.answering import Answering, Prepared
from attnrewrite.engine.requests import Piece, Request
from attnrewrite.engine.settings import Settings
from attnrewrite.hf.text import Message, message
from attnrewrite.markup.replies import Thought
from attnrewrite.model import CompiledModel

_TRANSFORMERS_TOP_K = 50


def request_options(fast: CompiledModel, sampling: Mapping[str, Any], number: int = 0) -> dict[str, Any]:
    """The fields of a command's request with this number. Unlike the engine, commands have transformers' top_k."""
    # With one seed for all, a prompt that comes twice would get the same answer twice.
    seed = None if sampling.get("seed") is None else sampling["seed"] + number
    top_k = _TRANSFORMERS_TOP_K if fast.generation_config.top_k is None else None
    return {"temperature": 0.0, "top_k": top_k, **sampling, "seed": seed}


class Reply:
    """What the model says after `prompt`. `options` are the fields of a Request, and hold `max_tokens`."""

    def __init__(self, fast: CompiledModel, settings: Settings, prompt: list[int], **options: Any) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        """What has been said so far, without the end token."""
        self._fast, self._max_time = fast, settings.max_time
        if options.get("seed") is None:
            options["seed"] = self._agreed(secrets.randbits(63))
        request = Request([0], **options)  # Under a window, the prompt itself may be longer than a Request takes.
        self._answering = Answering(Prepared(request, prompt, options["max_tokens"]), settings)
        self._opening_space = settings.ending(request).opening_space
        self._content = self._reasoning = ""

    def pieces(self, cache: Cache, cached: int = 0, image_spans: Sequence[ImageSpan] = ()) -> Iterator[str | Thought]:
        """The text as it comes, which is "" while it is held back. `cache` holds the first `cached` tokens."""
        is_reasoning = False
        for piece in self._decoded(cache, cached, image_spans):
            if piece.reasoning:
                self._reasoning, is_reasoning = self._reasoning + piece.reasoning, True
                yield Thought(piece.reasoning)
            if piece.text and is_reasoning:
                is_reasoning = False
                yield Thought("\n")
            self._content += piece.text
            yield piece.text

    def as_message(self) -> Message:
        """What has been said so far, as the turn of a talk."""
        turn = message("assistant", self._content.removeprefix(self._opening_space))
        return turn | {"reasoning_content": self._reasoning} if self._reasoning else turn

    def _decoded(self, cache: Cache, cached: int, image_spans: Sequence[ImageSpan]) -> Iterator[Piece]:
        answering, began = self._answering, time.monotonic()
        tokens = answering.job.tokens
        while True:
            ids = torch.tensor([tokens[cached:]], device=self._fast.device)
            logits = self._fast(ids, cache=cache, logits_to_keep=1, _image_spans=[image_spans]).logits[0]
            cached, image_spans = len(tokens), ()
            piece = next(answering.advance(cached - 1, logits), Piece())
            self.tokens += tokens[cached:]
            yield piece
            if piece.finish_reason:
                return
            if self._max_time is not None and self._agreed(time.monotonic() - began > self._max_time):
                yield answering.last_piece("length")
                return

    def _agreed(self, number: int) -> int:
        """The first rank's, since each has a clock and random numbers of its own."""
        return int(self._fast._agreed(torch.tensor(int(number), device=self._fast.device)))
