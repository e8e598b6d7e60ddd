"""The thread that runs the batcher. Other threads reach it only through a queue of orders."""

import atexit
import ctypes
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import torch

from attnrewrite.engine import device_sampling
from attnrewrite.engine.answering import Answering
from attnrewrite.engine.batcher import Batcher
from attnrewrite.engine.device_sampling import Row, SampledRows
from attnrewrite.engine.drafting import Drafter
from attnrewrite.engine.jobs import Job, Scored, Stats, StepFailed, Unread
from attnrewrite.engine.requests import EngineStopped, Piece, QueueFull
from attnrewrite.errors import Error
from attnrewrite.model import Parts

Listener = Callable[[int, Piece | Exception], object]
"""Hears a request's index and each piece of its answer. An exception takes the place of all further pieces."""

_KEPT_ROOM = 16
_SOFT_PAUSE = 1

_log = logging.getLogger(__name__)

MOST_FAILURES = 3
LEAST_PATIENCE = 60.0


class Pulse:
    """The engine's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self.failures = 0
        """Of the latest steps, in a row."""
        self._began: float | None = None
        self._patience = 0.0
        """A slow machine earns more than the least, by the steps that it has ended."""

    @property
    def trouble(self) -> str | None:
        began, patience = self._began, max(self._patience, LEAST_PATIENCE)
        if began is not None and time.monotonic() - began > patience:
            return f"a step has not ended for {patience:.0f} seconds"
        return f"the last {self.failures} steps have failed" if self.failures >= MOST_FAILURES else None

    @contextmanager
    def step(self) -> Iterator[None]:
        self._began = began = time.monotonic()
        try:
            yield
        except BaseException:
            self.failures += 1
            raise
        finally:
            self._began = None
        self.failures, self._patience = 0, max(self._patience, 10 * (time.monotonic() - began))

    @contextmanager
    def warming(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._patience = max(self._patience, 2 * (time.monotonic() - began))


@dataclass(eq=False)
class Ticket:
    cancel: Callable[[], None]
    """Frees the request at the next step, after which its listener hears no more. Any thread may call it."""


@dataclass(eq=False)
class _Submitted:
    answering: Answering
    tell: Callable[[Piece | Exception], object]


@dataclass
class _Undelivered:
    """Of a step, until its answers have taken them."""

    scored: list[Scored]
    choices: SampledRows | None = None
    rows: dict[Job, range] = field(default_factory=dict)
    """Each job's among the choices."""
    needs_host: bool = False
    """Whether the host has to choose some job's token."""


class Worker:
    def __init__(self, parts: Parts, batcher: Batcher, drafter: Drafter, most_requests: int) -> None:
        self.failure: Exception | None = None
        """Why no more work is taken."""
        self.pulse = Pulse()
        self._parts = parts
        self._batcher, self._drafter = batcher, drafter
        self._most_requests = most_requests
        self._stats = batcher.stats()
        # A finalizer may cancel at any moment, even under the lock. So cancelling only puts, which is reentrant here.
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._entries: dict[Job, _Submitted] = {}
        """Every request that has been accepted and has not ended."""
        self._calls: set[Future[None]] = set()
        self._news: dict[_Submitted, list[Piece | Exception]] = {}
        """It is told after the step has been tidied up, so that whoever hears of an end finds the memory free."""
        self._results: _Undelivered | None = None
        self._is_busy = False
        self._is_checked = False
        """Whether the model has been looked at since the orders in hand arrived."""
        _dismiss_own_team()  # This thread has loaded the model, and the new one runs it from now on.
        # Python would wait for any other kind of thread before it calls `close`.
        self._thread = threading.Thread(target=self._run, name="attnrewrite-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, answerings: Sequence[Answering], listener: Listener, limited: bool) -> list[Ticket]:
        entries = {each.job: _Submitted(each, partial(listener, index)) for index, each in enumerate(answerings)}
        request = object()
        for job in entries:
            job.request = request
        with self._lock:
            self._check_alive()
            # Requests with many choices leave some room for those with one.
            most = self._most_requests - (len(entries) > 1) * (self._most_requests // _KEPT_ROOM)
            if limited and len(self._entries) + len(entries) > most:
                raise QueueFull(
                    f"the engine holds {len(self._entries):,} of at most {self._most_requests:,} requests, and has no "
                    f"room for {len(entries):,} more. Try again later."
                )
            self._entries |= entries
            self._orders.put(partial(self._admit, list(entries)))
        return [Ticket(partial(self._orders.put, partial(self._drop, job))) for job in entries]

    def call(self, function: Callable[[], object]) -> None:
        """Runs it between two steps, and waits. Compiled code and a card's recorded graphs belong to their thread."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                with self.pulse.warming():
                    function()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)
            self._calls.discard(done)

        with self._lock:
            self._check_alive()
            self._calls.add(done)
            self._orders.put(run)
        done.result()

    def stats(self) -> Stats:
        stats = self._stats
        return stats._replace(waiting=max(len(self._entries) - stats.running, 0))

    def stop(self) -> None:
        self._orders.put(None)

    def close(self) -> None:
        self.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_alive(self) -> None:
        if self.failure is not None:
            raise EngineStopped(str(self.failure)) from self.failure.__cause__

    # Everything below runs in the engine's thread.

    def _run(self) -> None:
        failure = EngineStopped("the engine has been closed")
        try:
            if (device := self._parts.runner.device).type == "cuda":
                torch.cuda.set_device(device)
            with torch.no_grad():
                while self._follow_orders():
                    if not self._batcher.idle:
                        self._step()
                    self._tidy()
                    self._tell()
        except BaseException as cause:
            _log.exception("the engine has stopped")
            failure = EngineStopped(f"the engine has stopped after {type(cause).__name__}: {cause}")
            failure.__cause__ = cause
        self._shut_down(failure)

    def _follow_orders(self) -> bool:
        """Waits for one if there is nothing else to do. False means stop."""
        self._is_checked = False
        for _ in range(self._orders.qsize() or int(not self._is_busy)):
            if (order := self._orders.get()) is None:
                return False
            order()
        return True

    def _admit(self, jobs: list[Job]) -> None:
        for job in jobs:
            try:
                if not self._is_checked:
                    self._parts.check()
                    self._is_checked = self._is_busy = True
                self._batcher.add(job)
            except Error as error:
                self._report(job, error)

    def _step(self) -> None:
        """On a card, the tokens of one step are read while the next one runs."""
        unread = None
        if (results := self._results) and results.choices:
            places = {job: rows[0] for job, rows in results.rows.items()}
            unread = Unread(places, results.choices.tokens, self._deliver_early)
        try:
            with self.pulse.step():
                scored = self._batcher.step(unread)
            failures: dict[Job, Error] = self._batcher.take_failed()
        except StepFailed as failed:
            scored, failures = [], dict.fromkeys(failed.jobs, failed)
        self._deliver()
        for job, failure in failures.items():
            self._report(job, failure)
        self._results = self._sampled(scored)
        if not self._may_run_ahead(self._results):
            self._deliver()

    def _sampled(self, scored: list[Scored]) -> _Undelivered:
        results, rows, pieces = _Undelivered(scored), list[Row](), []
        for job, first, logits in scored if device_sampling.samples_on(self._parts.runner.device) else ():
            with self._failing([job]):
                answering = self._entries[job].answering
                own = answering.chooser.rows(logits := answering.to_choose_from(first, logits))
                results.needs_host |= len(logits) > 0 and not own
                if own:
                    results.rows[job] = range(len(rows), len(rows) + len(own))
                    rows += own
                    pieces.append(logits[: len(own)])
        if rows:
            with self._failing(results.rows):
                results.choices = SampledRows(torch.cat(pieces), rows)
        return results

    def _may_run_ahead(self, results: _Undelivered) -> bool:
        """Drafts follow from a job's latest token, so they have to wait for it."""
        if not (results.choices and self._batcher.runs_ahead) or results.needs_host:
            return False
        all_go_on = all(len(job.tokens) < job.most_tokens and not job.drafts for job, _, _ in results.scored)
        return all_go_on and any(len(job.tokens) + 1 < job.most_tokens for job in results.rows)

    def _deliver(self) -> None:
        """Gives the answers the results that are waiting."""
        results, self._results = self._results, None
        if results is None:
            return
        if results.choices:
            with self._failing(results.rows):
                choices = results.choices.read()
                for job in filter(self._entries.__contains__, results.rows):
                    self._entries[job].answering.chooser.chosen = deque(choices[row] for row in results.rows[job])
        grown = []
        for job, first, logits in (each for each in results.scored if each.job in self._entries):
            length = len(job.tokens)
            with self._failing([job]):
                for piece in self._entries[job].answering.advance(first, logits):
                    self._report(job, piece)
            if len(job.tokens) > length and job in self._entries:
                grown.append(job)
        self._drafter.draft(grown, max(self._stats.running, len(grown)))

    def _deliver_early(self) -> None:
        """The step that has been queued may hold a long prompt, for which no listener should wait."""
        self._deliver()
        if not self._batcher.idle:
            self._tidy()
            self._tell()

    @contextmanager
    def _failing(self, jobs: Iterable[Job]) -> Iterator[None]:
        """An error fails these jobs alone."""
        try:
            yield
        except BaseException as error:  # A panic in a tokenizer or a grammar is no Exception.
            for job in jobs:
                self._report(job, error if isinstance(error, Exception) else Error(f"{type(error).__name__}: {error}"))

    def _report(self, job: Job, item: Piece | Exception) -> None:
        if job in self._entries:
            self._news.setdefault(self._entries[job], []).append(item)
        if isinstance(item, Exception) or item.finish_reason:
            self._drop(job)

    def _drop(self, job: Job) -> None:
        if self._entries.pop(job, None) is not None:
            self._batcher.remove(job)

    def _tidy(self) -> None:
        if self._is_busy and self._batcher.idle:
            self._is_busy, self._results = False, None
            try:
                self._batcher.after_call()
            except Exception:  # It speaks of all the work since the last pause, and so of no one request.
                _log.exception("a pass failed in its after_call")
        self._stats = self._batcher.stats()

    def _tell(self) -> None:
        news, self._news = self._news, {}
        for entry, items in news.items():
            try:
                for item in items:
                    entry.tell(item)
            except BaseException:
                _log.exception("a listener failed, so its request is cancelled")
                self._orders.put(partial(self._drop, entry.answering.job))

    def _shut_down(self, failure: Exception) -> None:
        with self._lock:
            self.failure = failure
            entries, self._entries = self._entries, {}
        self._stats = self._stats._replace(running=0, bytes_used=0, bytes_cached=0)
        for entry in entries.values():
            self._news.setdefault(entry, []).append(failure)
        self._tell()
        for call in self._calls:
            call.set_exception(failure)
        try:
            self._batcher.close()
        except Exception:  # Another rank may be gone.
            _log.exception("the engine did not close cleanly")
        atexit.unregister(self.close)


def _dismiss_own_team() -> None:
    """Ends the calling thread's team of OpenMP threads. It gets a new one when it next needs it.

    While the teams have more threads than there are processors, even idle ones, GNU OpenMP puts its threads to sleep
    after every op. A step has hundreds of ops, and waking the threads for each takes longer than many of them do.
    """
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "omp_pause_resource_all"):
        library.omp_pause_resource_all(_SOFT_PAUSE)
