"""Which tools a request offers, and whether a call is forced."""

from dataclasses import dataclass
from typing import Any, Self

from attnrewrite.serve.bodies import ChatBody, NamedTool, Tool
from attnrewrite.serve.refusals import Refusal

_OTHERWISE = 'Set tool_choice to "required" or name a function'


@dataclass(frozen=True)
class Offer:
    tools: list[Tool]
    """Those that the model is shown."""
    forced: list[Tool]
    """If there are any, the whole reply is a call of one of them."""

    @classmethod
    def of(cls, body: ChatBody, response_template: dict[str, Any] | None) -> Self:
        choice, by_name = body.tool_choice, {tool.function.name: tool for tool in body.tools}
        if len(by_name) < len(body.tools):
            raise Refusal("two tools have the same name", "tools")
        if isinstance(choice, NamedTool):
            if choice.function.name not in by_name:
                raise Refusal(f"tool_choice names {choice.function.name}, which is not among the tools", "tool_choice")
            return cls(body.tools, [by_name[choice.function.name]])
        if choice == "required":
            if not body.tools:
                raise Refusal('tool_choice is "required", and there are no tools', "tool_choice")
            return cls(body.tools, body.tools)
        if choice == "none" or not body.tools:
            return cls([], [])
        _check_free_choice(body, response_template)
        return cls(body.tools, [])

    def described(self) -> list[dict[str, Any]]:
        return [tool.model_dump() for tool in self.tools]

    def call_schema(self) -> dict[str, Any]:
        return {"anyOf": [_call_schema(index, tool) for index, tool in enumerate(self.forced)]}


def _call_schema(index: int, tool: Tool) -> dict[str, Any]:
    # With an id of their own, the parameters stay the root to which their references point.
    arguments = {"$id": f"https://tools.invalid/{index}", "type": "object", **tool.function.parameters}
    if arguments["type"] != "object":
        raise Refusal(f'the parameters of {tool.function.name} must have the type "object"', "tools")
    properties = {"name": {"const": tool.function.name}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _check_free_choice(body: ChatBody, response_template: dict[str, Any] | None) -> None:
    if not response_template or "tool_calls" not in response_template["fields"]:
        raise Refusal(
            'tool_choice "auto" needs a response template that finds tool calls, and this model has none. '
            f"{_OTHERWISE}, or start the server with --response-template FILE.",
            "tool_choice",
        )
    if any(tool.function.strict for tool in body.tools):
        raise Refusal(
            f'under tool_choice "auto" a call cannot be kept strict. {_OTHERWISE}, or drop `strict`.', "tools"
        )
    if body.response_format.type != "text":
        raise Refusal(
            'response_format leaves the model no way to call a tool. Drop it, or set tool_choice to "none".',
            "response_format",
        )
