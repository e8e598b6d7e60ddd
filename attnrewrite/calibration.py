"""`attnrewrite.calibrate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from attnrewrite.compiler import prepare
from attnrewrite.errors import UnsupportedModel
from attnrewrite.hf.corpus import token_ids
from attnrewrite.passes import Pass
from attnrewrite.passes.latent import EXPANDED
from attnrewrite.passes.observe import Observe, save_calibration
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.patterns import Rule
from attnrewrite.plan.calibration import CALIBRATION_FILE
from attnrewrite.plan.plan import Plan, PlanLike
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.runner import Runner
from attnrewrite.support.files import PathLike, check_writable
from attnrewrite.support.limits import MOST_SAMPLES, MOST_TOKENS, check_count
from attnrewrite.support.progress import Progress, no_progress, tracked


def calibrate(
    model: nn.Module,
    text: str | Tensor,
    out: PathLike,
    *,
    plan: PlanLike = None,
    tokenizer: Any = None,
    length: int = 1024,
    samples: int = 8,
    rules: Sequence[Rule] = (),
    passes: Sequence[Pass] = (),
    progress: Progress = no_progress,
) -> None:
    """Record the largest q, k, v and attention probability of each head, for `fp8.scales`.

    The model reads up to `samples` pieces of `length` tokens, in full precision, under `passes` and the rest of
    `plan`.
    """
    length = check_count("length", length, MOST_TOKENS)
    samples = check_count("samples", samples, MOST_SAMPLES)
    check_writable(out, kind=CALIBRATION_FILE)
    ids = token_ids(text, model, tokenizer, max(length * samples, 2))
    measure(*prepare(model, plan_to_measure(Plan.load(plan)), rules, passes), ids, length, out, progress)


def plan_to_measure(plan: Plan) -> Plan:
    """In full precision, and with the heads that FP8 will round."""
    return replace(plan, fuse=False, fp8=None, kv=None, latent=EXPANDED)


def measure(planned: Planned, checked: Runner, ids: Tensor, length: int, out: PathLike, progress: Progress) -> None:
    if not planned.layers:
        raise UnsupportedModel("calibrate measures attention, and this model has none. It needs no FP8 scales.")
    program = apply_passes(planned.program, [Observe()])
    runner = Runner(program, checked.backend, planned.plan.buckets)
    for piece in tracked(ids.split(min(length, runner.layout.most_tokens)), "Calibrating", progress):
        runner.logits(piece, keep=1)
    save_calibration(planned, program, out)
