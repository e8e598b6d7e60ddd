"""`attnrewrite.compile`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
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
from attnrewrite.runtime.loading import adopt_buffers, bind_shard, load_as_planned
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import SelfCheck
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


def load_and_prepare(
    skeleton: nn.Module,
    load: Callable[[torch.device], nn.Module],
    device: torch.device,
    plan: Plan,
    rules: Sequence[Rule],
    passes: Sequence[Pass],
) -> tuple[Planned, Runner]:
    """Plans on `skeleton`, which has no weights, and then loads only this rank's, packed as the plan says."""
    backend, rank = load_backend(plan.backend, device), ranks.join(plan.parallel.tensor, device)
    if device.type == "cpu":
        build_early(plan, skeleton, backend)
    planning = partial(plan_model, skeleton, plan, all_rules(rules), backend.fp8_max, rank=rank, passes=passes)
    planned, is_split = None, plan.parallel.tensor > 1
    if is_split or all(current.is_built_in for current in passes):  # A user's pass may need the wide weights.
        with suppress(UnsupportedModel), showing_stages():  # So do opaque calls.
            planned = planning()
    if planned is None or (is_split and planned.needs_weights):
        return prepare(load(device), plan, rules, passes)
    # For a card, transformers would first reserve room there for the whole model.
    model, weights = load_as_planned(planned, partial(load, torch.device("cpu")), device)
    if not is_split:
        return prepare(model, plan, rules, passes)
    # A shard cannot be traced, so it takes the skeleton's graph.
    with showing_stages():
        planned = planning() if adopt_buffers(skeleton, weights) else planned
        bind_shard(planned, model, weights, device)
        if plan.fp8:  # Only now can a calibration file be matched with the weights.
            plan.fp8.choose_passes(replace(planned, notes=[]))
        return planned, start(SelfCheck(planned), backend)


def check_is_runnable(model: nn.Module) -> None:
    if isinstance(model, CompiledModel):
        raise UnsupportedModel("this model is already compiled. Compile the original with the other plan.")
    if not isinstance(model, nn.Module):
        raise UnsupportedModel(f"expected a torch module, not {type(model).__name__}. Load the model first.")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedModel(f"{path or 'the model'} is TorchScript, which cannot be traced. Use its original.")
    refuse_encoder_decoders(getattr(model, "config", None))
    if not hasattr(model, "transform_config"):  # Whoever applied the transforms themselves has set it.
        refuse_skipped_quantisation(getattr(model, "config", None))
    device_of(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel(
            "the model is on the meta device, without weights. `attnrewrite inspect` works without them."
        )
