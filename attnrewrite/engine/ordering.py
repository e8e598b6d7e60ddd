"""Iterators over what the engine's thread reports. However one of them ends, it cancels its requests."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from typing import Any

from attnrewrite.engine.answering import Prepared
from attnrewrite.engine.requests import Answer, FinishReason, Piece
from attnrewrite.engine.worker import Listener, Ticket
from attnrewrite.errors import Error
from attnrewrite.markup.replies import Thought

Submit = Callable[[Prepared, Listener], Ticket]


def pieces_of(prepared: Prepared, submit: Submit) -> Generator[Piece, None, None]:
    heard: SimpleQueue[Piece | Exception] = SimpleQueue()
    ticket = submit(prepared, lambda _, item: heard.put(item))
    try:
        while not isinstance(item := heard.get(), Exception):
            yield item
            if item.finish_reason:
                return
        raise item
    finally:
        ticket.cancel()


def outcomes_in_order(
    requests: Iterator[Any], prepare: Callable[[Any], Prepared], submit: Submit, ahead: int
) -> Generator[Answer | Exception, None, None]:
    """Keeps `ahead` requests in the engine, so that it stays full while the first in line is a long one."""
    line: deque[_Collector] = deque()
    unfinished: set[_Collector] = set()
    ended: SimpleQueue[_Collector] = SimpleQueue()
    try:
        while True:
            for request in islice(requests, ahead - len(unfinished)):
                line.append(collector := _Collector(ended))
                unfinished.add(collector)
                collector.start(request, prepare, submit)
            if not line:
                return
            unfinished.remove(ended.get())
            while line and line[0] not in unfinished:
                yield line.popleft().outcome
    finally:
        for collector in unfinished:
            if collector.ticket is not None:
                collector.ticket.cancel()


def answers_only(outcomes: Generator[Answer | Exception, None, None]) -> Generator[Answer, None, None]:
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome


class _Collector:
    """Joins one request's pieces, and puts itself in `ended` when it has its outcome."""

    outcome: Answer | Exception

    def __init__(self, ended: "SimpleQueue[_Collector]") -> None:
        self.ticket: Ticket | None = None
        self._ended = ended
        self._pieces: list[Piece] = []

    def start(self, request: Any, prepare: Callable[[Any], Prepared], submit: Submit) -> None:
        try:
            prepared = prepare(request)
            self._prompt_tokens = len(prepared.prompt)
            self.ticket = submit(prepared, self._hear)
        except Error as error:
            self._hear(0, error)

    def _hear(self, _: int, item: Piece | Exception) -> None:
        if isinstance(item, Exception):
            self.outcome = item
        else:
            self._pieces.append(item)
            if item.finish_reason is None:
                return
            self.outcome = self._joined(item.finish_reason)
        self._ended.put(self)

    def _joined(self, reason: FinishReason) -> Answer:
        pieces, self._pieces = self._pieces, []
        return Answer(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [logprob for piece in pieces for logprob in piece.logprobs],
            pieces[0].prompt_logprobs,
            reason,
            self._prompt_tokens,
            pieces[0].cached_tokens,
            "".join(event.text for piece in pieces for event in piece.events if isinstance(event, Thought)),
        )
