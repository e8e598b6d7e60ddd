"""The socket, uvicorn on it, and the watch over both and the engine."""

import asyncio
import ipaddress
import re
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from attnrewrite.engine.engine import Engine
from attnrewrite.engine.requests import Request
from attnrewrite.errors import Error, InputError
from attnrewrite.serve.app import build_app
from attnrewrite.serve.desk import Desk
from attnrewrite.serve.guard import host_name
from attnrewrite.serve.served import Served
from attnrewrite.support.limits import MOST_HEADER_SECONDS, MOST_STALLED_SECONDS

MOST_TROUBLE_SECONDS = 30
_TICK_SECONDS = 0.25
_LAST_SECONDS = 3
"""For the errors of the requests that are cut off to reach their clients."""


class Server:
    """Listens at once, in a thread of its own, and answers 503 until `open` gives it a model."""

    def __init__(
        self, host: str, port: int, api_key: str | None = None, hosts: Sequence[str] = (), origins: Sequence[str] = ()
    ) -> None:
        listener = _listen(host, port)
        address, self.port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"
        self.is_local = ipaddress.ip_address(address).is_loopback
        self._desk: Desk | None = None
        names = [*map(host_name, (host, *hosts))] if self.is_local and api_key is None else None
        app = build_app(lambda: self._desk, api_key, names, [_checked_origin(origin) for origin in origins])
        # A router keeps idle connections for a minute or so, and one that we close first may lose a request.
        config = uvicorn.Config(
            app, http=_Protocol, log_level="warning", ws="none", lifespan="off", timeout_keep_alive=120
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), name="http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(at_once=True)
        self.wait()
        if self._desk:
            self._desk.close()

    def open(self, served: Served) -> None:
        _ = served.markup  # The first chat would wait for it.
        self._desk = Desk(served)

    def stop(self, at_once: bool = False) -> None:
        """Take no more requests, and let the running ones end."""
        self._uvicorn.should_exit = True
        self._uvicorn.force_exit |= at_once

    @property
    def is_stopping(self) -> bool:
        return self._uvicorn.should_exit

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has stopped."""
        self._thread.join(seconds)
        return not self._thread.is_alive()


class _Protocol(H11Protocol):
    """Closes a connection whose headers do not come in time. uvicorn would wait for ever."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch(False)

    def _watch(self, awaits_headers: bool) -> None:
        if awaits_headers:
            self._deadline = self._deadline or self.loop.call_later(MOST_HEADER_SECONDS, self.transport.close)
        elif self._deadline:
            self._deadline.cancel()
            self._deadline = None


def _checked_origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin := origin.lower().removesuffix("/")):
        raise InputError(f"--allow-origin is {origin!r}. Give a scheme and a host, as in http://localhost:3000, or *.")
    return origin


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 comes first, since many clients try nothing else for localhost.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from None
    # Connections inherit these. asyncio sets the first only on the sockets that it makes itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Drops a client that takes none of what is waiting for it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * MOST_STALLED_SECONDS)
    return listener


def supervise(server: Server, engine: Engine, drain_seconds: float) -> str | None:
    """Returns when the server has stopped, with what went wrong if anything did."""
    healthy_at, fault = time.monotonic(), None
    while not server.wait(_TICK_SECONDS) and not server.is_stopping and not fault:
        trouble = engine.pulse.trouble
        healthy_at = healthy_at if trouble else time.monotonic()
        if not engine.alive:
            fault = "the engine has stopped. Its error is above."
        elif trouble and time.monotonic() - healthy_at > MOST_TROUBLE_SECONDS:
            fault = trouble
        elif engine.pulse.failures and not engine.stats().running + engine.stats().waiting:
            _try_a_step(engine)
    server.stop()
    if not server.wait(0 if fault else drain_seconds):
        engine.stop()
        server.wait(_LAST_SECONDS)
    return fault


def _try_a_step(engine: Engine) -> None:
    """Tells a failing device from failing requests, and does so when a router sends no more."""
    with suppress(Error):
        engine.submit([engine.prepare(Request(engine.encode("a"), max_tokens=1))], lambda *_: None)
