"""`attnrewrite.compile`."""

from collections.abc import Sequence

from torch import nn

from attnrewrite.backends import load_backend
from attnrewrite.capture.twin import device_of
from attnrewrite.errors import UnsupportedModel
from attnrewrite.model import CompiledModel
from attnrewrite.patterns.recognize import all_rules
from attnrewrite.patterns.rules import Rule
from attnrewrite.plan import Plan, PlanLike
from attnrewrite.planning.planner import plan_model
from attnrewrite.selfcheck import check_against_model


def compile(model: nn.Module, plan: PlanLike = None, *, rules: Sequence[Rule] = ()) -> CompiledModel:
    """Rewrite a causal language model's attention as `plan` says. The result shares the model's weights.

    Args:
        model: A transformers causal LM, or any module that maps `input_ids` to logits. It is left unchanged.
        plan: A Plan, a dict, the path of a TOML or JSON file, a preset's name, or None for exactly what the model does.
        rules: Pattern rules to try before the built-in ones.
    """
    plan = Plan.load(plan)
    check_is_runnable(model)
    backend = load_backend(plan.backend, device_of(model))
    planned = plan_model(model, plan, all_rules(rules), backend.fp8_max)
    compiled = CompiledModel(planned, backend)
    check_against_model(model, planned.found)
    return compiled


def check_is_runnable(model: nn.Module) -> None:
    if isinstance(model, CompiledModel):
        raise UnsupportedModel("this model is already compiled. Compile the original with the other plan.")
    if not isinstance(model, nn.Module):
        raise UnsupportedModel(f"expected a torch module, not {type(model).__name__}. Load the model first.")
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise UnsupportedModel("this is an encoder-decoder model, and only decoder-only language models are supported")
    device_of(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel(
            "the model is on the meta device, without weights. `attnrewrite inspect` works without them."
        )
