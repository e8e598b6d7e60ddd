"""Reads replies by a response template, in the format of transformers' response parser."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from attnrewrite.errors import InputError
from attnrewrite.markup.formats import CallFormat, Markup, Reasoning
from attnrewrite.markup.replies import Arguments, CallEnd, CallStart, Content, Event, Reader, Thought, read_whole
from attnrewrite.markup.samples import KEYS, NAMES, STRING, TOOLS

Json = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking")


class TemplateReader(Reader):
    """From a call that is malformed or cut off onwards, the text is content."""

    def __init__(self, template: Json, prompt: str, tools: list[Any], several_calls: bool = True) -> None:
        fields = {name: field for name, field in template["fields"].items() if tools or name != "tool_calls"}
        self._parser = _parser(template | {"fields": fields}, prompt, tools) if fields else None
        self._stripped = {name for name, field in fields.items() if field.get("content_args", {}).get("strip", True)}
        self._several_calls = several_calls
        self._text = ""
        self._taken = 0
        """How much of the text the parser has given back."""
        self._spaces: dict[str, str] = {}
        """For each field that has begun, the spaces that are shown only if more text follows."""

    def read(self, text: str) -> list[Event]:
        self._text += text
        return super().read(text) if self._parser is None else self._run(text, False, False)

    def close(self, is_cut_off: bool = False) -> list[Event]:
        return [] if self._parser is None or self.is_done else self._run("", True, is_cut_off)

    def _run(self, text: str, is_last: bool, is_cut_off: bool) -> list[Event]:
        assert self._parser is not None
        events: list[Event] = []
        try:
            for event in self._parser.finalize()[1] if is_last else self._parser.feed(text):
                if is_cut_off and event["field"] == "tool_calls":
                    raise ValueError("some formats read half a call as a whole one")
                events += () if self.is_done else self._events(event)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._parser, spaces, self.settled = None, self._spaces.get("content", ""), len(self._text)
            return [*events, Content(spaces + self._text[self._taken :], self._taken - len(spaces))]
        return events

    def _events(self, event: Json) -> Iterator[Event]:
        field = event["field"]
        if event["type"] == "region_chunk" and field in ("content", *_REASONING_FIELDS) and not event["dirty"]:
            self._taken = max(self._text.find(event["text"], self._taken), self._taken) + len(event["text"])
            text = self._trimmed(field, event["text"])
            self.settled = self._taken - len(self._spaces.get(field, "")) * (field == "content")
            if text:
                yield Content(text, self.settled - len(text)) if field == "content" else Thought(text)
        elif event["type"] == "region_close" and field == "tool_calls":
            calls = list(_calls(event["value"]))
            self._taken, self.is_done = len(self._text), bool(calls) and not self._several_calls
            for name, arguments in calls[: None if self._several_calls else 1]:
                yield from (CallStart(name), Arguments(arguments), CallEnd())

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


def with_marks_of(template: Json, markup: Markup) -> Markup:
    """A grammar needs marks that are plain text. Those of the response template come before the chat template's."""
    fields = template["fields"]
    for name in _REASONING_FIELDS:
        match fields.get(name):
            case {"open": str(opening), "close": str(closing)} if opening.strip() and closing.strip():
                key = markup.reasoning.key if markup.reasoning else name
                markup = replace(markup, reasoning=Reasoning(opening.strip(), closing.strip(), key))
    match fields.get("tool_calls"):
        case {"open": str(opening), "close": str(closing)} if opening.strip() not in markup.calls.opening:
            first, arguments = opening + '{"name": "', {KEYS[0]: STRING}
            calls = CallFormat(first, '", "arguments": ', f"}}{closing}\n{first}", "}" + closing)
            sample = first + NAMES[0] + calls.middle + json.dumps(arguments) + calls.closing
            if read_whole(TemplateReader(template, "", TOOLS), [sample]).calls == [(NAMES[0], arguments)]:
                markup = replace(markup, calls=calls)
    return markup
