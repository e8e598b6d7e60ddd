"""The routes."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from attnrewrite.serve.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from attnrewrite.serve.choices import ChatCompletion, TextCompletion
from attnrewrite.serve.desk import Desk
from attnrewrite.serve.exchange import Route
from attnrewrite.serve.guard import KeyGuard, SiteGuard
from attnrewrite.serve.prompting import detokenize, tokenize
from attnrewrite.serve.refusals import Refusal, refusal_for
from attnrewrite.serve.response_body import ResponseBody
from attnrewrite.serve.responses import ResponseCompletion

_ROUTES = {
    "/v1/chat/completions": (ChatBody, ChatCompletion),
    "/v1/completions": (CompletionBody, TextCompletion),
    "/v1/responses": (ResponseBody, ResponseCompletion),
    "/tokenize": (TokenizeBody, tokenize),
    "/detokenize": (DetokenizeBody, detokenize),
}


def build_app(
    current_desk: Callable[[], Desk | None], api_key: str | None, hosts: Sequence[str] | None, origins: Sequence[str]
) -> FastAPI:
    """`current_desk` gives None until the model is warm. `hosts` and `origins` are as SiteGuard takes them."""
    # Bodies are parsed off the event loop, so FastAPI's pages of docs would have nothing to say about them.
    app = FastAPI(openapi_url=None)
    if api_key is not None:
        app.add_middleware(KeyGuard, key=api_key)
    if origins:  # Outside the key's guard, since a browser's preflight has no key.
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(SiteGuard, hosts=hosts, origins=origins)

    def warm_desk() -> Desk:
        if (desk := current_desk()) is None:
            raise Refusal("the model is still loading. Try again when /health answers 200.", status=503)
        return desk

    def live_desk() -> Desk:
        if not (desk := warm_desk()).served.engine.alive:
            raise Refusal("the engine has stopped. Look at the server's output, and start it again.", status=503)
        return desk

    for path, (body, prepare) in _ROUTES.items():
        app.add_route(path, Route(live_desk, body, prepare), ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [warm_desk().served.card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        warm_desk().served.check_name(name)
        return warm_desk().served.card()

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        if trouble := live_desk().served.engine.pulse.trouble:
            raise Refusal(f"{trouble}. Look at the server's output.", status=503)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(warm_desk().metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Exception) -> Response:
        return refusal_for(error).response(getattr(error, "headers", None))

    return app
