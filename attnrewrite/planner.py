"""Applies a plan to a model, as far as that goes without weights or a backend."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from attnrewrite import ranks
from attnrewrite.analysis.distance import why_positions_are_absolute
from attnrewrite.analysis.layers import Layer, find_layers
from attnrewrite.analysis.recognize import recognize
from attnrewrite.capture.trace import Request
from attnrewrite.errors import PlanError, UnsupportedModel
from attnrewrite.files import PathLike
from attnrewrite.hf.internals import trained_length
from attnrewrite.ir.program import LONGEST_TRIAL, TRIAL_LENGTH, Limit, Program
from attnrewrite.ir.reference import FP8_MAX
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.base import Pass, run_passes
from attnrewrite.passes.buckets import InsertCache
from attnrewrite.passes.fp8 import Quantize
from attnrewrite.passes.gqa import ShareHeads
from attnrewrite.passes.observe import Observe, observed
from attnrewrite.passes.parallel import Shard
from attnrewrite.passes.rows import SelectRows
from attnrewrite.passes.window import SlideWindow
from attnrewrite.patterns.rules import Rule
from attnrewrite.plan import Plan, Window, precision
from attnrewrite.plan.calibration import Calibration
from attnrewrite.plan.quant_config import read_quant_config
from attnrewrite.plan.spans import resolve_spans

EXACT_PASSES = (ShareHeads(), InsertCache(), SelectRows())


@dataclass
class Planned:
    model: nn.Module
    plan: Plan
    rules: Sequence[Rule]
    found: Program
    """The attention graph, exactly as the model computes it."""
    layers: list[Layer]
    passes: list[Pass]
    stages: dict[str, Program] = field(default_factory=dict)
    """The graph after the rules and after each pass."""
    notes: list[str] = field(default_factory=list)
    horizon: int | None = None
    """The total length at which the plan fixed the model's arithmetic, if it did."""
    rank: int = 0
    stats: Path | None = None
    """Where a MEASURE run writes what it has seen."""

    @property
    def program(self) -> Program:
        return next(reversed(self.stages.values()))

    @property
    def window(self) -> SlideWindow | None:
        return next((current for current in self.passes if isinstance(current, SlideWindow)), None)

    @property
    def is_exact(self) -> bool:
        return self.horizon is None and not self.stages.keys() & {"window", "fp8"}

    @property
    def kept_tokens(self) -> int:
        """For how many tokens no head forgets one."""
        return self.window.sinks + min(map(min, self.window.spans)) if self.window else FULL

    @property
    def positions_in_cache(self) -> int:
        """How many positions the model ever sees."""
        return self.kept_tokens if self.window and self.window.cache_positions else FULL

    @property
    def wanted_length(self) -> int:
        """The length at which the plan fixes the model's arithmetic, if that changes before."""
        return min(self.positions_in_cache, self.plan.buckets.max_length or FULL)

    @property
    def exact_tokens(self) -> int:
        """For how many tokens the plan changes nothing."""
        return 0 if self.horizon or "fp8" in self.stages else self.kept_tokens

    def save_calibration(self, observing: Program, path: PathLike) -> None:
        """What the observers in `observing` have seen. Every rank calls this, and the first writes."""
        largest = observed(observing, [layer.spec.heads for layer in self.layers])
        calibration = Calibration.of(self.model, self.layers, largest)
        if self.rank == 0:
            calibration.save(path)
        if self.plan.parallel.tensor > 1:
            ranks.from_first(torch.zeros(1, device=observing.device))  # Nobody goes on before the file exists.

    def warn(self, message: str) -> None:
        self.notes.append(message)
        warnings.warn(message, stacklevel=5)


def apply_passes(program: Program, passes: Sequence[Pass]) -> Program:
    *_, (_, result) = run_passes(program, passes)
    return result


def plan_model(
    model: nn.Module,
    plan: Plan,
    rules: Sequence[Rule],
    fp8_max: float = FP8_MAX,
    embedded: Tensor | None = None,
    rank: int = 0,
) -> Planned:
    wanted = max(TRIAL_LENGTH, plan.buckets.max_length or 0)
    request = Request(model, embedded=embedded, trial_length=min(wanted, LONGEST_TRIAL))
    program = recognize(request, rules)
    passes = [ShareHeads(expand=plan.gqa.mode == "expand"), InsertCache(), SelectRows()]
    planned = Planned(model, plan, rules, program, find_layers(program), passes, notes=list(program.notes))
    if plan.parallel.tensor > 1:
        planned.rank = rank
        passes.append(Shard(plan.parallel.tensor, rank))
        planned.notes.append(f"KV heads and cache sizes are those of one rank in {plan.parallel.tensor}.")
    if plan.window:
        _plan_window(planned, plan.window)
    if plan.fp8:
        plan_fp8(planned, fp8_max)

    horizon = planned.wanted_length
    if program.limit.tokens < horizon < FULL and program.limit.movable:
        program = _at_horizon(planned, replace(request, length=horizon, fixed=True))
    if planned.positions_in_cache <= program.limit.tokens < FULL:
        program = replace(program, limit=Limit())
    planned.stages = {"rules": program, **dict(run_passes(program, passes))}
    return planned


def _at_horizon(planned: Planned, request: Request) -> Program:
    """Trace again, for a model whose arithmetic depends on the total length."""
    stuck = replace(planned.found, limit=replace(planned.found.limit, movable=False))
    try:
        program = recognize(request, planned.rules)
    except UnsupportedModel:
        return stuck  # It cannot go that far either, and the limit found so far says why.
    if program.limit <= stuck.limit:
        return stuck
    if planned.window and planned.window.cache_positions and why_positions_are_absolute(program, request.length):
        return stuck
    planned.horizon = request.length
    planned.notes.append(
        f"The model changes its arithmetic past {planned.found.limit.tokens:,} tokens. "
        f"The plan fixes it as it is at {request.length:,} tokens, for shorter inputs too."
    )
    return program


def _plan_window(planned: Planned, window: Window) -> None:
    spans, sinks = resolve_spans(window, planned.layers)
    sizes = {span for layer in spans for span in layer}
    if sizes == {FULL}:
        return
    if window.positions == "absolute":
        reason = "the plan says so"
    elif window.file:
        reason = "MoA and DuoAttention plans are made for them"
    elif len(sizes) > 1:
        reason = "the heads have different sizes"
    else:
        reason = why_positions_are_absolute(planned.found, sinks + max(sizes)) or ""
    if reason and window.positions == "cache":
        raise PlanError(
            'window.positions = "cache" needs one size, and scores that depend on distance alone. '
            f"Here they are absolute: {reason}."
        )
    if reason:
        planned.notes.append(f"Positions are absolute: {reason}.")
    planned.passes.append(SlideWindow(spans, sinks, cache_positions=not reason))

    kept = sinks + max(sizes - {FULL})
    windowed = (layer.spec for layer, heads in zip(planned.layers, spans, strict=True) if min(heads) < FULL)
    native = min(spec.mask_reach for spec in windowed)
    if sinks and native < (FULL if reason else kept):
        planned.warn(
            f"The model's own window of {native:,} tokens hides the sinks once a sequence is longer than that."
        )
    if kept > (trained := trained_length(planned.model) or FULL):
        planned.warn(f"Sinks and window keep {kept:,} tokens, more than the model's trained length of {trained:,}.")


def plan_fp8(planned: Planned, fp8_max: float) -> None:
    fp8, model, layers = planned.plan.fp8, planned.model, planned.layers
    assert fp8 is not None
    if fp8.quant_config is None:
        chosen = precision.from_plan(fp8, model, layers, fp8_max)
    else:
        config = read_quant_config(fp8.quant_config)
        if unused := config.not_applied([layer.module for layer in layers], dict(model.named_modules())):
            planned.warn(f"Not applied from {config.path}: {'; '.join(unused)}.")
        if config.mode != "quantize":
            if fp8.kv or fp8.attention or fp8.scales:
                raise PlanError(
                    f"{config.path} has mode {config.mode.upper()}, which conflicts with the plan's other fp8 keys"
                )
            if config.mode == "measure":
                planned.passes.append(Observe())
                planned.stats = config.prepare_stats()
                planned.notes.append(f"Measuring in full precision, into {config.stats}.")
            return
        chosen = precision.from_quant_config(config, fp8, model, layers, fp8_max)
    if any(layer.k_cache or layer.v_cache or layer.matmul_qk or layer.matmul_av for layer in chosen):
        planned.passes.append(Quantize(tuple(chosen)))
