"""`attnrewrite.verify`: is the lowering right, and what does the plan cost?"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.compiler import prepare
from attnrewrite.hf.corpus import built_in_text, token_ids
from attnrewrite.hf.loading import tokenizer_on_disk
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL, ring_slots
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.passes import Pass
from attnrewrite.passes.pipeline import FIRST_STAGE, apply_passes
from attnrewrite.patterns import Rule
from attnrewrite.plan.plan import Plan, PlanLike
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import original_logits, random_ids
from attnrewrite.support.devices import product_dtype, without_autocast
from attnrewrite.support.limits import MOST_COMPARED_TOKENS, check_count
from attnrewrite.support.progress import Progress, no_progress, tracked
from attnrewrite.verification.quality import Quality, compare, divergences
from attnrewrite.verification.taps import with_taps

FORMAT_VERSION = 1
_LONGEST_RUN = 8192 + 256
_AROUND_AN_EDGE = 2
_LAYER_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_KL_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# One value that rounds the other way moves by a sixteenth or more.
_FP8_LAYER_TOLERANCE, _ROUNDED_KL_TOLERANCE = 0.1, 2e-3


@dataclass(frozen=True)
class LoweringCheck:
    """The backend against the plain definition of the same planned graph."""

    ok: bool
    backend: str
    tokens: int
    covered: list[str]
    kl: float
    kl_tolerance: float
    layer_error: float
    layer_tolerance: float
    first_layer: int | None
    """The first layer whose attention is wrong, and where."""
    first_token: int | None


@dataclass(frozen=True)
class LossyStep:
    """A pass that is not exact."""

    name: str
    kl: float
    """From the original, with this pass and the lossy ones before it."""
    added_kl: float


@dataclass(frozen=True)
class Cost(Quality):
    """The compiled model against the original. It fails where the plan should change nothing, or on a NaN."""

    ok: bool
    exact_plan: bool
    tokens: int
    text: str
    exact_tokens: int
    """How many of the first tokens the plan should leave as they are."""
    steps: list[LossyStep] = field(default_factory=list)


@dataclass(frozen=True)
class Verification:
    lowering: LoweringCheck
    cost: Cost

    @property
    def ok(self) -> bool:
        return self.lowering.ok and self.cost.ok

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        check, cost = self.lowering, self.cost
        lines = [
            f"Is the lowering right? {'Yes' if check.ok else 'NO'}.",
            f"  {check.backend} against the reference, over {check.tokens:,} tokens",
            f"  through {', '.join(check.covered)}",
            f"  worst layer error {check.layer_error:.1e} (allowed {check.layer_tolerance:.1e})",
            f"  KL of the logits  {check.kl:.1e} (allowed {check.kl_tolerance:.1e})",
        ]
        if check.first_layer is not None:
            lines.append(f"  layer {check.first_layer} is the first to diverge, at token {check.first_token}")
        elif not check.ok:
            lines.append("  every attention that can be checked by itself is right, so the fault lies elsewhere")
        if cost.ok:
            verdict = " Nothing." if cost.exact_plan else ""
        elif not math.isfinite(cost.kl):
            verdict = " Its logits or the original's are NOT FINITE."
        elif cost.exact_plan:
            verdict = " It should cost nothing, but DIFFERS."
        else:
            verdict = f" The first {cost.exact_tokens:,} tokens should stay as they are, but it DIFFERS there."
        lines += [
            f"What does the plan cost?{verdict}",
            f"  against the original, on {cost.tokens:,} tokens of {cost.text}",
            f"  KL                {cost.kl:.4f}",
            *(f"    {step.name:<14} {step.added_kl:+.4f}" for step in cost.steps if len(cost.steps) > 1),
            f"  same first choice {cost.agreement:.1%}",
            f"  perplexity        {cost.perplexity:.2f} (original {cost.original_perplexity:.2f})",
        ]
        return "\n".join(lines)


def verify(
    model: nn.Module,
    plan: PlanLike = None,
    *,
    text: str | Tensor | None = None,
    tokenizer: Any = None,
    length: int | None = None,
    rules: Sequence[Rule] = (),
    passes: Sequence[Pass] = (),
    progress: Progress = no_progress,
) -> Verification:
    """Compile `model` and check the result. The cost is taken on `length` tokens of `text`: by default 1,024 tokens,
    or twice the window, of a built-in text. With no tokenizer to be found, it is taken on random tokens.
    """
    if length is not None:
        length = check_count("length", length, MOST_COMPARED_TOKENS)
    fast = CompiledModel(*prepare(model, Plan.load(plan), rules, passes, to_verify=True))
    return verify_compiled(fast, text, tokenizer, length, progress)


@torch.no_grad()
def verify_compiled(
    fast: CompiledModel, text: str | Tensor | None, tokenizer: Any, length: int | None, progress: Progress
) -> Verification:
    planned, runner = parts_of(fast).planned, parts_of(fast).runner
    specs = [ops.spec_of(node) for node in planned.program.attentions()]
    spans = ((spec.sinks, min(span, spec.reach)) for spec in specs for span in spec.head_spans)
    windows = {sinks + span for sinks, span in spans if span < FULL}
    wanted = length or min(max(1024, 2 * max(windows, default=0) if planned.kept_tokens < FULL else 0), _LONGEST_RUN)
    wanted = min(wanted, runner.layout.most_tokens, FULL if planned.fixed_length else planned.found.limit.tokens)
    tokenizer = tokenizer or tokenizer_on_disk(planned.model)
    if text is None and tokenizer is None:
        ids, source = random_ids(runner, 1, wanted)[0], "random ids"
    else:
        ids = token_ids(built_in_text() if text is None else text, planned.model, tokenizer, max(wanted, 2))
        source = "the built-in text" if text is None else "the given text"

    logits_bytes = len(ids) * runner.vocabulary * runner.logits_dtype.itemsize
    runner.layout.check_memory(2 * logits_bytes + runner.layout.nbytes(len(ids), 1), len(ids), 1)
    lowering = _check_lowering(planned, runner, windows, progress)
    progress("Comparing with the original", 0, 1)
    got, given = runner.logits(ids), ids[None].to(fast.device)
    expected = original_logits(planned.model, given)[0]
    if len(expected) < len(ids):  # The model gives logits for its last token only.
        ids, got = ids[:64], got[:64]
        expected = torch.cat([original_logits(planned.model, given[:, : end + 1])[0] for end in range(len(ids))])
    quality = compare(expected, got, ids)
    progress("Comparing with the original", 1, 1)
    exact = min(planned.exact_tokens, len(ids))
    ok = math.isfinite(quality.kl)
    if exact:
        allowed = _KL_TOLERANCE[product_dtype(fast.dtype, fast.device)]
        allowed = max(allowed, _ROUNDED_KL_TOLERANCE) if planned.has_packed_weights else allowed
        ok = ok and float(divergences(expected[:exact], got[:exact]).mean()) <= allowed
    del got
    steps = _lossy_steps(planned, runner, ids, expected, quality.kl, progress)
    cost = Cost(**asdict(quality), ok=ok, exact_plan=planned.is_exact, tokens=len(ids), text=source, exact_tokens=exact)
    return Verification(lowering, replace(cost, steps=steps))


def _lossy_steps(
    planned: Planned, runner: Runner, ids: Tensor, expected: Tensor, whole_kl: float, progress: Progress
) -> list[LossyStep]:
    """The lossy passes are added one by one, in their order, since a later one may build on an earlier."""
    stages = zip(list(planned.stages)[1:], planned.passes, strict=True)
    lossy = [(name, current) for name, current in stages if current.exact_tokens < FULL]
    steps: list[LossyStep] = []
    for name, _ in tracked(lossy, "Weighing each lossy step", progress) if lossy else ():
        kl = whole_kl
        if later := [id(current) for _, current in lossy[len(steps) + 1 :]]:
            passes = [current for current in planned.passes if id(current) not in later]
            partly = Runner(apply_passes(planned.stages[FIRST_STAGE], passes), runner.backend, planned.plan.buckets)
            kl = float(divergences(expected, partly.logits(ids)).mean())
        steps.append(LossyStep(name, kl, kl - (steps[-1].kl if steps else 0)))
    return steps


def _schedule(runner: Runner, windows: set[int], choices: list[int]) -> tuple[list[int], list[str]]:
    """Where to cut the input so that single steps cross each edge, and what that covers."""
    most = min(runner.layout.most_tokens, _LONGEST_RUN) - _AROUND_AN_EDGE
    edges = {"a bucket edge": runner.layout.buckets.round_up(8)}
    if windows:
        widest = max((window for window in windows if window <= most), default=FULL)
        edges |= {"past the window": widest, "a wrap of the cache": ring_slots(0, widest)}
    if choices:
        edges["a choice of keys"] = max((length for length in choices if length <= most), default=FULL)
    edges = {name: edge for name, edge in edges.items() if edge <= most}
    cuts = {edge + step for edge in (5, *edges.values()) for step in range(-1, _AROUND_AN_EDGE + 1)}
    cuts.add(max(cuts) + 17)
    return sorted(cut for cut in cuts if 0 < cut <= most + _AROUND_AN_EDGE), ["prefill", "decode", *edges]


def _first_choices(program: Program) -> list[int]:
    """For each attention that chooses its keys, a length by which it has done so."""
    choices = [ops.choice_of(node) for node in program.calls(ops.choose)]
    evictions = [store.spec.keep + store.spec.every for store in program.stores if store.spec.keep]
    pooled = [size for node in program.attentions() if (size := ops.spec_of(node).pooled)]
    return [(choice.keep + 2) * choice.page for choice in choices] + evictions + pooled


def _without_a_cache(planned: Planned, ids: Tensor, mask: Tensor, cuts: list[int]) -> Tensor:
    """The logits at each cut. A choice of keys is defined for one whole row."""
    program = planned.uncached
    graph, rows = program.module(), []
    for row, real in zip(ids, mask.bool(), strict=True):
        tokens = row[real].to(program.device)
        with without_autocast(program.device), program.counters_restored():
            logits = graph(tokens[None], torch.arange(len(tokens), device=program.device))[0]
        rows.append(logits[real.cumsum(0)[torch.tensor(cuts) - 1] - 1].cpu())
    return torch.stack(rows, 1).flatten(0, 1)


def _check_lowering(planned: Planned, runner: Runner, windows: set[int], progress: Progress) -> LoweringCheck:
    choices = _first_choices(planned.program)
    cuts, covered = _schedule(runner, windows, choices)
    ids = random_ids(runner, 2, cuts[-1])
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    tapped, taps = with_taps(planned.program)

    def logits(current: Runner, stage: str) -> Tensor:
        cache, chunks = current.new_cache(2), tracked(list(map(slice, [0, *cuts], cuts)), stage, progress)
        return torch.cat([current(ids[:, chunk], mask[:, chunk], cache, keep=1)[:, 0].cpu() for chunk in chunks])

    if choices:
        expected = _without_a_cache(planned, ids, mask, cuts)
    else:
        expected = logits(Runner(planned.program, ReferenceBackend(), planned.plan.buckets), "Running the reference")
    got = logits(runner, "Checking the lowering")
    kl = float(divergences(expected, got).nan_to_num(torch.inf, torch.inf).mean())
    logits(Runner(tapped, runner.backend, planned.plan.buckets), "Checking each layer")

    specs, dtype = [tap.spec for tap in taps], product_dtype(planned.dtype, runner.device)
    # A tap sees the very codes that the backend reads, so they add nothing to a layer's error.
    has_fp8 = bool(planned.program.calls(ops.quantize)) or any(spec.fp8_scores or spec.fp8_values for spec in specs)
    allowed = _LAYER_TOLERANCE[dtype] + has_fp8 * _FP8_LAYER_TOLERANCE
    allowed_kl = _KL_TOLERANCE[dtype] + planned.rounds * _ROUNDED_KL_TOLERANCE
    errors = [(tap.spec.layer, tap.errors()) for tap in taps]
    wrong = ((layer, int((error > allowed).nonzero()[0])) for layer, error in errors if error.max() > allowed)
    layer, token = next(wrong, (None, None))
    worst = max((float(error.max()) for _, error in errors), default=0.0)
    ok = layer is None and kl <= allowed_kl
    return LoweringCheck(ok, runner.backend.name, cuts[-1], covered, kl, allowed_kl, worst, allowed, layer, token)
