"""The API key."""

import hmac
import os
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from attnrewrite.serve.refusals import Refusal


@dataclass
class KeyGuard:
    """Stands before the router, so that it guards unknown routes too.

    It is plain ASGI, since Starlette's BaseHTTPMiddleware would hide that a client has left.
    """

    app: ASGIApp
    key: str = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["path"] != "/health" and not self._admits(dict(scope["headers"]).get(b"authorization", b"")):
            message = "the API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            answer = Refusal(message, status=401, code="invalid_api_key").response({"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)

    def _admits(self, header: bytes) -> bool:
        scheme, _, given = header.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), os.fsencode(self.key))
