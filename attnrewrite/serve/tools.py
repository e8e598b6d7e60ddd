"""Which tools a request offers, and which of them may or must be called."""

from dataclasses import dataclass
from typing import Any, Self

from attnrewrite.engine.requests import checked_schema
from attnrewrite.serve.bodies import ChatBody, Tool
from attnrewrite.serve.refusals import Refusal


@dataclass(frozen=True)
class Offer:
    tools: list[Tool]
    """Those that the model is shown."""
    allowed: list[Tool]
    must_call: bool
    several_calls: bool

    @classmethod
    def of(cls, body: ChatBody) -> Self:
        choice, by_name = body.tool_choice, {tool.function.name: tool for tool in body.tools}
        if len(by_name) < len(body.tools):
            raise Refusal("two tools have the same name", "tools")
        if choice == "none":
            return cls([], [], False, False)
        if isinstance(choice, str):
            mode, names = choice, list(by_name)
        elif choice.function:
            mode, names = "named", [choice.function.name]
        else:
            mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        if unknown := [name for name in names if name not in by_name]:
            raise Refusal(f"tool_choice names {unknown[0]}, which is not among the tools", "tool_choice")
        if mode == "required" and not names:
            raise Refusal('tool_choice is "required", and there are no tools', "tool_choice")
        # Under a grammar, a weak model that may go on calling often never stops.
        several = mode == "auto" if body.parallel_tool_calls is None else body.parallel_tool_calls and mode != "named"
        return cls(body.tools, [by_name[name] for name in names], mode != "auto", several)

    @property
    def strict(self) -> list[str]:
        return [tool.function.name for tool in self.allowed if tool.function.strict]

    def described(self) -> list[dict[str, Any]]:
        return [tool.model_dump() for tool in self.tools]

    def schemas(self) -> dict[str, Any]:
        schemas = {tool.function.name: tool.function.parameters for tool in self.allowed}
        checked_schema(schemas if self.must_call else {name: schemas[name] for name in self.strict})
        return schemas
