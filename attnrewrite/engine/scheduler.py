"""Decides what each step computes, and in which pages. It touches no tensor."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from attnrewrite.cache.allocator import STATES, Copy, KvGroup
from attnrewrite.cache.image_spans import block_around, chunk_end
from attnrewrite.engine.executor import Work
from attnrewrite.engine.fairness import Claim, Fairness
from attnrewrite.engine.jobs import Job
from attnrewrite.engine.prefixes import Prefixes, extended
from attnrewrite.hf.text import shared_start
from attnrewrite.ir.specs import FULL, PAGE, next_eviction

_MOST_PAGES_AHEAD = 4
"""While pages are plentiful, a job takes some for its answer in advance, so that they follow its others."""
_HEADROOM = 32
"""A new job leaves one page in this many for the running ones to grow into."""
_KEPT_PLACES = 8
"""One place in this many is kept for requests that have no job running."""
_MOST_MISFITS = 8
"""The waiting jobs that one step tries in vain."""


@dataclass(eq=False)
class JobState:
    """How far a job has got."""

    job: Job
    owed: int
    """The first token whose logits are still wanted."""
    arrival: int = 0
    evicted: int = 0
    """The length of its prompt, if it evicts there."""
    is_new: bool = True
    computed: int = 0
    tables: list[list[int]] = field(default_factory=list)
    """Its pages on each KV group."""
    digest: bytes = b""
    """That of its computed whole pages."""
    digests: list[bytes] = field(default_factory=list)
    """Those of its first 0, 1, 2... pages, up to the last that it could reuse. Empty once it decodes."""
    stops: set[int] = field(default_factory=set)
    """The lengths at which a chunk must end, for a snapshot."""
    passing: bytes = b""
    """The latest snapshot of its answer."""
    misfit: int = -1
    """How many jobs had left when it last did not fit."""
    awaited: "tuple[JobState, int] | None" = None
    """A job that is computing its prefix, and the length of that."""
    unverified: Sequence[int] = ()
    """The drafts that its last step ran. They lie in its pages after `computed`."""
    is_spoilt: bool = False
    """Its last step counts for nothing because of its drafts, and the next has none."""

    @property
    def request(self) -> Hashable:
        return self.job.request or self.job

    @property
    def claim(self) -> Claim:
        return Claim(self.request, self.pending, self.computed - self.job.most_tokens)

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - self.computed


class Chunk(NamedTuple):
    """One job's part of a step: tokens `start` to `stop`, and then drafts, with the logits from `first` on."""

    progress: JobState
    start: int
    first: int
    stop: int
    drafts: Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.stop + len(self.drafts)


@dataclass
class Batch:
    """A step while it is being filled."""

    tokens_left: int
    logits_left: int
    copies: list[list[Copy]]
    chunks: list[Chunk] = field(default_factory=list)

    def work(self) -> Work:
        tokens: list[int] = []
        keep: list[int] = []
        for chunk in self.chunks:
            tokens += [*chunk.progress.job.tokens[chunk.start : chunk.stop], *chunk.drafts]
            keep += range(len(tokens) - (chunk.end - chunk.first), len(tokens))
        starts, counts = [chunk.start for chunk in self.chunks], [chunk.end - chunk.start for chunk in self.chunks]
        tables = list(zip(*(chunk.progress.tables for chunk in self.chunks), strict=True))
        drafting = [row for row, chunk in enumerate(self.chunks) if chunk.drafts]
        image_spans = [chunk.progress.job.image_spans for chunk in self.chunks]
        evicted = [chunk.progress.evicted for chunk in self.chunks]
        spans = image_spans if any(image_spans) else ()
        return Work(self.copies, tokens, starts, counts, keep, tables, drafting, spans, evicted)


class Scheduler:
    """Requests take turns to start a job, and only a newer job makes way. So the oldest always advances."""

    def __init__(
        self, groups: Sequence[KvGroup], most_running: int, chunk: int, most_logits: int, share: int = 16
    ) -> None:
        self.groups, self.most_running, self.chunk, self.most_logits = groups, most_running, chunk, most_logits
        self.prefixes = Prefixes(groups)
        self.running: dict[Job, JobState] = {}
        self.waiting = OrderedDict[Job, JobState]()
        self.preemptions = 0
        self._fairness = Fairness(share)
        self._smallest_ring = min(group.ring.lasting for group in groups)
        self._periods = {group.ring.every for group in groups} - {0}
        self._after_prompts = [group for group in groups if group.ring.keep and not group.ring.every]
        self._most_drafts = min(x.ring.capacity - x.ring.sinks if x.ring != STATES else PAGE for x in groups) - 1
        """More would overwrite each other."""
        self._drafting: list[Chunk] = []
        self._arrivals = count()
        self._departures = 0

    def add(self, job: Job) -> None:
        if job not in self.running and job not in self.waiting:
            owed, evicted = 0 if job.scores_prompt else len(job.tokens) - 1, len(job.tokens) * bool(self._after_prompts)
            self.waiting[job] = JobState(job, owed, next(self._arrivals), evicted)

    def remove(self, job: Job) -> None:
        self._departures += 1
        self.waiting.pop(job, None)
        if progress := self.running.pop(job, None):
            self._accept(progress)
            self._release(progress)

    def forget_prefixes(self) -> None:
        self.prefixes.clear()
        for progress in self.waiting.values():
            progress.digests, progress.awaited = [], None

    def verify(self) -> list[JobState]:
        """Keeps the drafts that their jobs have accepted. If any must be taken back, returns all jobs that drafted."""
        chunks, self._drafting = self._drafting, []
        for chunk in chunks:
            self._accept(chunk.progress)
        is_due = any(x.progress.computed < x.end and x.progress.job in self.running for x in chunks)
        return [chunk.progress for chunk in chunks] if is_due else []

    def plan(self) -> Batch:
        """The next step, after `verify`. Call `commit` once it has run, or else remove its jobs."""
        self._make_way()
        decodes = sum(progress.pending == 1 for progress in self.running.values())
        batch = Batch(max(self.chunk - decodes, -(-self.chunk // 2)), self.most_logits, [[] for _ in self.groups])
        self._start_oldest(batch)
        self.running = dict(sorted(self.running.items(), key=lambda item: item[1].arrival))
        running, newcomer = list(self.running.values()), next(self._next_in_line(), None)
        claims = [progress.claim for progress in running]
        sizes = self._fairness.divide(claims, [newcomer.claim] if newcomer else [], batch.tokens_left)
        for progress, size in zip(running, sizes, strict=True):
            if size and progress.job in self.running and (progress.pending == 1 or batch.logits_left > 0):
                self._advance(progress, size, batch)
        for progress in self._next_in_line():
            if batch.tokens_left <= 0 or batch.logits_left <= 0:
                break
            if not self._admit(progress, batch):
                continue
            if size := self._fairness.grant(progress.claim, min(progress.pending, batch.tokens_left)):
                self._advance(progress, size, batch)
        if self.running and not batch.chunks:  # The small job for which the others rest could not start.
            self._advance(next(iter(self.running.values())), min(self._fairness.share, batch.tokens_left), batch)
        batch.chunks.sort(key=lambda chunk: chunk.stop - chunk.start > 1)
        return batch

    def add_drafts(self, batch: Batch, drafts_of: Callable[[Job], Sequence[int]]) -> None:
        """Drafts get what a planned step leaves. Beside other jobs, which they slow, they divide one share."""
        room = min(batch.tokens_left, batch.logits_left, self._fairness.share if len(batch.chunks) > 1 else self.chunk)
        rows = [row for row, x in enumerate(batch.chunks) if x.progress.job.drafts and x.progress.pending == 1]
        for done, row in enumerate(rows):
            progress, start, _, stop, _ = chunk = batch.chunks[row]
            most = min(-(-room // (len(rows) - done)), progress.job.most_tokens - stop - 1, self._most_drafts)
            most = min(most, self._next_eviction(progress) - stop - 1)  # That could not be taken back.
            if stop + most > self._smallest_ring:
                most = min(most, -stop % PAGE)  # A snapshot needs a step that ends where its page does.
            drafts = drafts_of(progress.job)[: max(most, 0)]
            if drafts and not progress.is_spoilt and self._fits(progress, start, stop + len(drafts)):
                self._prepare(progress, stop + len(drafts), batch)
                batch.chunks[row] = chunk._replace(drafts=drafts)
                room -= len(drafts)
        batch.chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)

    def new_pages(self, chunk: Chunk) -> list[list[int]]:
        """On each KV group, the pages that this chunk fills, and that would be kept one by one."""
        tables = zip(self.groups, chunk.progress.tables, strict=True)
        filled = slice(chunk.start // PAGE, chunk.stop // PAGE)
        return [table[filled] if chunk.stop <= group.ring.lasting else [] for group, table in tables]

    def commit(self, batch: Batch, unsound: Collection[Job] = (), failed: Collection[Job] = ()) -> None:
        """No later job gets the new pages of the `unsound`, and the `failed` are removed.

        If either kind had drafts, which may be to blame, it has only not advanced.
        """
        self._drafting = [chunk for chunk in batch.chunks if chunk.drafts]
        for progress, _, _, stop, drafts in (chunk for chunk in batch.chunks if chunk.progress.job in self.running):
            progress.is_spoilt = bool(drafts) and (progress.job in unsound or progress.job in failed)
            if progress.job in failed and not drafts:
                self.remove(progress.job)
            elif not progress.is_spoilt:
                self._extend(progress, stop, stop == len(progress.job.tokens), progress.job not in unsound)
                progress.unverified = drafts

    def _accept(self, progress: JobState) -> None:
        """A job's last token is left to compute even if it equals a draft, since its logits are wanted."""
        drafts, progress.unverified = progress.unverified, ()
        if drafts and (agreed := shared_start(drafts, progress.job.tokens[progress.computed : -1])):
            self._extend(progress, progress.computed + agreed, is_answering=True)

    def _extend(self, progress: JobState, stop: int, is_answering: bool, is_sound: bool = True) -> None:
        """Counts a job's tokens up to `stop` as computed, and keeps them for later jobs."""
        if 0 < progress.evicted <= stop:  # They now depend on where its prompt ended, so no other job can use them.
            progress.computed, progress.owed, progress.digests = stop, max(progress.owed, stop), []
            for group, table in zip(self.groups, progress.tables, strict=True):
                if stop == progress.evicted and group in self._after_prompts:
                    group.trim(table, stop)
            return
        for length in range(progress.computed // PAGE * PAGE + PAGE, stop + 1, PAGE):
            progress.digest = extended(progress.digest, progress.job, length)
            if is_sound:
                self.prefixes.keep_page(progress.digest, length, progress.tables, stop)
        progress.computed, progress.owed = stop, max(progress.owed, stop)
        if stop in progress.stops:
            self.prefixes.keep_snapshot(progress.digest, stop, progress.tables, passing=False)
        elif stop % PAGE == 0 and is_answering:
            # The answer may end before its next page does, and the next turn would go on from here.
            self.prefixes.settle(progress.passing, replaced=True)
            self.prefixes.keep_snapshot(progress.digest, stop, progress.tables, passing=True)
            progress.passing = progress.digest
        if is_answering:
            progress.digests, progress.stops = [], set()

    def _next_in_line(self) -> Iterator[JobState]:
        """The waiting jobs that may try to start. The caller admits each, or notes why it cannot."""
        tries = _MOST_MISFITS
        while self.waiting and tries and (free := self.most_running - len(self.running)):
            held, may_add = self._held(), free > self.most_running // _KEPT_PLACES
            for progress in sorted(self.waiting.values(), key=lambda progress: held[progress.request]):
                if held[progress.request] and not may_add:
                    return
                if progress.misfit != self._departures and not self._still_awaits(progress):
                    break
            else:
                return
            yield progress
            tries -= progress.job in self.waiting

    def _start_oldest(self, batch: Batch) -> None:
        """Newer jobs may pass one that does not fit. They make way once it is the oldest."""
        first = min(self.waiting.values(), key=lambda progress: progress.arrival, default=None)
        if first is None or any(progress.arrival < first.arrival for progress in self.running.values()):
            return
        while len(self.running) >= self.most_running or not self._admit(first, batch):
            self._preempt(max(self.running.values(), key=lambda progress: progress.arrival))

    def _held(self) -> Counter[Hashable]:
        return Counter(progress.request for progress in self.running.values())

    def _still_awaits(self, progress: JobState) -> bool:
        if progress.awaited is None:
            return False
        other, length = progress.awaited
        return self.running.get(other.job) is other and other.computed < length

    def _make_way(self) -> None:
        """A request with several jobs gives up one for a request that has none, and finds no memory."""
        held = self._held()
        if max(held.values(), default=0) < 2:
            return
        misfits = (x for x in self.waiting.values() if x.misfit == self._departures and not held[x.request])
        # A job that needs more than those it would displace only makes them start again and again.
        if (first := min(misfits, key=lambda x: x.job.most_tokens, default=None)) is not None:
            victim = self._most_dispensable(list(self.running.values()))
            if first.job.most_tokens <= victim.job.most_tokens:
                self._preempt(victim)
                first.misfit = -1

    def _most_dispensable(self, jobs: Sequence[JobState]) -> JobState:
        """The newest job of the request that has the most."""
        held = Counter(progress.request for progress in jobs)
        return max(reversed(jobs), key=lambda progress: held[progress.request])

    def _advance(self, progress: JobState, size: int, batch: Batch) -> None:
        start, stop = progress.computed, len(progress.job.tokens)
        is_prompt = progress.pending > 1
        if is_prompt:
            stops = (length for length in progress.stops if length > start)
            logits = -(-batch.logits_left // 2) if len(self.running) + len(self.waiting) > 1 else batch.logits_left
            stop = min(stop, start + size, progress.owed + logits, self._next_eviction(progress), *stops)
            stop = chunk_end(progress.job.image_spans, start, stop)
        while not self._fits(progress, start, stop):
            running = list(self.running.values())
            # Earlier jobs may be in the step already.
            self._preempt(victim := self._most_dispensable(running[running.index(progress) :]))
            if victim is progress:
                return
        self._prepare(progress, stop, batch)
        first = min(progress.owed, stop)
        batch.chunks.append(Chunk(progress, start, first, stop))
        if is_prompt:
            batch.tokens_left -= stop - start
            batch.logits_left -= stop - first

    def _admit(self, progress: JobState, batch: Batch) -> bool:
        """Give a job its longest prefix and the pages for the rest of its tokens, unless it has to wait."""
        job, digests = progress.job, self._digests(progress)
        reused = self.prefixes.longest(digests)
        if self._awaits_another(progress, reused):
            return False
        start, stop = reused * PAGE, len(job.tokens)
        progress.tables = self.prefixes.tables(digests[: reused + 1])
        for group, table in zip(self.groups, progress.tables, strict=True):
            group.use(table)
        if not self._fits(progress, start, stop, headroom=bool(self.running)):
            self._release(progress)
            progress.misfit = self._departures
            return False
        self.running[job] = self.waiting.pop(job)
        progress.computed, progress.digest = start, digests[reused]
        self._prepare(progress, stop, batch)
        if progress.is_new:
            job.cached, progress.is_new = start, False
        if self._smallest_ring < job.most_tokens:
            self._stop_at(progress, self.prefixes.branch(digests) * PAGE)
            self._stop_at(progress, ((progress.evicted or stop) - 1) // PAGE * PAGE)
        return True

    def _digests(self, progress: JobState) -> list[bytes]:
        if not progress.digests:
            progress.digests = [self.prefixes.root(progress.job.salt)]
            for length in range(PAGE, min(progress.owed + 1, progress.evicted or FULL), PAGE):
                progress.digests.append(extended(progress.digests[-1], progress.job, length))
        return progress.digests

    def _awaits_another(self, progress: JobState, reused: int) -> bool:
        """Whether an older job is about to compute more of its pages. If so, it will keep them."""
        digests = progress.digests
        for other in self.running.values():
            if other.arrival > progress.arrival:
                continue
            shared = done = max(reused, other.computed // PAGE)
            most = min(len(digests), len(other.digests)) - 1
            while shared < most and digests[shared + 1] == other.digests[shared + 1]:
                shared += 1
            if shared > done:
                self._stop_at(other, shared * PAGE)
                progress.awaited = other, shared * PAGE
                return True
        progress.awaited = None
        return False

    def _stop_at(self, progress: JobState, length: int) -> None:
        while block := block_around(progress.job.image_spans, length):
            length = block.first // PAGE * PAGE
        if len(progress.job.tokens) > self._smallest_ring:
            progress.stops.add(length)

    def _next_eviction(self, progress: JobState) -> int:
        after_prompt = progress.evicted if progress.evicted > progress.computed else FULL
        return min(after_prompt, next_eviction(self._periods, progress.computed))

    def _fits(self, progress: JobState, start: int, stop: int, headroom: bool = False) -> bool:
        return all(
            group.needed(table, start, stop, progress.evicted) + headroom * (group.count // _HEADROOM)
            <= group.available
            for group, table in zip(self.groups, progress.tables, strict=True)
        )

    def _prepare(self, progress: JobState, stop: int, batch: Batch) -> None:
        for group, table, copies in zip(self.groups, progress.tables, batch.copies, strict=True):
            spare = min(group.available // (2 * self.most_running), _MOST_PAGES_AHEAD)
            ahead = min(stop + spare * PAGE, progress.job.most_tokens)
            copies += group.prepare(table, progress.computed, stop, ahead, progress.evicted)

    def _preempt(self, progress: JobState) -> None:
        self._release(self.running.pop(job := progress.job))
        kept = progress.owed, progress.arrival, progress.evicted
        self.waiting[job] = JobState(job, *kept, is_new=False, misfit=self._departures)
        self.waiting.move_to_end(job, last=False)
        self.preemptions += 1

    def _release(self, progress: JobState) -> None:
        self.prefixes.settle(progress.passing, replaced=False)
        for group, table in zip(self.groups, progress.tables, strict=True):
            group.release(table)
