"""From a planned model to a runner whose kernels have been built, and checked by running them."""

from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from attnrewrite.backends import in_place_of_triton
from attnrewrite.backends.base import Backend
from attnrewrite.backends.kernels import without_waiting
from attnrewrite.backends.toolchain import BuildFailed, obstacle
from attnrewrite.capture.shallow_copy import device_of
from attnrewrite.errors import BackendUnavailable, Error
from attnrewrite.plan.plan import Plan
from attnrewrite.plan.planner import Fusion, choose_fusion
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import SelfCheck
from attnrewrite.support.progress import Stage, reach


def build_early(plan: Plan, model: nn.Module, backend: Backend) -> None:
    """Tracing keeps only one core busy."""
    if device_of(model).type == "cpu" and choose_fusion(plan, model, backend).is_on and not obstacle():
        with suppress(BuildFailed):  # `start` meets it again.
            backend.build_early(None if plan.weights.format else next(model.parameters()).dtype)


def start(check: SelfCheck, backend: Backend, to_verify: bool = False) -> Runner:
    """`verify` checks the plan and the backend itself, and names the layer of a fault that would stop us here."""
    planned, plan = check.planned, check.planned.plan
    planned.fusion = planned.fusion or choose_fusion(plan, planned.model, backend)
    try:
        return _checked_runner(check, backend, to_verify)
    except Exception as error:  # Inductor and Triton can raise anything.
        is_ours = isinstance(error, BackendUnavailable)
        cause = " ".join(str(error).split(". ")[0].split())[:300] if is_ours else f"{error!r:.300}"
        if isinstance(error, BuildFailed) and plan.fuse is True:
            raise BackendUnavailable(f"fuse = true cannot be honoured, since {cause}. Remove the key.") from None
        # Only what "auto" chose is undone, and the ranks must check equally often.
        unfuses = planned.fusion.is_on and plan.fuse == "auto"
        unfuses |= isinstance(error, BuildFailed) and backend.without_building() is not backend
        blames_backend = is_ours or not isinstance(error, Error)
        leaves_triton = blames_backend and plan.backend == "auto" and backend.name == "triton"
        if not (unfuses or leaves_triton) or plan.parallel.tensor > 1:
            raise
    if not unfuses:
        return start(check, in_place_of_triton(cause), to_verify)
    planned.fusion = Fusion(False, cause)
    runner = start(check, backend.without_building(), to_verify)
    planned.notes.append(f"The model runs unfused, which is slower: {cause.rstrip('.')}.")
    return runner


def _checked_runner(check: SelfCheck, backend: Backend, to_verify: bool) -> Runner:
    planned = check.planned
    assert planned.fusion is not None
    reach(Stage.LOWERING)
    runner = Runner(planned.program, backend, planned.plan.buckets, planned.fusion.is_on)
    check = replace(check, runner=runner)
    if planned.fusion.is_on and runner.device == torch.device("cpu") and planned.plan.parallel.tensor == 1:
        _build_side_by_side(check)
    reach(Stage.CHECKING)
    check.run_exact_part() if to_verify else check.run()
    return runner


def _build_side_by_side(check: SelfCheck) -> None:
    reach(Stage.BUILDING)
    with without_waiting() as skipped:
        check.run_each_kind_of_step()
    for done, built in enumerate(as_completed(libraries := set(skipped)), 1):
        built.result()
        reach(Stage.BUILDING, done / len(libraries))
