"""`attnrewrite.Engine`: answers many requests at once on one compiled model."""

import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from queue import SimpleQueue
from typing import Any, Self

from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.engine.answering import Answering, Prepared
from attnrewrite.engine.batcher import Batcher
from attnrewrite.engine.drafting import Drafter
from attnrewrite.engine.grammars import Grammars
from attnrewrite.engine.jobs import Stats
from attnrewrite.engine.page_budget import usual_budget
from attnrewrite.engine.requests import Answer, Piece, Request
from attnrewrite.engine.settings import Settings
from attnrewrite.engine.vocabulary import Vocabulary
from attnrewrite.engine.worker import Listener, Pulse, Ticket, Worker
from attnrewrite.errors import ContextOverflow, Error, InputError
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.hf.text import Message, decode
from attnrewrite.markup.formats import Markup
from attnrewrite.markup.grammar import schema_grammar
from attnrewrite.markup.inference import infer_markup, with_tools
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.support.limits import MOST_ROWS, MOST_TOKENS, check_bytes, check_count

Outcome = Answer | Exception


class Engine:
    """Runs requests in a thread of its own, with their caches in one pool of `cache_bytes`.

    By default the pool has three quarters of a CUDA card's free memory, and elsewhere 2 GiB.
    At most `most_running` requests share a step, and `submit` refuses more than `most_waiting` beyond those.
    `max_length` limits a prompt and its answer together. A request gets up to `drafts` tokens a step drafted from
    its own text, and by default as many as pay.
    Any thread may call any method. To read images, it needs the model's processor in place of its tokenizer.
    """

    def __init__(
        self,
        fast: CompiledModel,
        tokenizer: Any,
        cache_bytes: int | str | None = None,
        most_running: int = 64,
        most_waiting: int = 1024,
        max_length: int | None = None,
        drafts: int | None = None,
    ) -> None:
        if not isinstance(fast, CompiledModel):
            raise InputError("an engine needs a compiled model. Pass attnrewrite.compile(model).")
        if not callable(getattr(tokenizer, "decode", None)):
            raise InputError("an engine needs the model's tokenizer, as AutoTokenizer.from_pretrained gives it")
        budget = usual_budget(fast.device) if cache_bytes is None else check_bytes("cache_bytes", cache_bytes)
        self._most_running = check_count("most_running", most_running, MOST_ROWS)
        most_waiting = check_count("most_waiting", most_waiting, MOST_ROWS, least=0)
        self._limit = MOST_TOKENS if max_length is None else check_count("max_length", max_length, MOST_TOKENS, least=2)
        drafts = None if drafts is None else check_count("drafts", drafts, MOST_ROWS, least=0)
        self._parts = parts = parts_of(fast)
        runner = parts.runner
        self.vocabulary = Vocabulary(tokenizer)
        self._settings = Settings(fast, self.vocabulary.reader)
        self._settings.check_for_a_batch()
        self._grammars = Grammars(self.vocabulary.reader, runner.vocabulary)
        self._batcher = Batcher(parts, budget, self._most_running)
        drafter = Drafter(drafts, runner.device, runner.backend.replays_drafts(parts.program))
        self._worker = Worker(parts, self._batcher, drafter, self._most_running + most_waiting)
        weakref.finalize(self, self._worker.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests that have not ended, and frees the pool."""
        self._worker.close()

    def stop(self) -> None:
        """As `close`, but it does not wait for the step that is running."""
        self._worker.stop()

    def generate(self, requests: Iterable[Request | Prepared]) -> Generator[Answer, None, None]:
        """The answers, in the order of the requests, which are read only as there is room for them.

        A request that fails raises when its turn comes. Whatever ends the iteration cancels the requests that are left.
        """
        return _answers_only(self.try_generate(requests))

    def try_generate(self, requests: Iterable[Request | Prepared]) -> Generator[Outcome, None, None]:
        """As `generate`, but a request that fails gives its exception, and the others go on."""
        if isinstance(requests, Request | str):
            raise InputError("the engine takes a list of requests, as in generate([Request(prompt)])")
        return self._outcomes(enumerate(requests))

    def stream(self, request: Request | Prepared) -> Generator[Piece, None, None]:
        """The answer as it comes. Whatever ends the iteration cancels the request."""
        return self._pieces(self.prepare(request))

    def prepare(self, request: Request | Prepared) -> Prepared:
        """Does the slow work in the caller's thread, and raises if the request could never run."""
        if isinstance(request, Prepared):
            return request
        if not isinstance(request, Request):
            raise InputError(f"the engine takes a Request, not a {type(request).__name__}. Write Request(prompt).")
        given = request.prompt
        tokens = given.tokens if isinstance(given, ImagePrompt) else given
        prompt = self.vocabulary.encode(tokens, self.max_length) if isinstance(tokens, str) else list(tokens)
        self._check_ids(request, prompt)
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens = max(min(self._settings.usual_length, self.max_length - len(prompt)), 1)
        prepared = Prepared(request, prompt, max_tokens)
        if len(prompt) + max_tokens > self._limit:
            raise ContextOverflow(
                f"the prompt has {len(prompt):,} tokens and the answer may have {max_tokens:,}, which together pass "
                f"the maximum length of {self._limit:,}. Shorten them, raise that limit, or add a window."
            )
        self._batcher.check(prepared.job())
        source = request.reading.grammar if request.reading else None
        source = source if request.schema is None else schema_grammar(request.schema)
        if source:
            prepared = replace(prepared, grammar=self._grammars.compile(source))
        if isinstance(given, ImagePrompt):  # The pixels are of no more use, and may be large.
            prepared = replace(prepared, request=replace(request, prompt=prompt), image_spans=self._embed_images(given))
        return prepared

    def submit(self, prepared: Sequence[Prepared], listener: Listener) -> list[Ticket]:
        """Queues all of them, or raises QueueFull. The engine's thread calls `listener`, so it must not block."""
        return self._worker.submit([Answering(each, self._settings) for each in prepared], listener, limited=True)

    def encode(self, text: str) -> list[int]:
        """With what the tokenizer puts around any text, such as BOS."""
        return self.vocabulary.encode(text)

    def encode_chat(
        self, /, messages: Sequence[Message], tools: Any = None, **template_arguments: Any
    ) -> list[int] | ImagePrompt:
        """The tokens that prompt a reply to the messages. With images, a prompt that holds those too."""
        self.vocabulary.check_chat(template_arguments)
        return self.vocabulary.encode_chat(messages, tools, template_arguments)

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        return decode(self.vocabulary.reader, ids, special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        return self.vocabulary.token_bytes(token)

    @property
    def takes_images(self) -> bool:
        return self.vocabulary.processor is not None

    @property
    def max_length(self) -> int:
        """The most tokens of a prompt and its answer together, by the pool, the model and the limit that was given."""
        return min(self._limit, self._batcher.most_tokens)

    @cached_property
    def markup(self) -> Markup:
        reader = self.vocabulary.reader
        return with_tools(infer_markup(reader), reader, self._settings.reply_ends)

    @property
    def pulse(self) -> Pulse:
        return self._worker.pulse

    @property
    def alive(self) -> bool:
        """False once the engine has been closed, or its thread has failed."""
        return self._worker.failure is None

    def stats(self) -> Stats:
        """As of the latest step."""
        return self._worker.stats()

    def warm_up(self) -> None:
        """Compiles now what the first requests would have to wait for."""
        self._worker.call(self._batcher.warm_up)

    def follow(self) -> None:
        """Under torchrun, every rank but the first calls this and nothing else. It returns when the first closes."""
        self._batcher.follow()

    def _embed_images(self, prompt: ImagePrompt) -> list[ImageSpan]:
        if self._parts.planned.plan.parallel.tensor > 1:
            raise InputError("under [parallel] the engine takes no images. Run one process on each device instead.")
        self._parts.check()
        return self._parts.embed_images(prompt)

    def _pieces(self, prepared: Prepared) -> Generator[Piece, None, None]:
        heard: SimpleQueue[Piece | Exception] = SimpleQueue()
        ticket = self._submit_one(prepared, lambda _, item: heard.put(item))
        try:
            while not isinstance(item := heard.get(), Exception):
                yield item
                if item.finish_reason:
                    return
            raise item
        finally:
            ticket.cancel()

    def _outcomes(self, numbered: Iterator[tuple[int, Request | Prepared]]) -> Generator[Outcome, None, None]:
        """Submits more requests than can run, so that the engine stays full while the first in line is a long one."""
        ended: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        tickets: dict[int, Ticket] = {}
        outcomes: dict[int, Outcome] = {}
        try:
            for turn in count():
                while turn not in outcomes:
                    for number, request in islice(numbered, 2 * self._most_running - len(tickets)):
                        tickets[number] = self._collect(number, request, ended)
                    if not tickets:
                        return
                    number, outcome = ended.get()
                    outcomes[number] = outcome
                    del tickets[number]
                yield outcomes.pop(turn)
        finally:
            for ticket in tickets.values():
                ticket.cancel()

    def _collect(self, number: int, request: Request | Prepared, ended: SimpleQueue[tuple[int, Outcome]]) -> Ticket:
        """Submits the request, whose outcome will be put in `ended`."""
        pieces: list[Piece] = []

        def hear(_: int, item: Piece | Exception) -> None:
            if isinstance(item, Exception):
                ended.put((number, item))
            elif item.finish_reason:
                ended.put((number, Answer.of([*pieces, item], item.finish_reason, len(prepared.prompt))))
            else:
                pieces.append(item)

        try:
            prepared = self.prepare(request)
            return self._submit_one(prepared, hear)
        except Error as error:
            ended.put((number, error))
            return Ticket(lambda: None)

    def _submit_one(self, prepared: Prepared, listener: Listener) -> Ticket:
        """A caller that waits for its answers needs no limit on the queue."""
        return self._worker.submit([Answering(prepared, self._settings)], listener, limited=False)[0]

    def _check_ids(self, request: Request, prompt: list[int]) -> None:
        runner = self._parts.runner
        readable = min(runner.id_count, runner.vocabulary) if request.prompt_logprobs else runner.id_count
        for name, ids, stop in ("the prompt", prompt, readable), ("logit_bias", request.logit_bias, runner.vocabulary):
            if ids and not 0 <= min(ids) <= max(ids) < stop:
                check_count(f"a token id in {name}", min(ids) if min(ids) < 0 else max(ids), stop - 1, least=0)


def _answers_only(outcomes: Generator[Outcome, None, None]) -> Generator[Answer, None, None]:
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
