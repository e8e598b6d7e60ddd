"""Writes the grammars that hold a reply to its schemas, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from attnrewrite.errors import InputError
from attnrewrite.markup.formats import ANY_NUMBER, ANY_WORD, Markup, Opening, Parameters
from attnrewrite.markup.schemas import (
    ANNOTATIONS,
    Schema,
    is_any_string,
    listed_strings,
    options_of,
    properties_of,
    types_of,
)

_WILDCARDS = {ANY_WORD: "/[a-zA-Z0-9]{1,9}/", ANY_NUMBER: "/[0-9]{1,3}/"}
_SPACE = r"/[ \n]{1,2}/?"
# Given free white space, a small model may write nothing else.
_COMPACT = {"whitespace_flexible": False}
_SPACED = _COMPACT | {"item_separator": ", ?", "key_separator": ": ?"}
_MOST_COPIED_BYTES = 2**21
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$schema", *_DEFINITIONS}


def schema_grammar(schema: Mapping[str, Any]) -> str:
    return json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": _COMPACT}}]})


def reply_grammar(
    markup: Markup, stage: Opening, schema: Schema | None, tools: Mapping[str, Schema], several_calls: bool
) -> str:
    """Any reasoning, and then either an answer that follows `schema` or calls of the tools."""
    writer, calls, options = _Writer(markup), markup.calls, []
    if schema is not None:
        opening = f"({writer.mark(markup.answer_opening)})?" if markup.answer_opening else ""
        options.append(f"{opening} {writer.json(schema, _COMPACT)}")
    if tools:
        call = writer.call(tools)
        others = f"({writer.mark(calls.separator)} {call})*" if several_calls and calls.separator is not None else ""
        options.append(f"{writer.mark(calls.opening.lstrip())} {call} {others} {writer.mark(calls.closing)}")
    before = _SPACE if tools and markup.marks_answers else ""
    if markup.reasoning and stage is not Opening.ANSWER:
        reasoning = f"{writer.text_through(markup.reasoning.closing)} {_SPACE}"
        opened = f"{_SPACE} {writer.mark(markup.reasoning.opening)} {reasoning} | {before or writer.mark('')}"
        before = writer.rule(reasoning if stage is Opening.REASONING else opened)
    return writer.source(f"{before} ({' | '.join(options)})")


def call_grammar(markup: Markup, tools: Mapping[str, Schema]) -> str:
    """One call, from its name on. What follows it is there too, since a token may reach into that."""
    writer, calls = _Writer(markup), markup.calls
    return writer.source(f"{writer.call(tools)} ({writer.mark(calls.closing)} | {writer.mark(calls.separator or '')})")


def split_at_tokens(markup: Markup, text: str) -> list[str]:
    """llguidance takes an added token only by its id. They are the odd items."""
    tokens = sorted((token for token in markup.tokens if token in text), key=len, reverse=True)
    return list(regex.split(f"({'|'.join(map(regex.escape, [*tokens, *_WILDCARDS]))})", text))


class _Writer:
    """Each method gives an expression. Users' schemas stay JSON, and their names and values are quoted as JSON."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._copied = 0
        self._rules: list[str] = []
        self._schemas: list[dict[str, Any]] = []

    def source(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._schemas]})

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        self._rules.append(f"{(name := f'{prefix}{len(self._rules)}')}{options}: {body}")
        return name

    def json(self, schema: Schema, spacing: Mapping[str, Any] = _SPACED) -> str:
        name = f"schema{len(self._schemas)}"
        self._schemas.append({"name": name, "json_schema": {**schema, "x-guidance": spacing}})
        return f"@{name}"

    def mark(self, text: str) -> str:
        pieces = split_at_tokens(self._markup, text)
        return " ".join(self._piece(piece, index % 2) for index, piece in enumerate(pieces) if piece) or '""'

    def _piece(self, piece: str, is_token: int) -> str:
        if not is_token:
            return json.dumps(piece, ensure_ascii=False)
        return _WILDCARDS.get(piece) or f"<[{self._markup.tokens[piece]}]>"

    def text_through(self, mark: str) -> str:
        """Any text, and the first such mark after it."""
        plain, *others = split_at_tokens(self._markup, mark := mark.strip())
        spelling = "".join(rf"\x{{{ord(character):x}}}" for character in plain or others[0])
        if plain:
            return f"{self.rule(f'/(?s:.*){spelling}/', '[lazy]')} {self.mark(mark.removeprefix(plain))}"
        # The reader would take the token's spelling in ordinary tokens for the token.
        return f"{self.rule(f'/(?s:.+)/ & ~/(?s:.*){spelling}(?s:.*)/', prefix='TEXT')}? {self.mark(mark)}"

    def call(self, tools: Mapping[str, Schema]) -> str:
        calls, options = self._markup.calls, []
        for name, schema in tools.items():
            if schema.get("type", "object") != "object":
                raise InputError(f'the parameters of {name} must have the type "object"')
            if calls.parameters:
                arguments = self._parameters(name, schema, calls.parameters)
            else:
                arguments = f"{self.mark(calls.middle)} {self.json(schema | {'type': 'object'})}"
            # Some models put a space after the name, where their template has none.
            space = '" "?' if calls.middle.startswith("<") else ""
            options.append(f"{json.dumps(name)} {space} {arguments}")
        return self.rule(" | ".join(options))

    def _parameters(self, name: str, root: Schema, tags: Parameters) -> str:
        required = root.get("required", [])
        is_listed = isinstance(required, list) and all(
            isinstance(x, str) and x in properties_of(root) for x in required
        )
        if unknown := sorted(root.keys() - _PLAIN_OBJECT) or ["required"] * (not is_listed):
            raise InputError(
                f"this model writes arguments one by one, so they cannot be held to `{unknown[0]}` at the top of the "
                f"parameters of {name}. List each under `properties`."
            )
        between, end = (self.mark(text.removeprefix(tags.after_value)) for text in (tags.between, tags.end))
        first, rest = self.mark(tags.none), end
        for key, schema in reversed(properties_of(root).items()):
            if not regex.fullmatch(r"[\w.$@/-]{1,128}", key):
                raise InputError(f"this model cannot write the name of the parameter {key[:50]!r}. Use a plain word.")
            member = self.rule(f"{json.dumps(key, ensure_ascii=False)} ({self._value(schema, root, tags)}) {rest}")
            first = self.rule(f"{self.mark(tags.first)} {member}" + f" | {first}" * (key not in required))
            rest = self.rule(f"{between} {member}" + f" | {rest}" * (key not in required))
        return first

    def _value(self, schema: Any, root: Schema, tags: Parameters) -> str:
        """Strings and booleans are written as the template would. Any other value is JSON, which has its own checks."""
        to_string, to_value, after = self.mark(tags.to_string), self.mark(tags.to_value), self.mark(tags.after_value)
        is_bare = len(tags.quote or tags.after_value.strip()) > 1
        if is_bare and (values := listed_strings(schema, root)):
            listed = " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
            return f"{to_string} ({listed}) {self.mark(tags.quote)} {after}"
        if is_bare and is_any_string(schema, root):
            text = f"{self.text_through(tags.quote)} {after}" if tags.quote else self.text_through(tags.after_value)
            takes_null = "null" in types_of(schema, root) and tags.to_string != tags.to_value
            return f"{to_string} {text}" + f' | {to_value} ("null" | "None") {after}' * takes_null
        if options_of(schema, root) == [{"type": "boolean"}]:
            return f'{to_value} ("true" | "false" | "True" | "False") {after}'
        return f"{to_value} {self.json(self._by_itself(schema, root))} {after}"

    def _by_itself(self, schema: Any, root: Schema) -> Schema:
        """If it has references, it takes a copy of the root to which they point."""
        if '"$ref"' not in json.dumps(schema):
            return {"allOf": [schema]}
        text = json.dumps({"allOf": [schema], "$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        self._copied += len(text)
        if self._copied > _MOST_COPIED_BYTES:
            raise InputError("too many of the tools' parameters have references. Use fewer, or smaller schemas.")
        return dict(json.loads(text))
