"""The socket, and uvicorn on it."""

import ipaddress
import socket
import threading
from typing import Self

import uvicorn

from attnrewrite.errors import InputError
from attnrewrite.limits import MOST_STALLED_SECONDS
from attnrewrite.serve.app import build_app
from attnrewrite.serve.exchange import Desk
from attnrewrite.serve.served import Served


class Server:
    """Listens at once, in a thread of its own, and answers 503 until `open` gives it a model."""

    def __init__(self, host: str, port: int, api_key: str | None = None) -> None:
        listener = _listen(host, port)
        address, self.port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"
        self.is_local = ipaddress.ip_address(address).is_loopback
        self._desk: Desk | None = None
        app = build_app(lambda: self._desk, api_key)
        # A router keeps idle connections for a minute or so, and one that we close first may lose a request.
        config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", timeout_keep_alive=120)
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), name="http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(at_once=True)
        self.wait()
        if self._desk:
            self._desk.workers.shutdown(cancel_futures=True)

    def open(self, served: Served) -> None:
        self._desk = Desk(served)

    def stop(self, at_once: bool = False) -> None:
        """Take no more requests, and let the running ones end."""
        self._uvicorn.should_exit = True
        self._uvicorn.force_exit |= at_once

    def wait(self) -> None:
        self._thread.join()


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
