"""Checks messages in the form of OpenAI's API, and gives each thing one spelling."""

import json
from itertools import groupby
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.hf.text import Message, checked_text
from attnrewrite.support.limits import MOST_MESSAGES

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES["function"] = "tool"
_STRINGS = {"name": "name", "tool_call_id": "tool_call_id"}
_STRINGS |= dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "reasoning_content")


class BadMessage(InputError):
    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")
        self.place = place


def read_messages(given: Any, most: int = MOST_MESSAGES) -> list[Message]:
    """Content is a string, unless it has images. Arguments are a mapping, and every call and result has an id."""
    if not isinstance(given, list) or not 0 < len(given) <= most:
        example = '[{"role": "user", "content": "Hello"}]'
        raise BadMessage("messages", f"it must be a list such as {example}, of at most {most:,}")
    talk = [_message(turn, number) for number, turn in enumerate(given)]
    unanswered: dict[str, str] = {}
    for turn in talk:
        if turn["role"] == "assistant" and "tool_calls" in turn:
            unanswered = {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        elif turn["role"] == "tool":
            call_id = turn.setdefault("tool_call_id", next(iter(unanswered), "unmatched"))
            if name := unanswered.pop(call_id, None):
                turn.setdefault("name", name)
    return talk


def has_images(given: list[Any]) -> bool:
    """Of messages that have not been checked. Any part that is not text counts."""
    contents = (turn.get("content") for turn in given if isinstance(turn, dict))
    return any(_text_of(part) is None for parts in contents if isinstance(parts, list) for part in parts)


def with_reasoning(turn: Message, reasoning: str, key: str) -> Message:
    if key != "content":
        return turn | {key: reasoning}
    # With a `text`, the part does not count as an image.
    parts = [{"type": "thinking", "thinking": reasoning, "text": ""}, {"type": "text", "text": turn["content"] or ""}]
    return turn | {"content": parts}


def _message(given: Any, number: int) -> Message:
    place = f"messages.{number}"
    if not isinstance(given, dict):
        raise BadMessage(place, 'it must be an object with a "role", such as "user"')
    if not isinstance(given.get("role"), str) or not (role := _ROLES.get(given["role"])):
        raise BadMessage(f"{place}.role", "use system, developer, user, assistant or tool")
    if given.get("audio") is not None:
        raise BadMessage(f"{place}.audio", "the model reads no audio")
    if given.get("content") is None and role != "assistant":
        raise BadMessage(place, f"a {role} message needs `content`")
    turn = {"role": role, "content": _content(given.get("content"), role, f"{place}.content")}
    for key, own in _STRINGS.items():
        if text := _string(given, key, place):
            turn[own] = text
    if role == "assistant":
        turn["content"] += _string(given, "refusal", place)
    if not isinstance(calls := given.get("tool_calls") or [], list):
        raise BadMessage(f"{place}.tool_calls", "it must be a list")
    if calls := [*calls, *([{"function": given["function_call"]}] if given.get("function_call") else [])]:
        if role != "assistant":
            raise BadMessage(f"{place}.tool_calls", "only an assistant message has calls")
        ids = (f"{number:05}{index:04}" for index in range(len(calls)))
        turn["tool_calls"] = [_call(call, next(ids), f"{place}.tool_calls.{i}") for i, call in enumerate(calls)]
    return turn


def _string(given: dict[str, Any], key: str, place: str) -> str:
    if not isinstance(text := given.get(key), str | None):
        raise BadMessage(f"{place}.{key}", "it must be a string")
    return checked_text(text or "")  # JSON can spell half of a surrogate pair, which this refuses.


def _content(given: Any, role: str, place: str) -> Any:
    if not isinstance(given, list):
        return _string({"content": given}, "content", place.removesuffix(".content"))
    parts: list[Any] = []
    # A template would write neighbouring texts with nothing between them, and two halves could make a control token.
    for is_text, group in groupby(given, lambda part: _text_of(part) is not None):
        if is_text:
            parts.append({"type": "text", "text": checked_text("\n".join(map(_text_of, group)))})
        elif role == "user":
            parts += group
        else:
            raise BadMessage(place, f'each part of a {role} message must be {{"type": "text", "text": ...}}')
    return parts if any(_text_of(part) is None for part in parts) else "".join(part["text"] for part in parts)


def _text_of(part: Any) -> Any:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    return None


def _call(given: Any, spare_id: str, place: str) -> dict[str, Any]:
    match given:
        case {"function": {"name": str(name), **others}} if given.get("type") in (None, "function"):
            arguments: Any = others.get("arguments") or {}
        case _:
            raise BadMessage(place, 'it must be {"function": {"name": ..., "arguments": ...}}')
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps([name, {**arguments}], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        raise BadMessage(f"{place}.function.arguments", "it must be a JSON object, or the text of one") from None
    call_id = _string(given, "id", place) or spare_id
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
