"""One request on its way: from the logits that its job gets, to the pieces of its answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.engine.chooser import Chooser
from attnrewrite.engine.grammars import Grammar
from attnrewrite.engine.jobs import Job
from attnrewrite.engine.requests import FinishReason, Logprob, Piece, Request
from attnrewrite.engine.sampling import logprobs_of
from attnrewrite.engine.settings import Settings
from attnrewrite.engine.transcript import Released, Transcript
from attnrewrite.errors import InputError
from attnrewrite.hf.text import Detokenizer
from attnrewrite.markup.replies import Reader


@dataclass(frozen=True)
class Prepared:
    """A request that is known to be able to run. It can be submitted any number of times."""

    request: Request
    prompt: list[int]
    max_tokens: int
    grammar: Grammar | None = None
    image_spans: Sequence[ImageSpan] = ()

    def __post_init__(self) -> None:
        if not self.prompt:
            raise InputError("the prompt is empty: the tokenizer makes no tokens of it")

    def job(self) -> Job:
        most_tokens = len(self.prompt) + self.max_tokens
        return Job(
            list(self.prompt), most_tokens, self.request.cache_salt, self.request.prompt_logprobs, self.image_spans
        )


class Answering:
    def __init__(self, prepared: Prepared, settings: Settings) -> None:
        self.job = prepared.job()
        self._request = request = prepared.request
        self._prompt = prompt = prepared.prompt
        self._settings = settings
        self._ending = ending = settings.ending(request)
        reading, self._grammar = request.reading, prepared.grammar
        self._is_strict = bool(reading and reading.strict)
        grammar = None if self._is_strict else self._grammar and self._grammar.copy()
        self.chooser = Chooser(request, prompt, prepared.max_tokens, settings, grammar)
        self._reader = reading.reader(**{"admits": self._admits} if self._is_strict else {}) if reading else Reader()
        before = prompt if request.continues_text else ()
        decoder = Detokenizer(settings.tokenizer, before, request.special_tokens or bool(reading))
        stops = [stop for stop in (*request.stop, ending.closing_text) if stop]
        self._transcript = Transcript(decoder, stops, self._reader, reading.dropped if reading else ())
        # What has not gone into a piece yet.
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []

    def to_choose_from(self, first: int, logits: Tensor) -> Tensor:
        """Those of the logits for `advance` that follow the job's last token and its drafts."""
        length = len(self.job.tokens)
        return logits[length - 1 - first if length < self.job.most_tokens else len(logits) :]

    def advance(self, first: int, logits: Tensor) -> Iterator[Piece]:
        """Takes the logits that follow the job's tokens from `first` on, and then its drafts, and adds to its tokens.

        Each token is chosen and released as without drafts. A draft that equals it only makes the next logits usable.
        """
        request, job, stop = self._request, self.job, first + len(logits)
        if request.prompt_logprobs:
            self._prompt_logprobs += logprobs_of(logits, self._prompt[first + 1 : stop + 1], request.logprobs or 0)
        if stop < len(job.tokens):
            return
        if len(job.tokens) == job.most_tokens:  # Only the prompt's scores were asked for.
            yield self._piece(Released("", [], []), "length")
            return

        for row, draft in zip(range(len(job.tokens) - 1 - first, len(logits)), [*job.drafts, None], strict=False):
            if reason := self._add_token(logits[row : row + 1]):
                yield self.last_piece(reason)
            elif (released := self._transcript.release()).spelt or released.events:
                yield self._piece(released)
            if reason or job.tokens[-1] != draft:
                return

    def last_piece(self, reason: FinishReason) -> Piece:
        released = self._transcript.close(reason == "length")
        released.spelt.extend([""] * (len(self._tokens) - len(released.spelt)))
        return self._piece(released, "stop" if self._transcript.stopped else reason)

    def _add_token(self, logits: Tensor) -> FinishReason | None:
        token, logprob = self.chooser.choose(logits)
        self._tokens.append(token)
        self._logprobs += [logprob] if logprob else []
        if self.chooser.has_ended:
            return "stop"
        self.job.tokens.append(token)
        self._transcript.add(token)
        if self._is_strict and not self._reader.is_in_call:
            self.chooser.grammar = None
        if self._has_stopped():
            return "stop"
        return "length" if len(self.job.tokens) == self.job.most_tokens else None

    def _admits(self, name: str, text: str) -> bool:
        """A call of a strict tool follows the grammar from its name on."""
        reading, self.chooser.grammar = self._request.reading, None
        assert reading is not None and self._grammar is not None
        if name in reading.strict and (grammar := self._grammar.copy()).takes(reading.pieces(text)):
            self.chooser.grammar = grammar
        return name not in reading.strict or self.chooser.grammar is not None

    def _has_stopped(self) -> bool:
        grammar = None if self._is_strict else self.chooser.grammar
        if self._transcript.stopped or self._reader.is_done or (grammar is not None and grammar.is_finished):
            return True
        return bool(self._ending.stop_strings) and self._settings.ends_in_stop_string(self.job.tokens)

    def _piece(self, released: Released, reason: FinishReason | None = None) -> Piece:
        text, spelt, events = released
        tokens, logprobs = self._tokens[: len(spelt)], self._logprobs[: len(spelt)]
        piece = Piece(text, tokens, logprobs, self._prompt_logprobs, reason, self.job.cached, spelt, events)
        del self._tokens[: len(spelt)], self._logprobs[: len(spelt)]
        self._prompt_logprobs = []
        return piece
