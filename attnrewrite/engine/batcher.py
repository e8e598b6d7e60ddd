"""Continuous batching: tokens in, logits out."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, compress, takewhile
from typing import Any

import torch
from torch import Tensor

from attnrewrite.cache.allocator import KvGroup, Ring
from attnrewrite.engine.executor import Executor, Work
from attnrewrite.engine.jobs import Job, Scored, Stats, StepFailed, Unread
from attnrewrite.engine.page_budget import PageBudget, page_bytes
from attnrewrite.engine.scheduler import Batch, Scheduler
from attnrewrite.errors import ContextOverflow, Error, InputError
from attnrewrite.model import Parts
from attnrewrite.support import ranks
from attnrewrite.support.devices import to_device
from attnrewrite.support.limits import MOST_CACHE_BYTES, MOST_ROWS, check_count

_MOST_LOGITS = 2**24
"""The numbers that one step returns for prompts."""
_LEAST_SEQUENCES = 1024
_STEPS_BETWEEN_COUNTS = 64
"""Reading the count of clipped values waits for the card."""
_CPU_SHARE, _ACCELERATOR_SHARE = 16, 256
"""A step of so many tokens takes only a few times as long as a step of one."""


class Batcher:
    """Runs many jobs at once in one pool of memory. Only `check` may be called from a second thread."""

    def __init__(self, parts: Parts, cache_bytes: int, most_running: int = 64) -> None:
        cache_bytes = check_count("cache_bytes", cache_bytes, MOST_CACHE_BYTES)
        most_running = check_count("most_running", most_running, MOST_ROWS)
        self._parts, runner, layout = parts, parts.runner, parts.layout
        self._ranks = _Ranks(parts.planned.plan.parallel.tensor)
        costs, limits = self._ranks.agree(page_bytes(layout), layout.most_tokens, cache_bytes, most_running)
        longest, self._budget, self._most_running = limits
        # A job may leave three prefixes behind: its start, its prompt and its answer.
        self._page_budget = PageBudget(costs, longest, max(_LEAST_SEQUENCES, 4 * self._most_running))
        counts = self._page_budget.divide(self._budget)
        self.most_tokens = self._page_budget.most_tokens(counts)
        """The longest job, prompt and answer together, that the pool and the model allow."""
        if not self.most_tokens:
            raise InputError(f"{self._too_small(1)}.")
        pages = dict(zip(self._page_budget.rings, counts, strict=True))
        self._executor = Executor(runner, pages)
        groups = [KvGroup(ring, count) for ring, count in pages.items()]
        most_logits = max(_MOST_LOGITS // runner.vocabulary, 1)
        share = _CPU_SHARE if runner.device.type == "cpu" else _ACCELERATOR_SHARE
        self._scheduler = Scheduler(groups, self._most_running, runner.chunk, most_logits, share)
        self._revision = layout.revision
        self._clip_counter, self._clipped, self._steps = parts.program.clip_counter(), 0, 0
        self.runs_ahead = parts.planned.plan.parallel.tensor == 1
        """Whether `step` takes unread tokens. Other ranks have to be sent them."""
        self._is_open = True
        self._failed: dict[Job, Error] = {}

    @property
    def idle(self) -> bool:
        return not self._scheduler.running and not self._scheduler.waiting

    def stats(self) -> Stats:
        scheduler, nbytes = self._scheduler, self._page_budget.nbytes
        used = nbytes([len(group.users) for group in scheduler.groups])
        held = nbytes([group.count - len(group.free) for group in scheduler.groups])
        total = nbytes([group.count for group in scheduler.groups])
        counter = self._clip_counter
        if counter is not None and (counter.is_cpu or self.idle or self._steps % _STEPS_BETWEEN_COUNTS == 0):
            self._clipped = int(counter)
        counts = len(scheduler.running), len(scheduler.waiting)
        return Stats(*counts, used, held - used, total, scheduler.preemptions, self._clipped)

    def check(self, job: Job) -> None:
        """Raise if the job could never run to its end."""
        if not job.tokens:
            raise InputError("the prompt is empty. Give at least one token, such as the tokenizer's BOS.")
        length = max(job.most_tokens, len(job.tokens))
        self._parts.layout.check_fits(length)
        if length > self._page_budget.longest:
            raise ContextOverflow(
                f"{length} tokens are needed and another rank's cache holds {self._page_budget.longest}. "
                "Raise the limit in [buckets], or add a window that fits."
            )
        if length > self.most_tokens:
            raise ContextOverflow(f"{self._too_small(length)}, or shorten the prompt or the answer.")
        self._check_tokens(job, job.tokens)

    def add(self, job: Job) -> None:
        self._check_open()
        self.check(job)
        self._scheduler.add(job)

    def remove(self, job: Job) -> None:
        """End a job in any state. What it has computed stays for later ones, until its memory is needed."""
        self._scheduler.remove(job)

    def step(self, unread: Unread | None = None) -> list[Scored]:
        """Run the model once. A job whose last token is scored must get one more, or be removed, before the next.

        For the jobs of `unread`, that happens once this step is queued. A job that ends there has run a token in vain.
        """
        self._check_open()
        self._steps += 1
        places = {job: at for job, at in unread.places.items() if job in self._scheduler.running} if unread else {}
        if drafted := self._scheduler.verify():
            lengths = [progress.computed for progress in drafted]
            jobs = [progress.job for progress in drafted if progress.job in self._scheduler.running]
            with self._together(jobs, "truncate", lengths):
                self._executor.truncate(lengths)
        self._check_answers(places)
        if self._revision != self._parts.layout.revision:
            self._revision = self._parts.layout.revision
            self._scheduler.forget_prefixes()
        with _one_token_longer(places):
            batch = self._scheduler.plan()
            if not batch.chunks:
                return []
            # A backend that pads would run the rows with drafts as a step of their own.
            if not self._parts.runner.backend.pads or len(batch.chunks) == 1:
                self._scheduler.add_drafts(batch, self._drafts_of)
            work, jobs = batch.work(), [chunk.progress.job for chunk in batch.chunks]
        if unread and (fed := _unread_among(batch, places)):
            work = work._replace(unread=(list(fed), unread.tokens[to_device([*fed.values()], unread.tokens.device)]))
        with self._together(jobs, "run", work):
            logits, failures = self._executor.run(work)
            if unread:
                unread.read()
            pieces = logits.split([chunk.end - chunk.first for chunk in batch.chunks])
            unsound = self._unsound(batch, pieces)
        running = self._scheduler.running
        failed = {jobs[row]: error for row, error in failures.items() if jobs[row] in running}
        self._scheduler.commit(batch, unsound, failed)
        self._failed |= {job: error for job, error in failed.items() if job not in running}
        scored = ((x, own) for x, own in zip(batch.chunks, pieces, strict=True) if x.progress.job in running)
        return [Scored(x.progress.job, x.first, own) for x, own in scored if len(own) and not x.progress.is_spoilt]

    def take_failed(self) -> dict[Job, Error]:
        """The jobs for which a user's function has failed since the last call. They have been removed."""
        failed, self._failed = self._failed, {}
        return failed

    def warm_up(self) -> None:
        """Claim the pool's memory and run each kind of step, so that nothing grows or compiles later."""
        self._check_open()
        if not self.idle:
            raise InputError("warming up overwrites the cache. Do it before the first request, or when none is left.")
        self._parts.check()
        self._scheduler.forget_prefixes()
        with self._ranks.together("warm_up"):
            self._warm_up()

    def after_call(self) -> None:
        """Run the passes' hooks of that name, on every rank."""
        self._check_open()
        with self._ranks.together("after_call"):
            self._parts.after_call()

    def close(self) -> None:
        """Free the pool, and let the other ranks go."""
        was_open, self._is_open = self._is_open, False
        self._executor.free()
        if was_open and self._ranks.in_unison and self._parts.planned.rank == 0:
            self._ranks.send("close")

    def follow(self) -> None:
        """On a rank other than the first: do what that one does, until it closes."""
        self._check_open()
        if self._parts.planned.rank == 0:
            raise InputError("the first rank leads. Call follow() on the others only.")
        while (order := self._ranks.receive()) != ["close"]:
            match order:
                case "run", work:
                    self._executor.run(Work(*work))
                case "truncate", lengths:
                    self._executor.truncate(lengths)
                case ["warm_up"]:
                    self._warm_up()
                case ["after_call"]:
                    self._parts.after_call()
        self.close()

    def _warm_up(self) -> None:
        with self._parts.program.counters_restored():
            self._executor.warm_up(self._most_running, self.most_tokens)

    @contextmanager
    def _together(self, jobs: Sequence[Job], *order: Any) -> Iterator[None]:
        """Has the other ranks do what the body does. If it fails, the jobs are lost."""
        try:
            with self._ranks.together(*order):
                yield
        except BaseException as error:
            failure = self._failure(jobs, error)
            if self._ranks.in_unison and isinstance(error, Exception):
                raise failure from error
            raise

    def _unsound(self, batch: Batch, pieces: Sequence[Tensor]) -> set[Job]:
        """A value that overflows spoils the earlier tokens of its chunk too, since a masked one is multiplied by 0."""
        prompts = (chunk for chunk in batch.chunks if chunk.stop - chunk.start > 1)
        unsound = [x for x in prompts if not self._executor.are_finite(self._scheduler.new_pages(x))]
        if drafted := [(x, own[:, 0].isnan().any()) for x, own in zip(batch.chunks, pieces, strict=True) if x.drafts]:
            chunks, flags = zip(*drafted, strict=True)
            unsound += compress(chunks, torch.stack(flags).tolist())
        return {chunk.progress.job for chunk in unsound}

    def _drafts_of(self, job: Job) -> list[int]:
        """A draft is only a guess, so one that the model cannot take is dropped."""
        runner = self._parts.runner
        return list(takewhile(lambda token: 0 <= token < runner.id_count and token != runner.padding_id, job.drafts))

    def _check_open(self) -> None:
        if not self._is_open:
            raise Error("this engine is closed. Make a new one.")
        if not self._ranks.in_unison:
            raise Error("a step has failed, and the ranks no longer agree on what comes next. Start them all again.")

    def _check_answers(self, unread: Collection[Job]) -> None:
        """A bad token must fail its own job alone, and not the step that it would be part of."""
        for job, progress in self._scheduler.running.items():
            if progress.computed == progress.owed > 0 and job not in unread:
                try:
                    if not progress.pending:
                        raise InputError("a job got no new token. Append one, or remove the job.")
                    self._check_tokens(job, job.tokens[progress.computed : progress.computed + 1])
                except InputError as error:
                    raise self._failure([job], error) from error

    def _check_tokens(self, job: Job, new: Sequence[int]) -> None:
        runner = self._parts.runner
        if len(job.tokens) > job.most_tokens:
            raise InputError(
                f"a job has {len(job.tokens)} tokens, and its most_tokens is {job.most_tokens}. Raise that."
            )
        if (wrong := min(new)) < 0 or (wrong := max(new)) >= runner.id_count:
            raise InputError(
                f"token id {wrong} is outside the model's {runner.id_count} ids. Is the tokenizer the model's own?"
            )
        if runner.padding_id in new:
            raise InputError(
                f"the model gives token {runner.padding_id} no position of its own, and a cache numbers every token. "
                "Leave it out."
            )

    def _failure(self, jobs: Sequence[Job], cause: BaseException) -> StepFailed:
        for job in jobs:
            self.remove(job)
        return StepFailed(jobs, cause)

    def _too_small(self, length: int) -> str:
        least = self._page_budget.least_budget(length)
        return (
            f"a cache of {self._budget:,} bytes holds a request of {self.most_tokens:,} tokens, and not of {length:,}. "
            f"Raise its size to at least {least:,} bytes ({-(-least // 2**20):,}MiB)"
        )


@contextmanager
def _one_token_longer(jobs: Collection[Job]) -> Iterator[None]:
    """Planning reads how many tokens a job has, and never its last one."""
    for job in jobs:
        job.tokens.append(0)
    try:
        yield
    finally:
        for job in jobs:
            job.tokens.pop()


def _unread_among(batch: Batch, places: Mapping[Job, int]) -> dict[int, int]:
    """From the place of each unread token among the step's tokens, to its place among the unread."""
    ends = accumulate(chunk.end - chunk.start for chunk in batch.chunks)
    chunks = ((end, chunk.progress.job, chunk.stop) for end, chunk in zip(ends, batch.chunks, strict=True))
    return {end - 1: places[job] for end, job, stop in chunks if job in places and stop > len(job.tokens)}


class _Ranks:
    """Under `[parallel]`, the first rank schedules, and the others run what it sends. With one, nothing is sent."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._channel = ranks.Channel() if count > 1 else None
        self.in_unison = True
        """False after a failure that has left the others somewhere inside a step. Nothing can call them back."""

    def agree(self, costs: dict[Ring, int], *limits: int) -> tuple[list[dict[Ring, int]], list[int]]:
        """Every rank's costs, and the least of each limit."""
        if self._channel is None:
            return [costs], list(limits)
        own = json.dumps([list(costs.items()), limits])
        all_costs, all_limits = zip(
            *(json.loads(self._channel.share(own, rank)) for rank in range(self._count)), strict=True
        )
        least = [min(values) for values in zip(*all_limits, strict=True)]
        return [{Ring(*ring): size for ring, size in items} for items in all_costs], least

    def send(self, *order: Any) -> None:
        """`Batcher.follow` lists the orders."""
        if self._channel is not None:
            self._channel.share(json.dumps(order))

    @contextmanager
    def together(self, *order: Any) -> Iterator[None]:
        """On the first rank: have the others do what the body does."""
        self.in_unison = self._channel is None
        self.send(*order)
        yield
        self.in_unison = True

    def receive(self) -> Any:
        """The first rank's next order. If that rank dies, this raises."""
        assert self._channel is not None
        return json.loads(self._channel.share())
