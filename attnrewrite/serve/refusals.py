"""Errors, in the form that OpenAI's clients read."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from attnrewrite.engine.requests import EngineStopped, QueueFull
from attnrewrite.errors import BackendUnavailable, ContextOverflow, InputError, UnsupportedModel
from attnrewrite.markup.messages import BadMessage

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_LONGEST_MESSAGE = 1000
"""A message may quote the input, which may be huge."""


class Refusal(Exception):
    """Why a request gets no answer. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def content(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.content(), self.status, headers)


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.detail, status=error.status_code)
        case ContextOverflow():
            return Refusal(str(error), code="context_length_exceeded")
        case BadMessage():
            return Refusal(str(error), error.place)
        case EngineStopped():
            return Refusal(str(error), status=503)
        case QueueFull():
            return Refusal(str(error), status=429, code="queue_full")
        case InputError() | UnsupportedModel() | BackendUnavailable():  # The last two come from a request's images.
            return Refusal(str(error))
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return Refusal(f"the server failed: {type(error).__name__}: {error}", status=500)
