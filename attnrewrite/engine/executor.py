"""Runs the steps that the scheduler describes, on one pool that is allocated once."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.base import Replay
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.cache.allocator import STATES, Copy, Ring
from attnrewrite.cache.image_spans import ImageSpans
from attnrewrite.cache.pool import PageTables, Pool, slots_of_pages
from attnrewrite.cache.undo import Undo
from attnrewrite.engine.page_budget import rings_of
from attnrewrite.errors import Error, PlanError
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.warmup import engine_steps, warm_up_step
from attnrewrite.support.devices import to_device

Tables = Sequence[Sequence[Sequence[int]]]
"""For each KV group, the pages of each row."""


class Work(NamedTuple):
    """One step, in plain numbers that are the same for every rank."""

    copies: Sequence[Sequence[Copy]]
    """Those of each KV group, which are made before the step."""
    tokens: Sequence[int]
    starts: Sequence[int]
    counts: Sequence[int]
    keep: Sequence[int]
    tables: Tables
    drafting: Sequence[int] = ()
    """The rows that end in drafts."""
    image_spans: ImageSpans = ()
    """These hold tensors, so an engine that has other ranks takes no images."""
    evicted: Sequence[int] = ()
    """The length at which each row evicts after its prompt, or 0."""
    unread: tuple[Sequence[int], Tensor] | None = None
    """Places in `tokens`, and the true tokens for them, which only the device has."""


class Executor:
    def __init__(self, runner: Runner, counts: Mapping[Ring, int]) -> None:
        """`counts` has the pages of each KV group, in the order of a `Work`. Some groups may be other ranks' alone."""
        self._runner, self._counts = runner, counts
        whole = [PageTables.side_by_side(ring, [counts[ring] * ring.page_size]) for ring in rings_of(runner.layout)]
        # Left unwritten, so that a CPU's memory costs nothing until it is used.
        self.pool = Pool.allocate(runner.layout, whole, torch.empty)
        self._drafted: tuple[Undo, Pool] | None = None

    @torch.no_grad()
    def run(self, work: Work) -> tuple[Tensor, dict[int, Error]]:
        """The logits, and the rows for which a user's function has failed."""
        for ring, copies in zip(self._counts, work.copies, strict=True):
            self.pool.copy_pages(ring, copies)
        replays: dict[int, Replay] = {}
        self._drafted = self._before_drafts(work, replays) if work.drafting else None
        tokens, rows = to_device(work.tokens, self._runner.device), self._rows(work.tables)
        if work.unread:
            # A row with no valid choice ends once it is read. Until then it must not index past the embeddings.
            places, unread = work.unread
            tokens[to_device(places, tokens.device)] = unread.clamp(max=self._runner.id_count - 1)
        recorded = replays if work.drafting else None
        failures: dict[int, Error] = {}
        described = work.starts, work.counts, work.keep, recorded, work.image_spans, work.evicted
        logits = self._runner.step(rows, tokens, *described, failures)
        if evictor := self._runner.layout.evictor:
            for row, length in enumerate(map(add, work.starts, work.counts)):
                try:
                    for after_prompt in (False, True)[: 1 + (length == work.evicted[row])]:
                        evictor.run(rows, row, length, 0, after_prompt, None)
                except PlanError as error:
                    failures[row] = error
        return logits, failures

    def truncate(self, lengths: Sequence[int]) -> None:
        """Takes the drafting rows of the last step back to these lengths."""
        assert self._drafted is not None
        undo, rows = self._drafted
        undo.truncate(rows, lengths)

    def are_finite(self, pages: Sequence[Sequence[int]]) -> bool:
        """`pages` has some for each KV group."""
        sums = []
        for ring, own in zip(self._counts, pages, strict=True):
            if own and ring != STATES:
                slots = slots_of_pages(ring, own)
                sums += [slots.read(x).float().sum() for x in self.pool.tensors_of(ring) if x.is_floating_point()]
        return not sums or bool(torch.stack(sums).isfinite().all())

    def warm_up(self, most_running: int, most_tokens: int) -> None:
        """Writes to every page, so that the process has from now on all the memory that it will need for them."""
        for tensor in self.pool.tensors:
            tensor.zero_()
        for end, counts in engine_steps(self._runner, most_running, most_tokens):
            # What the pages hold is of no account, so all rows have the same.
            own = (PageTables.side_by_side(ring, [ring.pages(end) * ring.page_size]).rows for ring in self._counts)
            rows = self._rows([[*table] * len(counts) for table in own])
            warm_up_step(self._runner, rows, [end - count for count in counts], counts)

    def free(self) -> None:
        self.pool.stores.clear()
        self._drafted = None

    def _rows(self, tables: Tables) -> Pool:
        return self.pool.with_tables({x: PageTables(x, own) for x, own in zip(self._counts, tables, strict=True)})

    def _before_drafts(self, work: Work, replays: dict[int, Replay]) -> tuple[Undo, Pool]:
        rows = self._rows([[tables[row] for row in work.drafting] for tables in work.tables])
        offsets = list(accumulate(work.counts[:-1], initial=0))
        step = StateRows(work.starts, work.counts, offsets, range(len(offsets)), self._runner.device)
        step = step.only(work.drafting)
        return Undo(step.starts).recording(rows, step, replays), rows
