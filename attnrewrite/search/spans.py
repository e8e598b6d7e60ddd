"""Chooses a span for each KV head under a cache budget."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.analysis.recognize import all_rules
from attnrewrite.backends import load_backend
from attnrewrite.compiler import check_is_runnable
from attnrewrite.errors import InputError, UnsupportedModel
from attnrewrite.hf.corpus import token_ids
from attnrewrite.ir.specs import FULL, PAGE, ring_slots
from attnrewrite.passes import Pass, Phase
from attnrewrite.passes.buckets import Buckets
from attnrewrite.passes.latent import EXPANDED
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.passes.window import Window
from attnrewrite.patterns import Rule
from attnrewrite.plan.plan import Plan
from attnrewrite.plan.planner import plan_model
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import SelfCheck
from attnrewrite.search.profile import Profiler, RecallProbe
from attnrewrite.support.limits import MOST_COMPARED_TOKENS, check_count
from attnrewrite.support.progress import Progress, tracked
from attnrewrite.verification.quality import divergences

SINKS = 4
_PROFILE_PROBES, _CHOICE_PROBES, _HELD_OUT_PROBES = 6, 2, 3
_RECALL_WEIGHTS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_RECALL_KEPT = 0.97
"""A plan that keeps this share of the dense model's recall is good enough there, and text decides."""

Choice = tuple[tuple[int, ...], ...]
"""A span for each layer and KV head."""


@dataclass(frozen=True)
class Score:
    cache_share: float
    kl: float
    """From dense attention, on the plain part of the probes."""
    recall: float
    """The share of the repeated passage that was predicted."""


@dataclass(frozen=True)
class Search:
    plan: Plan
    spans: Choice
    held_out: dict[str, Score]


def search(
    model: nn.Module,
    text: str | Tensor,
    length: int,
    budget: float,
    base: Plan,
    tokenizer: Any,
    rules: Sequence[Rule],
    passes: Sequence[Pass],
    progress: Progress,
) -> Search:
    """`budget` is the share of the dense cache at `length` tokens. The result is `base` with the window found."""
    check_is_runnable(model)
    check_budget(length, budget)
    ids = token_ids(text, model, tokenizer, 64 * length)
    if len(ids) < 2 * length:
        raise InputError(
            f"the text has {len(ids):,} tokens; a search at this length needs {2 * length:,}, as part is held out"
        )
    split = len(ids) - max(length, len(ids) // 4)
    trial = _SpanTrial(model, base, rules, passes, length)
    probes = _probes(ids[:split], length, _PROFILE_PROBES + _CHOICE_PROBES)

    candidates = _candidates(length)
    uncached = apply_passes(trial.planned.found, [x for x in trial.planned.passes if x.phase < Phase.CACHE])
    profiler, generator = Profiler(uncached, candidates, SINKS), torch.Generator().manual_seed(0)
    for probe in tracked(probes[:_PROFILE_PROBES], "Profiling heads", progress):
        profiler.measure(probe, generator)
    losses = torch.cat(profiler.text), torch.cat(profiler.recall)
    text_loss, recall_loss = (loss / loss[:, 0].sum().clamp(min=1e-30) for loss in losses)

    costs = torch.tensor([[trial.bytes(layer, span) for span in candidates] for layer in trial.layer_of_head])
    least, whole = int(costs[:, 0].sum()), int(costs[:, -1].sum())
    if least > (allowance := budget * whole):
        raise InputError(f"the model's own windows leave no plan under a budget of {least / whole:.2f}")
    picks = (allocate(text_loss + weight * recall_loss, costs, allowance) for weight in _RECALL_WEIGHTS)
    choices = list(dict.fromkeys(trial.by_layer([candidates[index] for index in pick]) for pick in picks))
    dense, *scores = trial.score(map(_window, choices), probes[_PROFILE_PROBES:], "Trying allocations", progress)
    enough = min(_RECALL_KEPT * dense.recall, max(score.recall for score in scores))
    _, best = min((score.kl, choice) for score, choice in zip(scores, choices, strict=True) if score.recall >= enough)

    spans = range(PAGE - SINKS, length, PAGE)
    uniform = max(span for span in spans if sum(trial.bytes(layer, span) for layer in trial.layer_of_head) <= allowance)
    compared = Window(size=uniform, sinks=SINKS), _window(best)
    unseen, plan = _probes(ids[split:], length, _HELD_OUT_PROBES), replace(base, window=_window(best))
    held_out = trial.score(compared, unseen, "Validating on held-out text", progress)
    return Search(plan, best, dict(zip(("dense", f"{SINKS} sinks + {uniform}", "searched"), held_out, strict=True)))


def check_budget(length: int, budget: float) -> None:
    check_count("length", length, MOST_COMPARED_TOKENS)
    if not 0 < budget < 1 or int(budget * ring_slots(0, length)) < PAGE:
        raise InputError(f"the budget must be below 1, and leave each head {PAGE} slots: at least {PAGE}/length")


def _window(choice: Choice) -> Window:
    sizes = tuple(tuple("full" if span == FULL else span for span in layer) for layer in choice)
    return Window(size=sizes, sinks=SINKS, positions="absolute")


def _candidates(length: int) -> list[int]:
    """Spans that fill their slots exactly, about half as long again each time, and then full attention."""
    steps = sorted({size << power for power in range(24) for size in (2, 3)} | {1, 5})
    return [*(step * PAGE - SINKS for step in steps if step * PAGE < length), FULL]


def _probes(ids: Tensor, length: int, count: int) -> list[RecallProbe]:
    """Pieces from all over the text, in no order, that end by repeating a passage from near their start."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    starts = torch.linspace(0, len(ids) - length, count).long()[order]
    passage, probes = min(128, length // 8), []
    for index, start in enumerate(starts.tolist()):
        piece, source = ids[start : start + length].clone(), SINKS + (index * 7 % count) * passage // count
        piece[0], piece[-passage:] = ids[0], piece[source : source + passage].clone()  # The first may be BOS.
        probes.append(RecallProbe(piece, source, passage))
    return probes


def allocate(losses: Tensor, costs: Tensor, allowance: float) -> list[int]:
    """A candidate for each head: from the cheapest, take the upgrade that saves most a byte, while one fits."""
    loss, cost = losses.tolist(), costs.tolist()
    picks = [0] * len(loss)
    left = allowance - sum(by_span[0] for by_span in cost)

    def best_upgrade(head: int) -> list[tuple[float, int, int]]:
        now = picks[head]
        extra = {to: cost[head][to] - cost[head][now] for to in range(now + 1, len(cost[head]))}
        rates = {to: (loss[head][to] - loss[head][now]) / max(more, 1e-9) for to, more in extra.items() if more <= left}
        return sorted((rate, to, head) for to, rate in rates.items())[:1]

    queue = sorted(option for head in range(len(picks)) for option in best_upgrade(head))
    while queue:
        _, to, head = heapq.heappop(queue)
        if (more := cost[head][to] - cost[head][picks[head]]) <= left:
            picks[head], left = to, left - more
        for option in best_upgrade(head):
            heapq.heappush(queue, option)
    return picks


class _SpanTrial:
    """Runs the model under a choice of spans, through the passes and the backend that `compile` would use."""

    def __init__(
        self, model: nn.Module, base: Plan, rules: Sequence[Rule], passes: Sequence[Pass], length: int
    ) -> None:
        self.plan = partial(plan_model, model, rules=all_rules(rules), passes=passes)
        self.planned = self.plan(Plan(latent=EXPANDED))
        self.layers, self.length = self.planned.layers, length
        if not self.layers:
            raise UnsupportedModel("search chooses a span for each attention head, and this model has none")
        SelfCheck(self.planned).run()
        self.backend = load_backend(base.backend, self.planned.found.device)
        self.layer_of_head = [index for index, layer in enumerate(self.layers) for _ in range(layer.kv_heads)]
        self.dense = self._runner_for(None)
        self.dense.layout.check_fits(length)
        # Profiling holds float32 logits, their softmax and their gradient.
        self.dense.layout.check_memory(3 * length * self.dense.vocabulary * 4, length, 1)

    def bytes(self, index: int, span: int) -> int:
        spec = self.layers[index].spec
        slots = min(ring_slots(SINKS if span < FULL else 0, min(span, spec.reach)), ring_slots(0, self.length))
        return slots * (spec.key_size + spec.value_size)

    def by_layer(self, spans: list[int]) -> Choice:
        remaining = iter(spans)
        return tuple(tuple(next(remaining) for _ in range(layer.kv_heads)) for layer in self.layers)

    def _runner_for(self, window: Window | None) -> Runner:
        planned = self.plan(Plan(latent=EXPANDED, window=window), found=self.planned.found) if window else self.planned
        return Runner(planned.program, self.backend, Buckets(size=PAGE))

    def score(
        self, windows: Iterable[Window], probes: Sequence[RecallProbe], stage: str, progress: Progress
    ) -> list[Score]:
        """The score of dense attention, then that of each window."""
        scores, expected = list[Score](), list[Tensor]()
        for window in tracked([None, *windows], stage, progress):
            runner, kl, recall = self._runner_for(window) if window else self.dense, 0.0, 0.0
            for index, probe in enumerate(probes):
                logits = runner.logits(probe.ids).cpu()
                expected += [] if window else [logits]
                kl += float(divergences(expected[index][: probe.repeat], logits[: probe.repeat]).mean())
                recall += float((logits[probe.repeat : -1].argmax(-1) == probe.ids[probe.repeat + 1 :]).float().mean())
            share = runner.layout.nbytes(self.length, 1) / self.dense.layout.nbytes(self.length, 1)
            scores.append(Score(share, kl / len(probes), recall / len(probes)))
        return scores
