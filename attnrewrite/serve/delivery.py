"""Carries a request's pieces from the engine's thread to the event loop."""

import asyncio
import time
from contextlib import suppress
from typing import Self

from attnrewrite.engine.requests import Piece
from attnrewrite.serve.completion import Completion
from attnrewrite.serve.desk import Metrics
from attnrewrite.serve.refusals import Refusal
from attnrewrite.support.limits import MOST_UNREAD_TOKENS


class Delivery:
    """Submits a completion's choices, and yields their pieces. However its block is left, the engine lets them go."""

    def __init__(self, completion: Completion, metrics: Metrics, arrival: float) -> None:
        self._completion, self._metrics, self._arrival = completion, metrics, arrival
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
        self._unfinished = len(completion.prepared)
        self._latest: dict[int, float] = {}

    def __enter__(self) -> Self:
        self._tickets = self._completion.served.engine.submit(self._completion.prepared, self._listen)
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Piece]:
        if not self._unfinished:
            raise StopAsyncIteration
        index, piece = await self._queue.get()
        if isinstance(piece, Exception):
            raise piece
        self._unfinished -= piece.finish_reason is not None
        return index, piece

    def _cancel(self) -> None:
        for ticket in self._tickets:
            ticket.cancel()

    def _listen(self, index: int, piece: Piece | Exception) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._receive, index, piece, time.perf_counter())

    def _receive(self, index: int, piece: Piece | Exception, now: float) -> None:
        if isinstance(piece, Piece):
            self._measure(index, piece, now)
        if self._completion.body.stream and self._queue.qsize() >= MOST_UNREAD_TOKENS:
            self._cancel()
            piece = Refusal(f"the client fell {MOST_UNREAD_TOKENS:,} tokens behind the stream. Read it as it comes.")
        self._queue.put_nowait((index, piece))

    def _measure(self, index: int, piece: Piece, now: float) -> None:
        metrics = self._metrics
        if index in self._latest:
            for _ in piece.tokens:
                metrics.between_tokens.observe((now - self._latest[index]) / len(piece.tokens))
        else:
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens.inc(len(self._completion.prepared[index].prompt))
            metrics.cached_tokens.inc(piece.cached_tokens)
        metrics.output_tokens.inc(len(piece.tokens))
        self._latest[index] = now
