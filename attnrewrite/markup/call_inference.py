"""Works out how a chat template writes tool calls."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import regex

from attnrewrite.markup.formats import (
    ANY_NUMBER,
    ANY_WORD,
    CallFormat,
    Markup,
    Opening,
    Parameters,
    common_start,
    pattern,
    words,
)
from attnrewrite.markup.reader import MarkupReader, Patterns
from attnrewrite.markup.replies import read_whole
from attnrewrite.markup.samples import ANSWER, IDS, KEYS, NAMES, NUMBER, STRING, Samples, calling, result, tool

_TRIAL = {KEYS[0]: "A b, c", "zqkeyc": 3, "zqkeyd": {"a": [1.5, "x", True]}}
_TRIAL_TOOL = tool(NAMES[0], **{KEYS[0]: "string", "zqkeyc": "integer", "zqkeyd": "object"})
_VARYING = regex.compile("|".join([*IDS, *NAMES]))


class _Unreadable(Exception):
    pass


def infer_calls(markup: Markup, ends: Sequence[str]) -> CallFormat | None:
    """None unless a call that the template writes is read back as it was given. `ends` end a reply."""
    replies = _Replies(markup, ends)
    try:
        found = _with_ends(replies, _as_json(replies) or _as_parameters(replies))
    except _Unreadable:
        return None
    patterns = Patterns(replace(markup, calls=found), {NAMES[0]: _TRIAL_TOOL["function"]["parameters"]})
    reply = read_whole(MarkupReader(patterns, Opening.ANSWER), replies.of(_TRIAL).removesuffix(found.end_token or ""))
    return found if not reply.content and reply.calls == [(NAMES[0], _TRIAL)] else None


class _Replies:
    """What a model would have to write for the template to make the same text of its calls."""

    def __init__(self, markup: Markup, ends: Sequence[str]) -> None:
        self.markup, self.samples = markup, Samples(markup.render)
        self._prompt, (self._before_answer, _, closing) = self.samples.prompt(), self.samples.answer().partition(ANSWER)
        tokens = [word for word in words(closing) if word in markup.tokens]
        self._end = regex.compile("|".join(map(regex.escape, [*ends, *tokens[:2], closing.strip() or "\2"])))

    def turn(self, *arguments: Any, content: str | None = None) -> dict[str, Any]:
        given = map(json.dumps, arguments) if self.markup.takes_arguments_as_text else arguments
        return calling(*given, content=content or self.markup.no_content)

    def unended(self, *arguments: Any) -> str:
        text = self.samples.after_question(self.turn(*arguments))
        is_prompted = text.startswith(self._prompt) and self._before_answer.startswith(self._prompt)
        text = text.removeprefix(self._prompt if is_prompted else common_start(self._before_answer, text))
        return self.markup.reasoning.without_empty_block(text) if self.markup.reasoning else text

    def of(self, *arguments: Any) -> str:
        text = self.unended(*arguments)
        end = self._end.search(text, max(text.find(NAMES[0]), 0))
        return text[: end.start() if end else None].strip()


def _around(text: str, *parts: Any) -> list[str]:
    """The marks before, between and after the parts."""
    marks = []
    for part in parts:
        mark, found, text = text.partition(str(part))
        if not found:
            raise _Unreadable
        marks.append(mark)
    return [regex.sub(r"(?<![\w|▁])\d(?![\w|▁])", ANY_NUMBER, _VARYING.sub(ANY_WORD, x)) for x in (*marks, text)]


def _separator(text: str, *parts: Any) -> str | None:
    """What follows the parts of a first call, up to the second's name."""
    return _around(text, *parts, NAMES[1])[-2] if NAMES[1] in text else None


def _as_json(replies: _Replies) -> CallFormat | None:
    arguments = {KEYS[0]: STRING}
    if not (found := regex.search(pattern(json.dumps(arguments)), one := replies.of(arguments))):
        return None
    opening, middle, closing = _around(one, NAMES[0], found[0])
    return CallFormat(opening, middle, _separator(replies.of(arguments, arguments), NAMES[0], found[0]), closing)


def _as_parameters(replies: _Replies) -> CallFormat:
    name, (key, other) = NAMES[0], KEYS
    numbers = dict.fromkeys(KEYS, NUMBER)
    opening, first, to_value, between, _, rest = _around(replies.of(numbers), name, key, NUMBER, other, NUMBER)
    *_, to_string, after_string, _ = _around(replies.of({key: STRING, other: NUMBER}), name, key, STRING, other)
    following = _separator(replies.of(numbers, numbers), name, other, NUMBER)
    quote = after_string.removesuffix(between)
    end = rest[:1] if quote else common_start(rest, rest if following is None else following).rstrip()
    closing = rest.removeprefix(end)
    none = _around(replies.of({}), name)[1].removesuffix(closing)
    if not end.strip() or not between.strip():
        raise _Unreadable
    parameters = Parameters(first, to_value, to_string, quote, between, end, none)
    return CallFormat(opening, "", following and following.removeprefix(end), closing, parameters)


def _with_ends(replies: _Replies, found: CallFormat) -> CallFormat:
    """Adds what opens a call after text, and the token that ends the reply if it is not the usual one."""
    markup, arguments = replies.markup, {KEYS[0]: STRING}
    with_text = replies.samples.after_question(replies.turn(arguments, content=ANSWER)).partition(ANSWER)[2]
    if NAMES[0] in with_text and (other := _around(with_text, NAMES[0])[0].strip()) not in ("", found.opening):
        found = replace(found, other_openings=(other,))
    whole = replies.unended(arguments).strip()
    if whole != replies.of(arguments):
        return found
    last = "".join(words(found.closing)[-1:])
    if markup.tokens.get(last) in markup.special and last not in (found.separator or ""):
        return replace(found, closing=found.closing.removesuffix(last), end_token=last)
    before_result = replies.samples.after_question(replies.turn(arguments), result()).partition(whole)[2]
    first = "".join(words(before_result.lstrip())[:1])
    return replace(found, end_token=first) if markup.tokens.get(first) in markup.special else found
