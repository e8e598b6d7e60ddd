"""The body of /v1/responses, which is read as the chat that means the same."""

from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from attnrewrite.serve.bodies import NOT_HONOURED, ChatBody, Parsed
from attnrewrite.serve.completion import PASSED_ON, Json
from attnrewrite.serve.refusals import Refusal

_AS_IN_A_CHAT = PASSED_ON | {"model", "stream", "seed", "top_k", "stop_token_ids"}
_AS_IN_A_CHAT |= {"parallel_tool_calls", "chat_template_kwargs"}
_NO_STATE = "Nothing is stored here, so send the whole talk as `input`."


class ResponseBody(Parsed):
    model_config: ClassVar = Parsed.model_config | {"extra": "allow"}
    not_honoured: ClassVar = NOT_HONOURED | {
        **dict.fromkeys(("prompt", "max_tool_calls", "context_management"), ()),
        **{"background": (False,), "truncation": ("disabled",), "n": (1,)},
    }

    input: str | list[Any]
    instructions: str | None = None
    tools: list[Any] = Field(default=[])
    tool_choice: Any = "auto"
    text: Json = Field(default={})
    reasoning: Json = Field(default={})
    max_output_tokens: Any = None
    top_logprobs: Any = None
    include: list[Any] = Field(default=[])
    metadata: Json = Field(default={})

    @property
    def slow_work(self) -> str:
        return self.chat.slow_work

    @cached_property
    def chat(self) -> ChatBody:
        given = self.model_dump(include=_AS_IN_A_CHAT | {"previous_response_id", "conversation"})
        if name := min(given.keys() & {"previous_response_id", "conversation"}, default=None):
            raise Refusal(f"{name} is not supported. {_NO_STATE}", name)
        if self.text.get("verbosity") not in (None, "medium"):
            raise Refusal("text.verbosity is not supported here. Leave it out.", "text.verbosity")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        fields = {
            "messages": system + _messages(items),
            "tools": [_tool(tool, f"tools.{index}") for index, tool in enumerate(self.tools)],
            "tool_choice": _tool_choice(self.tool_choice),
            "response_format": _response_format(self.text.get("format")),
            "reasoning_effort": self.reasoning.get("effort"),
            "max_completion_tokens": self.max_output_tokens,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }
        return ChatBody.of(given | fields)


def _messages(items: list[Any]) -> list[Json]:
    """The reasoning, the text and the calls of one reply are items of their own, and become one message."""
    talk: list[Json] = []

    def reply(*later: str) -> Json:
        """The message to add to. A new one begins if the last has a part that comes later in a reply."""
        if not talk or talk[-1]["role"] != "assistant" or talk[-1].keys() & set(later):
            talk.append({"role": "assistant"})
        return talk[-1]

    for index, item in enumerate(items):
        place = f"input.{index}"
        match {"type": "message"} | item if isinstance(item, dict) else None:
            case {"type": "message" | None, "role": "assistant", "content": content}:
                reply("content", "tool_calls")["content"] = _content(content, place)
            case {"type": "message" | None, "role": role, "content": content}:
                talk.append({"role": role, "content": _content(content, place)})
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                texts = (
                    [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
                )
                if text := "\n".join(text for text in texts if isinstance(text, str)):
                    reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case {"type": "function_call", "name": name, "call_id": call_id}:
                call = {"id": call_id, "function": {"name": name, "arguments": item.get("arguments")}}
                reply().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                talk.append({"role": "tool", "tool_call_id": call_id, "content": _content(output, place)})
            case {"type": "item_reference"}:
                raise Refusal(f"{place}: a reference is not supported. {_NO_STATE}", place)
            case _:
                raise Refusal(f"{place}: it must be a message, reasoning, function_call or function_call_output", place)
    return talk


def _content(given: Any, place: str) -> Any:
    def part(own: Any) -> Any:
        match own:
            case {"type": "input_image", "image_url": str(url)}:
                return {"type": "image_url", "image_url": {"url": url}}
            case {"text": str()} | {"type": "refusal"}:
                return own
        raise Refusal(f"{place}: each part must be text, or an input_image with an image_url", place)

    return list(map(part, given)) if isinstance(given, list) else given


def _tool(given: Any, place: str) -> Json:
    if not isinstance(given, dict) or given.get("type") != "function":
        raise Refusal(f'{place}: only tools of the type "function" are supported', place)
    return {"function": given}


def _tool_choice(given: Any) -> Any:
    match given:
        case {"type": "function"}:
            return {"function": given}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return {"allowed_tools": given | {"tools": [_tool(tool, "tool_choice.tools") for tool in tools]}}
    return given


def _response_format(given: Any) -> Any:
    is_schema = isinstance(given, dict) and given.get("type") == "json_schema"
    return {"type": "json_schema", "json_schema": given} if is_schema else given
