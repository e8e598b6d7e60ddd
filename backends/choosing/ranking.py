"""Makes the summaries of a step's groups of tokens, and ranks them for each query, in torch's own ops."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step, no_faults
from attnrewrite.backends.choosing import places
from attnrewrite.backends.pages import gather, scatter
from attnrewrite.ir.choosing import best_pages, blocks_of_queries, ranker
from attnrewrite.ir.specs import PAGE, ChoiceSpec, Retention

_MOST_BATCHED = 2**27
"""The numbers that the rows of one batch of ranks may take."""


class SlotCopier:
    """Reads and writes some slots of a store. The slot -1 gives zeros, and takes nothing."""

    def take(self, step: Step, store: Tensor, slots: Tensor) -> Tensor:
        return gather(store, slots.clamp(min=0)).masked_fill_(slots[:, None] < 0, 0)

    def put(self, step: Step, store: Tensor, slots: Tensor, chunk: Tensor) -> None:
        sources = (slots >= 0).nonzero()[:, 0]
        scatter(store, slots[sources], gather(chunk, sources))


def numbered(step: Step, heads: int) -> Tensor:
    if numbered not in step.memo:
        step.memo[numbered] = step.derive(places.token_places)[1, :, None].int()
    numbers: Tensor = step.memo[numbered]
    return numbers.expand(1, heads, -1, 1)


@dataclass(eq=False)
class Groups:
    retention: Retention
    size: int
    span: int
    copier: SlotCopier

    def __call__(self, step: Step, store: Tensor) -> list[Tensor]:
        sizes = self.retention, self.size, self.span
        tokens = self.copier.take(step, store, step.derive(places.group_sources, *sizes, False))
        if step.tables[self.retention].has_deferred:
            tokens += self.copier.take(
                step, step.deferred(store).contiguous(), step.derive(places.group_sources, *sizes, True)
            )
        return [tokens.unflatten(2, (-1, self.span)), step.derive(places.group_numbers, self.size)]


@dataclass(eq=False)
class AppendGroups:
    size: int
    copier: SlotCopier

    def __call__(self, step: Step, stores: Sequence[Tensor], entries: Sequence[Tensor]) -> None:
        for store, new in zip(stores, entries, strict=True):
            targets = step.derive(places.group_targets, self.size, new.shape[3] // store.shape[3])
            self.copier.put(step, store, targets, new.reshape(*store.shape[:2], -1, store.shape[3]))


def entries_of(store: Tensor, width: int) -> Tensor:
    """A view [heads, slots, width] of the entry that would begin at each slot."""
    return store[0].flatten(1).unfold(1, width, store.shape[3])


class Choose:
    def __init__(self, spec: ChoiceSpec) -> None:
        self.spec = spec

    def __call__(
        self, step: Step, q: Tensor, summaries: Tensor, constants: Sequence[Tensor], weights: Tensor | None = None
    ) -> Tensor | None:
        """None where a wide step chooses every key, which the usual kernels read more quickly."""
        spec, most = self.spec, int(self.spec.passed(places.ends_of(step).max() - 1))
        if step.width > 1 and most <= spec.keep:
            return None
        # Right for each query that has passed too few pages to drop one.
        chosen = torch.arange(min(spec.keep, most) + 1, device=q.device).repeat(1, spec.choosers, q.shape[2], 1)
        for row, (start, count, offset) in enumerate(zip(step.starts, step.counts, step.offsets, strict=True)):
            if not count or (passed := spec.passed(start + count - 1)) <= spec.keep:
                continue
            entries = self._entries(step, summaries, row, passed * spec.page // spec.group)
            ranks = ranker(spec, entries, constants)
            for block in blocks_of_queries(spec.heads, count, entries.shape[1]):
                own = slice(offset + block.start, offset + block.stop)
                self._keep_best(step, ranks(q[0, :, own], None if weights is None else weights[0, :, own]), own, chosen)
        return chosen

    def _entries(self, step: Step, store: Tensor, row: int, count: int) -> Tensor:
        """[heads, count, width]. A view, if the row's pages lie side by side."""
        spec, table = self.spec, step.tables[Retention()]
        pieces, pages = spec.width // store.shape[3], table.pages.rows[row][: -(-count * spec.group // PAGE)]
        if (np.diff(pages) == PAGE).all():
            return entries_of(store, spec.width)[:, pages[0] + spec.group - pieces :: spec.group][:, :count]
        slots = step.derive(places.entries, spec.group, pieces)[0, row, :count]
        return entries_of(store, spec.width)[:, slots]

    def _keep_best(self, step: Step, ranks: Tensor, own: slice, chosen: Tensor) -> None:
        rows, tokens = step.derive(places.token_places)[:, own]
        chosen[0, :, own] = best_pages(ranks, tokens, self.spec)
        if self.spec.function:
            counted = torch.arange(ranks.shape[2], device=ranks.device) < self.spec.passed(tokens)[:, None]
            faults, is_nan = step.derive(no_faults), (ranks.isnan() & counted).any(2).any(0)
            has_nan = torch.zeros_like(faults).index_add_(0, rows, is_nan.long()) > 0
            faults.masked_fill_(has_nan & (faults == 0), self.spec.layer + 1)


class BatchedChoose(Choose):
    """Ranks for all rows of a decode step at once, in shapes that depend on no row's length."""

    def __init__(self, copier: SlotCopier, spec: ChoiceSpec) -> None:
        super().__init__(spec)
        self.copier = copier
        self.can_map = True

    def __call__(
        self, step: Step, q: Tensor, summaries: Tensor, constants: Sequence[Tensor], weights: Tensor | None = None
    ) -> Tensor | None:
        if step.width > 1:
            return super().__call__(step, q, summaries, constants, weights)
        spec, pieces = self.spec, self.spec.width // summaries.shape[3]
        firsts = step.derive(places.entries, spec.group, pieces)[0, step.derive(places.token_places)[0]]
        slots, groups = firsts[..., None] + torch.arange(pieces, device=q.device), firsts.shape[1]
        pages = -(-groups * spec.group // spec.page)
        chosen = firsts.new_empty(1, spec.choosers, q.shape[2], min(spec.keep, pages) + 1)

        def rank(entries: Tensor, query: Tensor, weight: Tensor | None = None) -> Tensor:
            return ranker(spec, entries, constants)(query[:, None], None if weight is None else weight[:, None])[:, 0]

        each = groups * (spec.heads * spec.width if spec.function else spec.heads + spec.width)
        size = max(_MOST_BATCHED // each, 1)
        for own in (slice(first, first + size) for first in range(0, q.shape[2], size)):
            entries = self.copier.take(step, summaries, slots[own].flatten()).view(
                summaries.shape[1], -1, groups, spec.width
            )
            given = [x.transpose(0, 1) for x in (entries, *(x[0, :, own] for x in (q, weights) if x is not None))]
            self._keep_best(step, self._mapped(rank, given).transpose(0, 1), own, chosen)
        return chosen

    def _mapped(self, rank: Callable[..., Tensor], given: Sequence[Tensor]) -> Tensor:
        """vmap refuses some of what a user's function may do, such as a write into a tensor that all rows share."""
        if self.can_map:
            with suppress(RuntimeError):
                return torch.vmap(rank)(*given)  # type: ignore[no-any-return]
        self.can_map = False
        return torch.stack([rank(*own) for own in zip(*given, strict=True)])
