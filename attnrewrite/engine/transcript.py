"""Turns an answer's tokens into text, and holds back what could be the start of a stop string."""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from attnrewrite.hf.text import Detokenizer
from attnrewrite.markup.replies import Content, Event, Reader


class Released(NamedTuple):
    text: str
    spelt: list[str | None]
    """For each token, as `Piece.spelt` has it."""
    events: list[Event]
    """The reasoning and the calls."""


class Transcript:
    """Text is released at the ends of tokens, so that every part of it is exactly what its tokens spell.

    Only what the reader takes for content is text, and so only that can hold a stop string.
    """

    def __init__(
        self, decoder: Detokenizer, stops: Sequence[str], reader: Reader | None = None, dropped: Collection[int] = ()
    ) -> None:
        self.stopped = False
        self._decoder, self._stops, self._reader, self._dropped = decoder, stops, reader or Reader(), dropped
        self._held = ""
        self._places: list[int] = []
        """Where each held character is in the whole reply."""
        self._safe = 0
        """So many held characters have something other than content after them."""
        self._events: list[Event] = []
        self._runs: deque[tuple[int, int, int]] = deque()
        """For each run of held tokens that spells whole characters, their number, and its start and end."""
        self._unspelled = self._length = 0

    def add(self, token: int) -> None:
        self._unspelled += 1
        text = "" if token in self._dropped else self._decoder.add(token)
        if not self._decoder.waiting:
            self._read(text)

    def release(self) -> Released:
        """What no stop string can take back."""
        unsafe = self._held[self._safe :]
        safe = self._safe + min((_first_start(unsafe, stop) for stop in self._stops), default=len(unsafe))
        return self._release(self._places[safe] if safe < len(self._held) else self._reader.settled)

    def close(self, is_cut_off: bool = False) -> Released:
        """All the rest, up to a stop string if there is one."""
        if not self.stopped:
            self._read(self._decoder.flush())
            self._take(self._reader.close(is_cut_off))
        return self._release(self._length)

    def _read(self, text: str) -> None:
        self._runs.append((self._unspelled, self._length, self._length + len(text)))
        self._unspelled, self._length = 0, self._length + len(text)
        self._take(self._reader.read(text))

    def _take(self, events: Sequence[Event]) -> None:
        for event in events:
            if self.stopped:
                return
            if not isinstance(event, Content):
                self._events.append(event)
                self._safe = len(self._held)
                continue
            self._held += event.text
            self._places += range(event.start, event.start + len(event.text))
            if found := [place for stop in self._stops if (place := self._held.find(stop, self._safe)) >= 0]:
                self._held, self._places, self.stopped = self._held[: min(found)], self._places[: min(found)], True

    def _release(self, bound: int) -> Released:
        spelt: list[str | None] = []
        length = 0
        while self._runs and self._runs[0][2] <= bound:
            count, start, stop = self._runs.popleft()
            first, length = length, bisect_left(self._places, stop, length)
            is_whole = 0 < stop - start <= length - first
            spelt += [None] * count if is_whole else [self._held[first:length], *[""] * count][:count]
        released = Released(self._held[:length], spelt, self._events)
        self._held, self._places, self._events = self._held[length:], self._places[length:], []
        self._safe = max(self._safe - length, 0)
        return released


def _first_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    place = text.find(stop[0], max(len(text) - len(stop), 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
