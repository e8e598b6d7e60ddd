"""Turns a call's arguments into JSON as they come. Each reader gets the whole reply so far, and keeps its place."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import regex

from attnrewrite.markup.formats import SPACE, Parameters, pattern
from attnrewrite.markup.schemas import Schema, is_any_string, listed_strings, properties_of, type_of, types_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = regex.compile(r"""[^,:=\[\]{}()"']*""")
_IN_STRING = regex.compile(r"""[^\\"'\x00-\x1f]+|\\.|[^\\]""", regex.DOTALL)


class Malformed(Exception):
    pass


def parsed(text: str) -> Any:
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        raise Malformed from None
    return value


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ArgumentReader:
    def __init__(self, place: int, step: Callable[[str, bool], str | None]) -> None:
        self.place, self.is_whole = place, False
        self._step = step
        """Gives more of the JSON, or None to ask for more text."""

    def read(self, text: str, is_last: bool) -> str:
        pieces = []
        while not self.is_whole and (piece := self._step(text, is_last)) is not None:
            pieces.append(piece)
        return "".join(pieces)


class LiteralReader(ArgumentReader):
    """JSON stays as it is. Keys may also be bare, brackets round, and strings within ' or the model's own `quote`."""

    def __init__(self, place: int, quote: str = "") -> None:
        super().__init__(place, self._next)
        self._quotes = (quote or '"', '"', "'")
        self._open_quote = ""
        self._closers: list[str] = []

    def _next(self, text: str, _: bool) -> str | None:
        if self.place == len(text):
            return None
        if self._open_quote:
            return self._in_string(text)
        for quote in self._quotes:
            if text.startswith(quote, self.place):
                self._open_quote, self.place = quote, self.place + len(quote)
                return '"'
            if quote.startswith(text[self.place : self.place + len(quote)]):
                return None
        if (character := text[self.place]) not in ",:=[]{}()" and not character.isspace():
            return self._word(text)
        self.place += 1
        if character in "[{(":
            is_object = character == "{" or (character == "(" and not self._closers)
            self._closers.append("}" if is_object else "]")
            return "{" if is_object else "["
        if character in "]})":
            if not self._closers:
                raise Malformed
            self.is_whole = len(self._closers) == 1
            return self._closers.pop()
        return ":" if character == "=" else character

    def _word(self, text: str) -> str | None:
        found = _WORD.match(text, self.place)
        if not found or found.end() == len(text):
            return None
        self.place, word = found.end(), found[0].rstrip()
        if not self._closers:
            raise Malformed
        return f'"{_escaped(word)}"' if text[self.place] in ":=" else _PYTHON_WORDS.get(word, found[0])

    def _in_string(self, text: str) -> str | None:
        quote = self._open_quote
        if text.startswith(quote, self.place):
            self._open_quote, self.place = "", self.place + len(quote)
            return '"'
        if len(quote) > 1:  # Nothing is escaped within such a quote.
            found = regex.compile(regex.escape(quote)).search(text, self.place, partial=True)
            start, self.place = self.place, found.start() if found else len(text)
            return _escaped(text[start : self.place]) or None
        if not (found := _IN_STRING.match(text, self.place)):
            return None
        self.place, piece = found.end(), found[0]
        return "'" if piece == "\\'" else piece if piece[0] == "\\" else _escaped(piece)


class TagPatterns:
    def __init__(self, tags: Parameters) -> None:
        self.tags = tags
        self.lead = tags.to_value[len(tags.to_value.rstrip()) :]
        trail = tags.between[: -len(tags.between.lstrip())]
        self.start = regex.compile(f"{SPACE}(?:(?P<more>{pattern(tags.first)})|{pattern(tags.none)})")
        to_value = f"(?P<string>{pattern(tags.to_string)})|{pattern(tags.to_value)}"
        self.key = regex.compile(rf"\s*(?P<key>[^\n]{{1,256}}?)(?:{to_value})")
        after = f"(?P<more>{pattern(tags.between)})|{pattern(tags.end)}"
        self.after_value = regex.compile(f"(?:{regex.escape(trail)})?(?:{after})")


class TagReader(ArgumentReader):
    """For values that are bare text between tags. `is_held` says that `grammar.py` has chosen how each is written."""

    def __init__(self, place: int, patterns: TagPatterns, schema: Schema, is_held: bool) -> None:
        super().__init__(place, self._start)
        self._patterns, self._schema, self._is_held = patterns, schema, is_held
        self._types: set[str] = set()
        self._is_json = False
        self._value_start = place

    def _match(self, expected: regex.Pattern[str], text: str) -> regex.Match[str] | None:
        if not (found := expected.match(text, self.place, partial=True)):
            raise Malformed
        if found.partial:
            return None
        self.place = found.end()
        return found

    def _start(self, text: str, _: bool) -> str | None:
        if not (found := self._match(self._patterns.start, text)):
            return None
        self._step, self.is_whole = self._key, found["more"] is None
        return "{}" if self.is_whole else "{"

    def _key(self, text: str, _: bool) -> str | None:
        if not (found := self._match(self._patterns.key, text)):
            return None
        key, root, tags = found["key"].strip(), self._schema, self._patterns.tags
        own = properties_of(root).get(key)
        is_bare = is_any_string(own, root) or bool(listed_strings(own, root))
        is_marked = tags.to_string != tags.to_value and found["string"] is not None
        self._is_json = self._is_held and not is_bare
        self._types = set() if self._is_json else {"string"} if is_marked else types_of(own, root)
        self._step = self._lead
        return f'"{_escaped(key)}": '

    def _lead(self, text: str, _: bool) -> str | None:
        lead = self._patterns.lead
        if len(text) < self.place + len(lead):
            return None
        self._value_start = self.place = self.place + len(lead) * text.startswith(lead, self.place)
        self._step = self._value
        return '"' * (self._types == {"string"})

    def _value(self, text: str, is_last: bool) -> str | None:
        found, is_string = self._patterns.after_value.search(text, self.place, partial=True), self._types == {"string"}
        start, self.place = self.place, found.start() if found else len(text)
        piece = _escaped(text[start : self.place]) if is_string else ""
        closer = self._patterns.tags.after_value.strip()
        # A reply may end before the last of its closing tags.
        if not found or (found.partial and not (is_last and closer and closer in found[0])):
            return piece or None
        try:
            piece += '"' if is_string else self._typed(text[self._value_start : self.place])
        except Malformed:  # The tags were inside a JSON string.
            self.place = found.end()
            return ""
        self._step, self.place, self.is_whole = self._key, found.end(), found.partial or found["more"] is None
        return piece + ("}" if self.is_whole else ", ")

    def _typed(self, text: str) -> str:
        literal = _PYTHON_WORDS.get(text.strip(), text.strip())
        if self._is_json:
            parsed(literal)
            return literal
        with suppress(Malformed):
            if literal[:1] in ("[", "{") and (reader := LiteralReader(0)):
                converted = reader.read(literal, True)
                literal = converted if reader.place == len(literal) else literal
            kind = type_of(parsed(literal))
            if kind != "string" and ("string" not in self._types or kind in self._types):
                return literal
        return f'"{_escaped(text)}"'
