"""Finds the plans whose caches fit in a number of bytes, and what each gives up."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from attnrewrite.backends.base import Backend
from attnrewrite.cache.layout import Layout
from attnrewrite.compiler import compile
from attnrewrite.errors import ContextOverflow, Error, PlanError
from attnrewrite.ir.program import Store
from attnrewrite.ir.specs import FULL, PAGE, Retention
from attnrewrite.passes import Pass
from attnrewrite.passes.kv import Kv
from attnrewrite.passes.window import Window
from attnrewrite.patterns import Rule
from attnrewrite.plan.plan import Plan
from attnrewrite.plan.planner import Planned, plan_model
from attnrewrite.runtime.runner import Sizing, usual_chunk
from attnrewrite.support.progress import Progress, tracked
from attnrewrite.verification.quality import divergences

SINKS = 4
_SHARE_FOR_A_CHUNK = 8
"""Chunks are halved until a step needs at most one byte in this many of the budget beside the cache."""
_COMPARED_TOKENS = 1024


@dataclass(frozen=True)
class Budget:
    nbytes: int
    length: int
    batch: int


@dataclass(frozen=True)
class Option:
    format: str
    window: int | None
    """The tokens that it keeps beside the sinks, if it forgets any."""
    plan: Plan
    nbytes: int
    peak: int
    notes: tuple[str, ...]
    kl: float | None = None


class Options:
    """Plans that differ from `base` only in how the cache is kept. The model may be without weights."""

    def __init__(
        self,
        model: nn.Module,
        base: Plan,
        budget: Budget,
        backend: Backend,
        device: torch.device,
        rules: Sequence[Rule] = (),
        passes: Sequence[Pass] = (),
    ) -> None:
        self.budget = budget
        self.backend = backend
        self.device = device
        # A cache of one fixed length never grows, and cannot be filled past its budget.
        self.base = replace(base, buckets=replace(base.buckets, max_length=budget.length))
        self.dense = plan_model(model, self.base, rules, backend.fp8_max, passes=passes)
        self.passes = passes
        self.unsized: list[str] = []
        """The formats that are left out, since their size depends on weights that the model lacks."""

    def all(self) -> list[Option]:
        """From the least cost to the most: every format whole, and then the widest windows that fit."""
        if not self.dense.layers:  # No format and no window changes a mixer's state.
            return [self._option("dense", None, self.dense)]
        whole, windows, refusals = [], [], list[Error]()
        # FP8 is as large as int8, and rounds more coarsely.
        for name in ("dense", "int8", "int4"):
            try:
                planned = self._planned(name, None)
            except PlanError:  # The model's heads do not suit this format.
                continue
            if planned.needs_weights:
                self.unsized.append(name)
                continue
            try:
                whole.append(self._option(name, None, planned))
                if whole[-1].peak <= self.budget.nbytes:
                    continue
            except ContextOverflow as refusal:
                refusals.append(refusal)
            if (size := self._widest_window(planned)) + SINKS < self.budget.length:
                windows.append((name, size))
        # Forgetting costs more than rounding does, so a wider window goes first.
        for name, size in sorted(windows, key=lambda pair: -pair[1]):
            try:
                whole.append(self._option(name, size, self._planned(name, size)))
            except (ContextOverflow, PlanError) as refusal:  # Pooled keys take no window.
                refusals.append(refusal)
        if not whole:
            raise refusals[0]
        return whole

    def _planned(self, name: str, size: int | None) -> Planned:
        dense, window = self.dense, Window(size, sinks=SINKS) if size else None
        plan = replace(self.base, window=window, kv=None if name == "dense" else Kv(name))
        return plan_model(dense.model, plan, dense.rules, dense.fp8_max, passes=self.passes, found=dense.found)

    def _option(self, name: str, size: int | None, planned: Planned) -> Option:
        layout, budget = self._layout(planned), self.budget
        layout.check_fits(budget.length)
        chunk = self._chunk(layout)
        plan = planned.plan
        if self._beside(layout, chunk) > self._beside(layout, 1):  # Another device would take longer chunks.
            plan = replace(plan, buckets=replace(plan.buckets, chunk=chunk))
        nbytes = layout.nbytes(budget.length, budget.batch)
        return Option(name, size, plan, nbytes, self._peak(layout), tuple(planned.notes))

    def _widest_window(self, planned: Planned) -> int:
        """In whole pages, and no wider than the model was trained for. One page if not even that fits."""

        def peak(pages: int) -> int:
            stores = tuple(_within(store, pages * PAGE - SINKS) for store in planned.program.stores)
            return self._peak(replace(self._layout(planned), stores=stores))

        most = min(self.budget.length - 1, planned.trained_length or FULL) // PAGE
        return max(bisect_right(range(1, most + 1), self.budget.nbytes, key=peak), 1) * PAGE - SINKS

    def _layout(self, planned: Planned) -> Layout:
        return Sizing(planned.program, self.backend, planned.plan.buckets).layout

    def _peak(self, layout: Layout) -> int:
        return layout.nbytes(self.budget.length, self.budget.batch) + self._beside(layout, self._chunk(layout))

    def _chunk(self, layout: Layout) -> int:
        chunk, allowed = usual_chunk(self.device), self._beside(layout, 1) + self.budget.nbytes // _SHARE_FOR_A_CHUNK
        while chunk > PAGE and self._beside(layout, chunk) > allowed:
            chunk //= 2
        return self.base.buckets.chunk or chunk

    def _beside(self, layout: Layout, chunk: int) -> int:
        """What a step holds beside the cache: the chunk that waits for a ring, and copies to undo the step with."""
        total = layout.state_bytes
        for store in layout.stores:
            if (slots := layout.capacity(store.spec)) < self.budget.length:
                copied = slots if layout.is_regular else 0
                total += store.slot_bytes * (chunk + min(chunk, slots) + copied)
        return self.budget.batch * total


def _within(store: Store, size: int) -> Store:
    return replace(store, spec=Retention(SINKS, min(store.spec.reach, size)))


@torch.no_grad()
def measured(
    options: Sequence[Option],
    model: nn.Module,
    ids: Tensor,
    rules: Sequence[Rule],
    passes: Sequence[Pass],
    progress: Progress,
) -> list[Option]:
    """The options with their KL from the first, at tokens that are spread evenly over `ids`."""
    kept = torch.linspace(0, len(ids) - 1, min(len(ids), _COMPARED_TOKENS), device="cpu").round().long()
    results, first = list[Option](), None
    for option in tracked(options, "Measuring each option", progress):
        fast = compile(model, replace(option.plan, fuse=False), rules=rules, passes=passes)
        logits = fast(ids[None].to(fast.device), logits_to_keep=kept).logits[0].cpu()
        first = logits if first is None else first
        results.append(replace(option, kl=float(divergences(first, logits).mean().nan_to_num(torch.inf))))
    return results
