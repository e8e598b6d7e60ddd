"""Readers divide a reply's text, as it comes, into deltas of content, reasoning and tool calls."""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from attnrewrite.errors import InputError
from attnrewrite.serve.completion import Json

_TEXT_FIELDS = {"content": "content", **dict.fromkeys(("reasoning_content", "thinking"), "reasoning_content")}
"""The names that response templates give to text, and ours."""
_CALL_OPENING = re.compile(r'\s*{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"arguments"\s*:\s*(?={)')


class Reader:
    """Takes all text as content."""

    calls = 0

    def read(self, text: str, finish_reason: str | None) -> list[Json]:
        return [{"content": text}]

    def _call(self, name: str, arguments: str) -> Json:
        call = {"index": self.calls, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self.calls += 1
        return {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]}


class ForcedCallReader(Reader):
    """For a reply that follows `Offer.call_schema`."""

    _held = ""

    def read(self, text: str, finish_reason: str | None) -> list[Json]:
        deltas = []
        self._held += text
        if not self.calls:
            if not (opening := _CALL_OPENING.match(self._held)):
                return []
            deltas, self._held = [self._call(opening[1], "")], self._held[opening.end() :]
        # The last brace of all closes the call, and not its arguments.
        arguments = self._held if finish_reason == "length" else self._held.removesuffix("}")
        self._held = self._held[len(arguments) :]
        return [*deltas, {"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]}] if arguments else deltas


class TemplateReader(Reader):
    """Follows a response template. From a call that is malformed or cut off onwards, the text is content."""

    def __init__(self, template: Json, prompt: str, tools: list[Any], several_calls: bool) -> None:
        fields = {name: field for name, field in template["fields"].items() if tools or name != "tool_calls"}
        self._parser = _parser(template | {"fields": fields}, prompt, tools) if fields else None
        self._stripped = {name for name, field in fields.items() if field.get("content_args", {}).get("strip", True)}
        self._several_calls = several_calls
        self._unshown = ""
        self._spaces: dict[str, str] = {}
        """For each field that has begun, the spaces that are shown only if more text follows."""

    def read(self, text: str, finish_reason: str | None) -> list[Json]:
        if self._parser is None:
            return super().read(text, finish_reason)
        self._unshown += text
        deltas: list[Json] = []
        try:
            for event in self._parser.feed(text):
                deltas += self._deltas(event)
            for event in self._parser.finalize()[1] if finish_reason else ():
                if finish_reason == "length" and event["field"] == "tool_calls":
                    raise ValueError("some formats read half a call as a whole one")
                deltas += self._deltas(event)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._parser = None
            deltas.append({"content": self._spaces.get("content", "") + self._unshown})
        return deltas

    def _deltas(self, event: Json) -> Iterator[Json]:
        field = event["field"]
        if event["type"] == "region_chunk" and field in _TEXT_FIELDS and not event["dirty"]:
            self._unshown = self._unshown.partition(event["text"])[2]
            yield {_TEXT_FIELDS[field]: self._trimmed(field, event["text"])}
        elif event["type"] == "region_close" and field == "tool_calls":
            calls = list(_calls(event["value"]))
            self._unshown = ""
            yield from (self._call(*call) for call in calls if self._several_calls or not self.calls)

    def _trimmed(self, field: str, text: str) -> str:
        """The parser strips a field once it is whole, which is too late for a stream."""
        if field not in self._stripped:
            return text
        text = self._spaces[field] + text if field in self._spaces else text.lstrip()
        if text:
            self._spaces[field] = text[len(text.rstrip()) :]
        return text.rstrip()


def _calls(value: Any) -> Iterator[tuple[str, str]]:
    for call in value if isinstance(value, list) else [value]:
        function = call["function"]
        if not isinstance(function["name"], str):
            raise TypeError("a function's name is a string")
        arguments = function.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        yield function["name"], json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)


def _parser(template: Json, prompt: str, tools: list[Any]) -> Any:
    try:
        return ResponseParser(template, prefix=prompt, tools=tools)
    except Exception as error:  # A template can hold anything.
        raise InputError(f"the response template is not usable: {error}") from None


def check_response_template(template: Json) -> None:
    _parser(template, "", [])


def joined(deltas: Sequence[Json]) -> Json:
    """One delta that says what these do in turn."""
    texts = {name: "".join(delta.get(name, "") for delta in deltas) for name in ("content", "reasoning_content")}
    calls: dict[int, Json] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if (call := calls.setdefault(part["index"], part)) is not part:
            call["function"]["arguments"] += part["function"]["arguments"]
    return {name: value for name, value in {**texts, "tool_calls": list(calls.values())}.items() if value}
