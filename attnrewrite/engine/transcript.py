"""Turns an answer's tokens into text, and holds back what could be the start of a stop string."""

from collections import deque
from collections.abc import Sequence

from attnrewrite.hf.text import Decoder


class Transcript:
    """Text is released at the ends of tokens, so that every part of it is exactly what its tokens spell."""

    def __init__(self, decoder: Decoder, stops: Sequence[str]) -> None:
        self.stopped = False
        self._decoder = decoder
        self._stops = stops
        self._held = ""
        self._runs: deque[tuple[int, int]] = deque()
        """For each run of held tokens that spells whole characters, how many tokens and characters it has."""
        self._unspelled = 0

    def add(self, token: int) -> None:
        self._unspelled += 1
        text = self._decoder.add(token)
        if not self._decoder.waiting:
            self._hold(text)

    def release(self) -> tuple[str, int]:
        """The text that no stop string can take back, and the number of its tokens."""
        safe = min((_first_start(self._held, stop) for stop in self._stops), default=len(self._held))
        tokens = length = 0
        while self._runs and length + self._runs[0][1] <= safe:
            count, characters = self._runs.popleft()
            tokens, length = tokens + count, length + characters
        text, self._held = self._held[:length], self._held[length:]
        return text, tokens

    def close(self) -> str:
        """All the rest, up to a stop string if there is one."""
        if not self.stopped:
            self._hold(self._decoder.flush())
        return self._held

    def _hold(self, text: str) -> None:
        self._runs.append((self._unspelled, len(text)))
        self._unspelled = 0
        self._held += text
        if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
            self._held, self.stopped = self._held[: min(found)], True


def _first_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    place = text.find(stop[0], max(len(text) - len(stop), 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
