"""What a reader makes of a reply's text, as it comes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple


class Content(NamedTuple):
    text: str
    start: int
    """Its place in the reply."""


class Thought(NamedTuple):
    text: str


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    text: str
    """More of the latest call's JSON."""


class CallEnd(NamedTuple):
    """The latest call is whole and well formed."""


Event = Content | Thought | CallStart | Arguments | CallEnd


class Reader:
    """Takes all text as content."""

    settled = 0
    """No later event is content from before this place."""
    is_in_call = False
    is_done = False
    """Whether the reply has all the calls that it may have."""

    def read(self, text: str) -> list[Event]:
        self.settled += len(text)
        return [Content(text, self.settled - len(text))]

    def close(self, is_cut_off: bool = False) -> list[Event]:
        return []


@dataclass
class Whole:
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)


def read_whole(reader: Reader, pieces: Iterable[str]) -> Whole:
    whole, name, arguments = Whole(), "", ""
    for event in [*chain.from_iterable(map(reader.read, pieces)), *reader.close()]:
        match event:
            case Content():
                whole.content += event.text
            case Thought():
                whole.reasoning += event.text
            case CallStart():
                name, arguments = event.name, ""
            case Arguments():
                arguments += event.text
            case CallEnd():
                whole.calls.append((name, json.loads(arguments)))
    return whole
