"""The model behind the routes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from attnrewrite.engine.engine import Engine
from attnrewrite.markup.formats import Markup
from attnrewrite.markup.response_templates import with_marks_of
from attnrewrite.serve.refusals import Refusal
from attnrewrite.support.limits import MOST_SERVED_PROMPT_TOKENS


@dataclass(frozen=True)
class Served:
    name: str
    engine: Engine
    chat_template: Any
    """The tokenizer's: a text, several by name, or None."""
    response_template: dict[str, Any] | None = None
    """How to find reasoning and tool calls in a reply, in the format of transformers."""
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def token_bytes(self) -> Callable[[int], bytes]:
        return cache(self.engine.token_bytes)

    @cached_property
    def markup(self) -> Markup:
        inferred = self.engine.markup
        return with_marks_of(self.response_template, inferred) if self.response_template else inferred

    @property
    def max_length(self) -> int:
        return min(self.engine.max_length, MOST_SERVED_PROMPT_TOKENS)

    def check_name(self, name: str | None) -> None:
        if name not in (None, "", self.name):
            message = f"the model here is {self.name!r}, and not {name!r}"
            raise Refusal(message, "model", status=404, code="model_not_found")

    def card(self) -> dict[str, Any]:
        card = {"id": self.name, "object": "model", "created": self.created, "owned_by": "attnrewrite"}
        return card | {"max_model_len": self.max_length}
