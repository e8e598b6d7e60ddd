"""Watches a server until it has been told to stop, or its engine is lost."""

import time
from contextlib import suppress

from attnrewrite.engine.engine import Engine
from attnrewrite.engine.requests import Request
from attnrewrite.errors import Error
from attnrewrite.serve.server import Server

MOST_TROUBLE_SECONDS = 30
_TICK_SECONDS = 0.25
_LAST_SECONDS = 3
"""For the errors of the requests that are cut off to reach their clients."""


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
