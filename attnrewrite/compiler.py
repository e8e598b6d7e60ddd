"""`attnrewrite.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from attnrewrite.analysis.recognize import all_rules
from attnrewrite.backends import load_backend
from attnrewrite.capture.compressed import kept_packed
from attnrewrite.capture.hooks import refuse_dropped_effects
from attnrewrite.capture.shallow_copy import device_of
from attnrewrite.errors import PlanError, UnsupportedModel
from attnrewrite.hf.kinds import refuse_encoder_decoders, refuse_skipped_quantisation
from attnrewrite.model import CompiledModel
from attnrewrite.passes import Pass
from attnrewrite.patterns.rules import Rule
from attnrewrite.plan.plan import Plan, PlanLike
from attnrewrite.plan.planner import Planned, plan_model
from attnrewrite.runtime.packing import load_packed
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import SelfCheck
from attnrewrite.runtime.shards import WholeWeights, adopt_buffers, bind, load_shard
from attnrewrite.runtime.starting import build_early, start
from attnrewrite.support import ranks
from attnrewrite.support.progress import showing_stages


def compile(
    model: nn.Module, plan: PlanLike = None, *, rules: Sequence[Rule] = (), passes: Sequence[Pass] = ()
) -> CompiledModel:
    """Rewrite a causal language model's attention as `plan` says. The result shares the model's weights.

    Args:
        model: A transformers causal LM, or any module that maps `input_ids` to logits. It is left unchanged.
        plan: A Plan, a dict, the path of a TOML or JSON file, a preset's name, or None for exactly what the model does.
        rules: Pattern rules to try before the built-in ones.
        passes: Your own masks, score functions and changes to the graph. See `attnrewrite.passes`.
    """
    return CompiledModel(*prepare(model, Plan.load(plan), rules, passes))


@showing_stages()
def prepare(
    model: nn.Module, plan: Plan, rules: Sequence[Rule], passes: Sequence[Pass], to_verify: bool = False
) -> tuple[Planned, Runner]:
    check_is_runnable(model)
    device, model = device_of(model), kept_packed(model)
    refuse_dropped_effects(model)
    backend, rank = load_backend(plan.backend, device), ranks.join(plan.parallel.tensor, device)
    build_early(plan, model, backend)
    planning = partial(plan_model, model, plan, all_rules(rules), backend.fp8_max, rank=rank, passes=passes)
    planned = planning()
    try:
        return planned, start(SelfCheck(planned), backend, to_verify)
    except (UnsupportedModel, PlanError):
        # Under [parallel] the ranks must check equally often, and their caches may differ.
        if not planned.is_recalled or plan.parallel.tensor > 1:
            raise
    planned = planning(afresh=True)
    return planned, start(SelfCheck(planned), backend, to_verify)


@showing_stages()
def prepare_shard(
    skeleton: nn.Module,
    load: Callable[[], nn.Module],
    device: torch.device,
    plan: Plan,
    rules: Sequence[Rule],
    passes: Sequence[Pass],
) -> tuple[Planned, Runner]:
    """Plan on a model without weights, then load only this rank's."""
    backend, rank = load_backend(plan.backend, device), ranks.join(plan.parallel.tensor, device)
    planned = plan_model(skeleton, plan, all_rules(rules), backend.fp8_max, rank=rank, passes=passes)
    if planned.needs_weights:
        return prepare(load().to(device), plan, rules, passes)
    loaded = load_shard(planned, load)
    if adopt_buffers(skeleton, loaded):
        planned = plan_model(skeleton, plan, all_rules(rules), backend.fp8_max, rank=rank, passes=passes)
    planned.model = loaded.to(device)
    bind(planned.program, loaded, device)
    if plan.fp8:  # Only now can a calibration file be matched with the weights.
        plan.fp8.choose_passes(replace(planned, notes=[]))
    planned.whole_weights = partial(WholeWeights, planned.program, skeleton)
    return planned, start(SelfCheck(planned, bind=partial(bind, loaded=loaded, device=device)), backend)


def packed_as_it_loads(
    skeleton: nn.Module,
    load: Callable[[], nn.Module],
    device: torch.device,
    plan: Plan,
    rules: Sequence[Rule],
    passes: Sequence[Pass],
) -> nn.Module | None:
    """The model with the plan's weights packed already, or None if it takes the weights to tell which those are."""
    if not all(current.is_built_in for current in passes):
        return None
    build_early(plan, skeleton, backend := load_backend(plan.backend, device))
    try:
        planned = plan_model(skeleton, plan, all_rules(rules), backend.fp8_max)
    except UnsupportedModel:
        return None
    return load_packed(planned, load, device)


def check_is_runnable(model: nn.Module) -> None:
    if isinstance(model, CompiledModel):
        raise UnsupportedModel("this model is already compiled. Compile the original with the other plan.")
    if not isinstance(model, nn.Module):
        raise UnsupportedModel(f"expected a torch module, not {type(model).__name__}. Load the model first.")
    refuse_encoder_decoders(getattr(model, "config", None))
    if not hasattr(model, "transform_config"):  # Whoever applied the transforms themselves has set it.
        refuse_skipped_quantisation(getattr(model, "config", None))
    device_of(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel(
            "the model is on the meta device, without weights. `attnrewrite inspect` works without them."
        )
