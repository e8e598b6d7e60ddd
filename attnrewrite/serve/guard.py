"""Who may use the server: the API key, and the names and pages from which a browser may reach it."""

import hmac
import ipaddress
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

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


@dataclass
class SiteGuard:
    """Any web page can post to loopback, and can read the answer once its own name has been rebound to that address."""

    app: ASGIApp
    hosts: Collection[str] | None
    """The names that are taken besides those of loopback. None takes any."""
    origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name: value.decode("latin-1").lower() for name, value in scope["headers"]}
        host, origin, answer = headers.get(b"host", "localhost"), headers.get(b"origin"), self.app
        is_own_name = _is_loopback(name := host_name(host)) or name in (self.hosts or ())
        is_own_page = origin is None or (is_own_name and origin.partition("://")[2] == host)
        if self.hosts is not None and not is_own_name and "*" not in self.hosts:
            message = f"the Host {host!r} is not this machine's. Start the server with --allow-host or an API key."
            answer = Refusal(message, status=403, code="foreign_host").response()
        elif not is_own_page and {"*", origin}.isdisjoint(self.origins):
            message = f"a page from {origin!r} may not use this server. Start it with --allow-origin."
            answer = Refusal(message, status=403, code="foreign_origin").response()
        await answer(scope, receive, send)


def host_name(host: str) -> str:
    """Without the port. It is "" if the text is no host."""
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
