"""Decides what each step computes, and in which pages. It touches no tensor."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from attnrewrite.backends.pages import PAGE
from attnrewrite.engine.jobs import Job
from attnrewrite.engine.pool import Work
from attnrewrite.engine.prefixes import Prefixes, extended
from attnrewrite.engine.shelf import Copy, Shelf
from attnrewrite.runtime.insets import block_around, chunk_end

_MOST_PAGES_AHEAD = 4
"""While pages are plentiful, a job takes some for its answer in advance, so that they follow its others."""
_HEADROOM = 32
"""A new job leaves one page in this many for the running ones to grow into."""


@dataclass(eq=False)
class Progress:
    """How far a job has got."""

    job: Job
    owed: int
    """The first token whose logits are still wanted."""
    is_new: bool = True
    computed: int = 0
    tables: list[list[int]] = field(default_factory=list)
    """Its pages on each shelf."""
    digest: bytes = b""
    """That of its computed whole pages."""
    digests: list[bytes] = field(default_factory=list)
    """Those of its first 0, 1, 2... pages, up to the last that it could reuse. Empty once it decodes."""
    stops: set[int] = field(default_factory=set)
    """The lengths at which a chunk must end, for a snapshot."""
    passing: bytes = b""
    """The latest snapshot of its answer."""

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - self.computed


class Chunk(NamedTuple):
    """One job's part of a step: tokens `start` to `stop`, with the logits from `first` on."""

    progress: Progress
    start: int
    first: int
    stop: int


@dataclass
class Batch:
    """A step while it is being filled."""

    tokens_left: int
    logits_left: int
    copies: list[list[Copy]]
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.logits_left > 0

    def work(self) -> Work:
        tokens: list[int] = []
        keep: list[int] = []
        for progress, start, first, stop in self.chunks:
            keep += range(len(tokens) + first - start, len(tokens) + stop - start)
            tokens += progress.job.tokens[start:stop]
        starts, counts = [chunk.start for chunk in self.chunks], [chunk.stop - chunk.start for chunk in self.chunks]
        tables = list(zip(*(chunk.progress.tables for chunk in self.chunks), strict=True))
        insets = [chunk.progress.job.insets for chunk in self.chunks]
        return Work(self.copies, tokens, starts, counts, keep, tables, insets=insets if any(insets) else ())


class Scheduler:
    """Jobs start in the order of their arrival, and only a newer one makes way. So the oldest always advances."""

    def __init__(self, shelves: Sequence[Shelf], most_running: int, chunk: int, most_logits: int) -> None:
        self.shelves, self.most_running, self.chunk, self.most_logits = shelves, most_running, chunk, most_logits
        self.prefixes = Prefixes(shelves)
        self.running: dict[Job, Progress] = {}
        self.waiting = OrderedDict[Job, Progress]()
        self.preemptions = 0
        self._smallest_ring = min(shelf.ring.capacity for shelf in shelves)
        self._is_full = False
        """The first waiting job did not fit, and none has left since."""

    def add(self, job: Job) -> None:
        if job not in self.running and job not in self.waiting:
            self.waiting[job] = Progress(job, owed=0 if job.scores_prompt else len(job.tokens) - 1)

    def remove(self, job: Job) -> None:
        self._is_full = False
        self.waiting.pop(job, None)
        if progress := self.running.pop(job, None):
            self._release(progress)

    def forget_prefixes(self) -> None:
        self.prefixes.clear()
        for progress in self.waiting.values():
            progress.digests = []

    def plan(self) -> Batch:
        """The next step. Call `commit` once it has run, or else remove its jobs."""
        decodes = sum(progress.pending == 1 for progress in self.running.values())
        batch = Batch(max(self.chunk - decodes, -(-self.chunk // 2)), self.most_logits, [[] for _ in self.shelves])
        for job, progress in list(self.running.items()):
            if job in self.running and (progress.pending == 1 or batch.has_room):
                self._advance(progress, batch)
        while self.waiting and batch.has_room and len(self.running) < self.most_running and not self._is_full:
            progress = next(iter(self.waiting.values()))
            if not self._admit(progress, batch):
                break
            self._advance(progress, batch)
        batch.chunks.sort(key=lambda chunk: chunk.stop - chunk.start > 1)
        return batch

    def commit(self, batch: Batch) -> None:
        for progress, start, _, stop in batch.chunks:
            progress.computed, progress.owed = stop, max(progress.owed, stop)
            for length in range(start // PAGE * PAGE + PAGE, stop + 1, PAGE):
                progress.digest = extended(progress.digest, progress.job, length)
                self.prefixes.keep_page(progress.digest, length, progress.tables, stop)
            if stop in progress.stops:
                self.prefixes.keep_snapshot(progress.digest, stop, progress.tables, passing=False)
            elif stop % PAGE == 0 and not progress.pending:
                # The answer may end before its next page does, and the next turn would go on from here.
                self.prefixes.settle(progress.passing, replaced=True)
                self.prefixes.keep_snapshot(progress.digest, stop, progress.tables, passing=True)
                progress.passing = progress.digest
            if not progress.pending:
                progress.digests, progress.stops = [], set()

    def _advance(self, progress: Progress, batch: Batch) -> None:
        start, stop = progress.computed, len(progress.job.tokens)
        is_prompt = progress.pending > 1
        if is_prompt:
            stops = (length for length in progress.stops if length > start)
            stop = min(stop, start + batch.tokens_left, progress.owed + batch.logits_left, *stops)
            stop = chunk_end(progress.job.insets, start, stop)
        while not self._fits(progress.tables, start, stop):
            if self._preempt_newest() is progress:
                return
        self._prepare(progress, stop, batch)
        first = min(progress.owed, stop)
        batch.chunks.append(Chunk(progress, start, first, stop))
        if is_prompt:
            batch.tokens_left -= stop - start
            batch.logits_left -= stop - first

    def _admit(self, progress: Progress, batch: Batch) -> bool:
        """Give a job its longest prefix and the pages for the rest of its tokens, unless it has to wait."""
        job, digests = progress.job, self._digests(progress)
        reused = self.prefixes.longest(digests)
        if self._awaits_another(digests, reused):
            return False
        start, stop = reused * PAGE, len(job.tokens)
        progress.tables = self.prefixes.tables(digests[: reused + 1])
        for shelf, table in zip(self.shelves, progress.tables, strict=True):
            shelf.use(table)
        if not self._fits(progress.tables, start, stop, headroom=bool(self.running)):
            self._release(progress)
            self._is_full = True
            return False
        self.running[job] = self.waiting.pop(job)
        progress.computed, progress.digest = start, digests[reused]
        self._prepare(progress, stop, batch)
        if progress.is_new:
            job.cached, progress.is_new = start, False
        if self._smallest_ring < job.most_tokens:
            self._stop_at(progress, self.prefixes.branch(digests) * PAGE)
            self._stop_at(progress, (stop - 1) // PAGE * PAGE)
        return True

    def _digests(self, progress: Progress) -> list[bytes]:
        if not progress.digests:
            progress.digests = [self.prefixes.root(progress.job.salt)]
            for length in range(PAGE, progress.owed + 1, PAGE):
                progress.digests.append(extended(progress.digests[-1], progress.job, length))
        return progress.digests

    def _awaits_another(self, digests: Sequence[bytes], reused: int) -> bool:
        """Whether a running job is about to compute more of these pages. If so, it will keep them."""
        for other in self.running.values():
            shared = done = max(reused, other.computed // PAGE)
            most = min(len(digests), len(other.digests)) - 1
            while shared < most and digests[shared + 1] == other.digests[shared + 1]:
                shared += 1
            if shared > done:
                self._stop_at(other, shared * PAGE)
                return True
        return False

    def _stop_at(self, progress: Progress, length: int) -> None:
        while block := block_around(progress.job.insets, length):
            length = block.first // PAGE * PAGE
        if len(progress.job.tokens) > self._smallest_ring:
            progress.stops.add(length)

    def _fits(self, tables: Sequence[Sequence[int]], start: int, stop: int, headroom: bool = False) -> bool:
        return all(
            shelf.needed(table, start, stop) + headroom * (shelf.count // _HEADROOM) <= shelf.available
            for shelf, table in zip(self.shelves, tables, strict=True)
        )

    def _prepare(self, progress: Progress, stop: int, batch: Batch) -> None:
        for shelf, table, copies in zip(self.shelves, progress.tables, batch.copies, strict=True):
            spare = min(shelf.available // (2 * self.most_running), _MOST_PAGES_AHEAD)
            copies += shelf.prepare(table, progress.computed, stop, min(stop + spare * PAGE, progress.job.most_tokens))

    def _preempt_newest(self) -> Progress:
        job, progress = self.running.popitem()
        self._release(progress)
        self.waiting[job] = Progress(job, progress.owed, is_new=False)
        self.waiting.move_to_end(job, last=False)
        self.preemptions += 1
        self._is_full = True
        return progress

    def _release(self, progress: Progress) -> None:
        self.prefixes.settle(progress.passing, replaced=False)
        for shelf, table in zip(self.shelves, progress.tables, strict=True):
            shelf.release(table)
