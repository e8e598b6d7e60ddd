"""`attnrewrite serve`."""

import os
import re
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from attnrewrite.cli.console import note, stderr
from attnrewrite.cli.options import USUAL_POOL, file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import Error, InputError
from attnrewrite.support.files import read_json
from attnrewrite.support.limits import MOST_ROWS, MOST_TOKENS, check_bytes

if TYPE_CHECKING:
    from attnrewrite.engine.engine import Engine
    from attnrewrite.plan.plan import Plan
    from attnrewrite.serve.server import Server

_KEY_VARIABLE = "ATTNREWRITE_API_KEY"
_EXTRA = ("fastapi", "llguidance", "prometheus_client", "uvicorn")
_CLOSING_SECONDS = 10


def serve(
    source: Source,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    cache_bytes: Annotated[
        str | None, Option(metavar="SIZE", help=f"The memory for all requests' caches. {USUAL_POOL}")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help=f"Guards every route but /health. Default: ${_KEY_VARIABLE}.")
    ] = None,
    served_name: Annotated[
        str | None, Option(metavar="NAME", help="What clients call the model. Default: MODEL.")
    ] = None,
    response_template: Annotated[
        Path | None, file_option("JSON that finds tool calls and reasoning in a reply. Default: worked out.")
    ] = None,
    fuse: Annotated[
        bool | None, Option(help="Start more slowly, and run faster. Default: the plan's.", show_default=False)
    ] = None,
    max_length: Annotated[
        int | None,
        length_option(
            "The longest prompt with its answer. Default, with no window: the trained length.", MOST_TOKENS, 2
        ),
    ] = None,
    max_running: Annotated[int, Option(min=1, max=MOST_ROWS, metavar="N", help="The most choices in a step.")] = 64,
    drafts: Annotated[
        int | None,
        Option(
            min=0, max=MOST_ROWS, metavar="N", help="The most tokens drafted from a request's text. Default: what pays."
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A web page that may use the server, or * for any.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name under which a proxy reaches a server on loopback.")
    ] = None,
    drain_seconds: Annotated[
        int, Option(min=0, max=86400, metavar="N", help="How long requests may go on after SIGTERM.")
    ] = 25,
) -> None:
    """Serve the model through OpenAI's API."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise Error(f"serve needs {', '.join(missing)}. Install the extra: pip install 'attnrewrite[serve]'")
    key = _checked_key(os.environ.get(_KEY_VARIABLE) if api_key is None else api_key)
    pool_bytes = None if cache_bytes is None else check_bytes("--cache-bytes", cache_bytes)
    template = read_json(response_template, "the response template") if response_template else None

    from attnrewrite.engine.engine import Engine
    from attnrewrite.hf.images import tokenizer_of
    from attnrewrite.markup.response_templates import check_response_template
    from attnrewrite.model import parts_of
    from attnrewrite.serve.served import Served
    from attnrewrite.serve.server import Server, supervise

    plan = plan_to_serve(source, fuse)
    if int(os.environ.get("RANK", 0)):
        return _follow(Engine(source.compile(plan), source.load_tokenizer(), pool_bytes, max_running))
    _allow_many_files()
    with Server(host, port, key, allow_host or (), allow_origin or ()) as server:
        if key is None and not server.is_local:
            note(f"Anyone who can reach {server.url} can use the model. --api-key guards it.", "yellow")
        processor = _processor(source)
        tokenizer = tokenizer_of(processor)
        template = getattr(tokenizer, "response_template", None) if template is None else template
        if template is not None:
            check_response_template(template)
        fast = source.compile(plan)
        if max_length is None and plan.window is None:
            max_length = parts_of(fast).planned.trained_length
        with Engine(fast, processor, pool_bytes, max_running, max_length=max_length, drafts=drafts) as engine:
            with stderr.status("Warming up"):
                engine.warm_up()
            served = Served(served_name or source.model, engine, getattr(tokenizer, "chat_template", None), template)
            _on_signals(_stopper(server))
            server.open(served)
            note(f"Serving {served.name} at {server.url}/v1", "bold")
            fault = supervise(server, engine, drain_seconds)
            _close_in_time(engine, fault)
    if fault:
        raise Error(fault)


def _allow_many_files() -> None:
    """With the usual 1,024, idle connections could take them all."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _close_in_time(engine: "Engine", fault: str | None) -> None:
    """A step that hangs cannot be interrupted, and Python would wait for it."""
    (closing := threading.Thread(target=engine.close, daemon=True)).start()
    closing.join(_CLOSING_SECONDS)
    if closing.is_alive():
        note(f"error: {fault or 'the last step did not end in time'}", "red")
        os._exit(1)


def _processor(source: Source) -> Any:
    """The model's processor if it can read images, and else its tokenizer."""
    if source.takes_images():
        try:
            return source.load_processor()
        except InputError as error:
            note(f"Serving text only: {error}", "yellow")
    return source.load_tokenizer()


def _checked_key(key: str | None) -> str | None:
    # An empty key is most likely a variable that was not set, and must not leave the server open.
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"the API key (--api-key or {_KEY_VARIABLE}) must be ASCII, with no spaces, and not empty")
    return key


def plan_to_serve(source: Source, fuse: bool | None, **_: Any) -> "Plan":
    plan = source.load_plan()
    return plan if fuse is None else replace(plan, fuse=fuse)


def _follow(engine: "Engine") -> None:
    # torchrun signals every rank, and the first one needs the others until its requests have ended.
    _on_signals(signal.SIG_IGN)
    with engine:
        engine.follow()


def _stopper(server: "Server") -> Callable[[int, Any], None]:
    received: list[int] = []

    def stop(number: int, _: Any) -> None:
        server.stop(at_once=bool(received) and number == signal.SIGINT)
        received.append(number)

    return stop


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
