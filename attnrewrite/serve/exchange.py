"""The life of one request with a body, from its first byte to its last or until its client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from attnrewrite.engine.requests import Piece
from attnrewrite.serve.bodies import Parsed
from attnrewrite.serve.completion import Completion, as_json
from attnrewrite.serve.desk import Desk, Metrics
from attnrewrite.serve.refusals import Refusal, refusal_for
from attnrewrite.serve.served import Served
from attnrewrite.support.limits import MOST_OPEN_REQUESTS, MOST_STALLED_SECONDS, MOST_UNREAD_TOKENS

_CLIENT_LEFT = 499


@dataclass
class Route:
    """An ASGI application, since a handler that returns a response would go on after its client has left."""

    desk: Callable[[], Desk]
    body: type[Parsed]
    prepare: Callable[[Served, Any], Completion | dict[str, Any]]
    """Gives the answer itself, if it needs no step of the model."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self.desk(), self, Request(scope, receive), send).run()


class _Slow(NamedTuple):
    work: str


class Exchange:
    def __init__(self, desk: Desk, route: Route, request: Request, send: Send) -> None:
        self._desk, self._route, self._request, self._send = desk, route, request, send
        self._arrival, self._status = time.perf_counter(), _CLIENT_LEFT

    async def run(self) -> None:
        desk = self._desk
        try:
            await self._while_connected(self._answer(await self._read_body()))
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._respond(refusal_for(error).response())
        finally:
            desk.hold(self, 0)
            desk.metrics.requests.labels(self._request.scope["path"], self._status).inc()

    async def _read_body(self) -> bytes:
        body, blocks = bytearray(), self._request.stream()
        declared = int(self._request.headers.get("content-length", 0))
        most = self._desk.most_body_bytes
        try:
            async with asyncio.timeout(MOST_STALLED_SECONDS):
                while max(declared, len(body)) <= most:
                    if not (block := await anext(blocks)):
                        return bytes(body)
                    body += block
                    self._desk.hold(self, len(body))
        except TimeoutError:
            raise Refusal(f"the body did not come within {MOST_STALLED_SECONDS} seconds", status=408) from None
        raise Refusal(f"the body is larger than the limit of {most // 2**20} MiB", code="body_too_large")

    async def _while_connected(self, work: Awaitable[None]) -> None:
        """Once the body is read, the only message that can still come is that the client has left."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._request.receive())
        self._desk.open_requests += 1
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        finally:
            self._desk.open_requests -= 1
            working.cancel()
            leaving.cancel()

    def _prepare(self, raw: bytes, slow_work: str) -> Completion | str | _Slow:
        """A parsed body can take many times its size, so one that belongs in another queue is parsed again there."""
        body = self._route.body.parse(raw)
        if body.slow_work != slow_work:
            return _Slow(body.slow_work)
        self._desk.served.check_name(body.model)
        result = self._route.prepare(self._desk.served, body)
        return result if isinstance(result, Completion) else as_json(result)

    async def _answer(self, raw: bytes) -> None:
        desk = self._desk
        if desk.open_requests > MOST_OPEN_REQUESTS:
            message = f"{MOST_OPEN_REQUESTS:,} requests are open already. Try again later."
            raise Refusal(message, status=429, code="queue_full")
        result: Completion | str | _Slow = _Slow("")
        while isinstance(result, _Slow):
            result = await desk.work(len(raw), result.work, self._prepare, raw, result.work)
        if isinstance(completion := result, Completion):
            desk.hold(self, len(raw) + completion.held_bytes)
            with Delivery(completion, desk.metrics, self._arrival) as delivery:
                if completion.body.stream:
                    events, headers = self._events(completion, delivery), {"Cache-Control": "no-cache"}
                    await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(self._send)
                    return
                pieces = [item async for item in delivery]
            size = sum(
                len(x.tokens) + sum(len(one.top) for one in (*x.logprobs, *x.prompt_logprobs)) for _, x in pieces
            )
            result = await desk.work(8 * size, "", lambda: as_json(completion.whole(pieces)))
        await self._respond(Response(result, media_type="application/json"))

    async def _events(self, completion: Completion, delivery: "Delivery") -> AsyncIterator[str]:
        try:
            if events := completion.opening():
                yield events
            async for index, piece in delivery:
                if piece.prompt_logprobs:  # These can be many.
                    events = await self._desk.work(completion.held_bytes, "", completion.events, index, piece)
                else:
                    events = completion.events(index, piece)
                if events:
                    yield events
            last, self._status = completion.closing(), 200
        except Exception as error:
            # Clients take a stream that just ends for a whole answer.
            refusal = refusal_for(error)
            last, self._status = completion.failure(refusal), refusal.status
        yield last

    async def _respond(self, response: Response) -> None:
        self._status = response.status_code
        await response(self._request.scope, self._request.receive, self._send)


class Delivery:
    """Submits a completion's choices, and carries their pieces to the event loop. Leaving its block cancels them."""

    def __init__(self, completion: Completion, metrics: Metrics, arrival: float) -> None:
        self._completion, self._metrics, self._arrival = completion, metrics, arrival
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
        self._latest: dict[int, float] = {}

    def __enter__(self) -> Self:
        self._tickets = self._completion.served.engine.submit(self._completion.prepared, self._listen)
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece]]:
        unfinished = len(self._tickets)
        while unfinished:
            index, piece = await self._queue.get()
            if isinstance(piece, Exception):
                raise piece
            unfinished -= piece.finish_reason is not None
            yield index, piece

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
