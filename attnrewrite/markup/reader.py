"""Divides a reply into content, reasoning and tool calls by the model's markup."""

from collections.abc import Callable, Collection, Mapping

import regex

from attnrewrite.markup.arguments import ArgumentReader, LiteralReader, Malformed, TagPatterns, TagReader, parsed
from attnrewrite.markup.formats import (
    ANY_WORD,
    PLAIN_CALLS,
    SPACE,
    Markup,
    Opening,
    any_part,
    pattern,
    word_patterns,
    words,
)
from attnrewrite.markup.replies import Arguments, CallEnd, CallStart, Content, Event, Reader, Thought
from attnrewrite.markup.schemas import Schema

Admits = Callable[[str, str], bool]
"""Hears a tool's name and the text from that name on, when a call begins. False makes it content."""

_NEVER = "(?!)"
_TYPE = pattern('"type": "function",')
_SLACK = 48
"""The characters by which a model's marks may be longer than its template's."""


class Patterns:
    """For the replies to one request. `tools` has the schema of each that may be called."""

    def __init__(self, markup: Markup, tools: Mapping[str, Schema]) -> None:
        self.tools, calls, reasoning = tools, markup.calls, markup.reasoning
        names = "|".join(map(regex.escape, sorted(tools, key=len, reverse=True)))
        # A name may hold any of . : / -, and so may the mark after it.
        name = rf"{SPACE}(?P<name>{names})(?:[^\w.:/-]|{regex.escape(calls.middle[:1] or ' ')})"
        channel = _channel(markup)
        openings = "|".join(map(_opening, dict.fromkeys([calls.opening, *calls.other_openings])))
        before_call = f"(?:{pattern(channel[0] + ANY_WORD)} )?" if channel else ""
        call = f"{before_call}(?:{openings}){name}" if tools else ""
        answer = pattern(markup.answer_opening) + r"\s" * bool(regex.search(r"\w\s+\Z", markup.answer_opening))
        opening, closing = (pattern(reasoning.opening), pattern(reasoning.closing)) if reasoning else ("", "")
        other = pattern(ANY_WORD.join(channel)) if channel else ""

        def marks(**named: str) -> regex.Pattern[str]:
            return regex.compile("|".join(f"(?P<{kind}>{x})" for kind, x in named.items() if x) or _NEVER)

        self.marks = {
            Opening.MAY_REASON: marks(call=call, answer=answer, reasoning=opening, other=other),
            Opening.ANSWER: marks(call=call, answer=answer, other=other),
            Opening.REASONING: marks(closing=closing),
            None: marks(call=call, closing=closing if channel else ""),
        }

        tags = calls.parameters
        self.tags = TagPatterns(tags) if tags and not tags.quote else None
        self.quote = tags.quote if tags else ""
        self.middle = regex.compile(_middle(markup))
        ending = any_part(word_patterns(calls.closing + ("]</tool_call>" if calls is PLAIN_CALLS else "")))
        self.ending = regex.compile(ending)
        *optional, last = word_patterns(calls.separator or "") or [_NEVER]
        following = f"{any_part(optional)}{SPACE}{last}|{ending}[,;]?{SPACE}(?:{pattern(calls.opening)})"
        self.following = regex.compile(f"(?:{following}){name}")
        self.longest_gap = (
            len(calls.closing + (calls.separator or calls.opening)) + max(map(len, ["", *tools])) + _SLACK
        )


def _channel(markup: Markup) -> tuple[str, str] | None:
    """The two tokens around the word that names a channel, if an answer is in one."""
    match words(markup.answer_opening.strip()):
        case [first, name, last] if name.isalpha() and markup.reasoning and first in markup.reasoning.opening:
            return first, last
    return None


def _is_bare(opening: str) -> bool:
    """Whether ordinary text could hold it."""
    return bool(regex.fullmatch(r"[\s\[]*(?:\{.*)?", opening, regex.DOTALL))


def _opening(mark: str) -> str:
    text = pattern(mark).replace(r"\{", rf"\{{(?:{SPACE}{_TYPE})?", 1)
    return rf"(?<![^\n>\]]) ?{text}" if _is_bare(mark) else text


def _middle(markup: Markup) -> str:
    """Matches from a call's name through the bracket that opens its arguments."""
    calls = markup.calls
    if calls.parameters:
        return SPACE + pattern(calls.parameters.first)
    if _is_bare(calls.opening):
        exact = regex.sub("arguments|parameters", "(?:arguments|parameters)", pattern(calls.middle))
        return rf"{SPACE}{exact}{SPACE}\{{"
    return rf"[^{{}}]{{0,{len(calls.middle) + _SLACK}}}\{{"


class MarkupReader(Reader):
    """A call that is malformed or cut off becomes content.

    With `streams`, its start has been given out by then. `held` names the tools whose calls follow a grammar. With
    `is_verbatim`, content that has begun holds no marks.
    """

    def __init__(
        self,
        patterns: Patterns,
        stage: Opening,
        *,
        streams: bool = False,
        several_calls: bool = True,
        is_verbatim: bool = False,
        held: Collection[str] = (),
        admits: Admits | None = None,
    ) -> None:
        self._patterns, self._held, self._admits = patterns, held, admits
        self._streams, self._several_calls = streams, several_calls
        self._stage: Opening | None = stage
        """None once the content has begun."""
        self._marks = patterns.marks | ({None: regex.compile(_NEVER)} if is_verbatim else {})
        self._follows_mark = stage is Opening.REASONING
        self._text, self._events = "", list[Event]()
        self._step: Callable[[bool], bool] = self._between_marks
        """Reads on from `settled`, and says whether another step is to follow."""
        self._name, self._name_end = "", 0
        self._arguments: ArgumentReader | None = None
        self._json: list[str] = []

    def read(self, text: str) -> list[Event]:
        self._text += text
        return self._run(False)

    def close(self, is_cut_off: bool = False) -> list[Event]:
        return self._run(True)

    def _run(self, is_last: bool) -> list[Event]:
        while not self.is_done and self._step(is_last):
            pass
        events, self._events = self._events, []
        return events

    def _between_marks(self, is_last: bool) -> bool:
        found = self._marks[self._stage].search(self._text, self.settled, partial=not is_last)
        stop = found.start() if found else len(self._text)
        if self._stage in (Opening.MAY_REASON, Opening.ANSWER) and self._text[self.settled : stop].strip():
            self._stage = None
            return True
        if not found or found.partial:
            self._show(stop, keeps_space=is_last and self._stage is not Opening.REASONING)
            return False
        self._show(stop)
        kind = next(name for name, value in found.groupdict().items() if value is not None and name != "name")
        if kind == "call":
            self._begin_call(found)
            return True
        self.settled, self._follows_mark = found.end(), True
        self._stage = {"reasoning": Opening.REASONING, "closing": Opening.MAY_REASON}.get(kind)
        return True

    def _show(self, stop: int, keeps_space: bool = False) -> None:
        """Space beside a mark is no part of the text, so trailing space waits."""
        text = self._text[self.settled : stop]
        if self._follows_mark:
            text = text.lstrip()
            self.settled = stop - len(text)
        if text := text if keeps_space else text.rstrip():
            is_reasoning = self._stage is Opening.REASONING
            self._events.append(Thought(text) if is_reasoning else Content(text, self.settled))
            self.settled, self._follows_mark = self.settled + len(text), False

    def _begin_call(self, found: regex.Match[str]) -> None:
        self._name, self._name_end = found["name"], found.end("name")
        self._step, self._stage, self._arguments, self.is_in_call = self._in_call, None, None, True
        if self._admits and not self._admits(self._name, self._text[found.start("name") :]):
            self._give_up(self._name_end)

    def _in_call(self, is_last: bool) -> bool:
        is_shown = self._streams or self._name in self._held
        try:
            if self._arguments is None:
                self._arguments, self._json = self._argument_reader(), []
            if self._arguments is not None:
                if piece := self._arguments.read(self._text, is_last):
                    if is_shown:
                        self._events += [CallStart(self._name)] * (not self._json) + [Arguments(piece)]
                    self._json.append(piece)
                if self._arguments.is_whole:
                    return self._end_call(self._arguments.place, is_shown)
        except Malformed:
            self._give_up(self._arguments.place if self._arguments else self._name_end)
            return True
        if is_last and self._name not in self._held:
            self._give_up(len(self._text))
        return False

    def _argument_reader(self) -> ArgumentReader | None:
        patterns = self._patterns
        if patterns.tags:
            return TagReader(self._name_end, patterns.tags, patterns.tools[self._name], self._name in self._held)
        if not (found := patterns.middle.match(self._text, self._name_end, partial=True)):
            raise Malformed
        return None if found.partial else LiteralReader(found.end() - 1, patterns.quote)

    def _end_call(self, place: int, is_shown: bool) -> bool:
        if not isinstance(parsed(arguments := "".join(self._json)), dict):
            raise Malformed
        self._events += [CallEnd()] if is_shown else [CallStart(self._name), Arguments(arguments), CallEnd()]
        self.settled, self._step, self.is_in_call = place, self._after_call, False
        self._follows_mark, self.is_done = True, not self._several_calls
        return True

    def _give_up(self, place: int) -> None:
        self._show(place, keeps_space=True)
        self._step, self.is_in_call = self._between_marks, False

    def _after_call(self, is_last: bool) -> bool:
        patterns = self._patterns
        if found := patterns.following.match(self._text, self.settled):
            self._begin_call(found)
            return True
        if not is_last and len(self._text) - self.settled < patterns.longest_gap:
            return False
        ending = patterns.ending.match(self._text, self.settled)
        self.settled, self._step = ending.end() if ending else self.settled, self._between_marks
        return True
