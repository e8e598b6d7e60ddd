"""The life of one request for a completion, from its first byte to its last or until its client leaves."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from attnrewrite.limits import MOST_BODY_BYTES, MOST_IMAGE_BODY_BYTES, MOST_OPEN_REQUESTS, MOST_STALLED_SECONDS
from attnrewrite.serve.completion import Completion
from attnrewrite.serve.delivery import Delivery
from attnrewrite.serve.metrics import Metrics
from attnrewrite.serve.refusals import Refusal, refusal_for
from attnrewrite.serve.served import Served

Kind = Callable[[Served, bytes], Completion]

_CLIENT_LEFT = 499


class Desk:
    """What the requests to one model share."""

    def __init__(self, served: Served) -> None:
        self.served, self.metrics = served, Metrics(served.engine)
        self.workers = ThreadPoolExecutor(4, "attnrewrite-prepare")
        """They parse, tokenise and compile schemas, so that the event loop never waits for that."""
        self.image_worker = ThreadPoolExecutor(1, "attnrewrite-images")
        """Prepares the requests that have images, so that text does not queue behind the vision tower."""
        self.most_body_bytes = MOST_IMAGE_BODY_BYTES if served.engine.takes_images else MOST_BODY_BYTES
        self.open_requests = 0


class Exchange:
    def __init__(self, desk: Desk, kind: Kind, request: Request, send: Send) -> None:
        self._desk, self._kind, self._request, self._send = desk, kind, request, send
        self._arrival, self._status = time.perf_counter(), _CLIENT_LEFT

    async def run(self) -> None:
        desk = self._desk
        desk.open_requests += 1
        try:
            if desk.open_requests > MOST_OPEN_REQUESTS:
                message = f"{MOST_OPEN_REQUESTS:,} requests are open already. Try again later."
                raise Refusal(message, status=429, code="queue_full")
            await self._while_connected(self._answer(await self._read_body()))
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._respond(refusal_for(error).response())
        finally:
            desk.open_requests -= 1
            desk.metrics.requests.labels(self._request.scope["path"], self._status).inc()

    async def _read_body(self) -> bytes:
        body, blocks = bytearray(), self._request.stream()
        declared = int(self._request.headers.get("content-length", 0))
        most = self._desk.most_body_bytes
        try:
            while max(declared, len(body)) <= most:
                if not (block := await asyncio.wait_for(anext(blocks), MOST_STALLED_SECONDS)):
                    return bytes(body)
                body += block
        except TimeoutError:
            raise Refusal(f"no more of the body came for {MOST_STALLED_SECONDS} seconds", status=408) from None
        raise Refusal(f"the body is larger than the limit of {most // 2**20} MiB", code="body_too_large")

    async def _while_connected(self, work: Awaitable[None]) -> None:
        """Once the body is read, the only message that can still come is that the client has left."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        finally:
            working.cancel()
            leaving.cancel()

    async def _answer(self, raw: bytes) -> None:
        desk = self._desk
        workers = desk.image_worker if b'"image_url"' in raw else desk.workers
        completion = await asyncio.wrap_future(workers.submit(self._kind, desk.served, raw))
        with Delivery(completion, desk.metrics, self._arrival) as delivery:
            if completion.body.stream:
                events, headers = self._events(completion, delivery), {"Cache-Control": "no-cache"}
                await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(self._send)
                return
            pieces = [item async for item in delivery]
        content = await asyncio.to_thread(lambda: _json(completion.whole(pieces)))
        await self._respond(Response(content, media_type="application/json"))

    async def _events(self, completion: Completion, delivery: Delivery) -> AsyncIterator[str]:
        try:
            async for index, piece in delivery:
                if piece.prompt_logprobs:  # These can be many.
                    chunk = await asyncio.to_thread(completion.chunk, index, piece)
                else:
                    chunk = completion.chunk(index, piece)
                if chunk:
                    yield _event(chunk)
            if completion.body.stream_options.include_usage:
                yield _event(completion.usage_chunk())
            self._status = 200
        except Exception as error:
            # Clients take a stream that just ends for a whole answer.
            refusal = refusal_for(error)
            self._status = refusal.status
            yield _event(refusal.content())
        yield "data: [DONE]\n\n"

    async def _respond(self, response: Response) -> None:
        self._status = response.status_code
        await response(self._request.scope, self._request.receive, self._send)


def _json(content: Any) -> str:
    """In ASCII, since some clients split a stream at any of Unicode's line ends."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def _event(content: Any) -> str:
    return f"data: {_json(content)}\n\n"
