"""Decides whether a model whose attributes have changed still computes the graph that was compiled from it."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from attnrewrite.analysis.recognize import recognize
from attnrewrite.capture.opaque import OpaqueCall
from attnrewrite.capture.shallow_copy import plain_logits
from attnrewrite.capture.snapshot import Held, Snapshot
from attnrewrite.capture.trace import Request
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.comparison import Comparison
from attnrewrite.passes.pipeline import FIRST_STAGE
from attnrewrite.plan.planner import Planned
from attnrewrite.support.devices import without_autocast

_EVERY_POSITION_UP_TO = 2**15
_FURTHER_POSITIONS = 256


def trace_again(planned: Planned) -> list[Tensor] | None:
    """None if the model now computes something else. Otherwise the tensors that must keep their values for that."""
    with suppress(UnsupportedModel):
        if (fixed := _compare(planned, planned.model)) is not None:
            return fixed
    # A short run undoes what long inputs leave behind, as in dynamic NTK.
    with trial_copy(planned.model) as clone, without_autocast(planned.program.device):
        plain_logits(clone, torch.ones(1, 2, dtype=torch.long, device=planned.program.device))
    return _compare(planned, clone)


def _compare(planned: Planned, model: nn.Module) -> list[Tensor] | None:
    def same_module(old: OpaqueCall, new: OpaqueCall) -> bool:
        weights = {id(weight) for module in (old, new) for weight in module.parameters()}
        return old.arguments == new.arguments and all(
            isinstance(a, Held) and isinstance(b, Held) and comparison.same_attribute(a.tensor, b.tensor)
            for _, a, b in Snapshot(old.module, weights).differences(Snapshot(new.module, weights))
        )

    request = Request(model, trial_length=planned.found.trial_length)
    new = recognize(
        replace(request, length=planned.fixed_length, fixed=True) if planned.fixed_length else request, planned.rules
    )
    needed = planned.fixed_length or planned.found.limit.tokens
    if new.limit.tokens < needed:
        return None
    comparison = Comparison(planned.stages[FIRST_STAGE], new, _positions(needed), same_module)
    return comparison.fixed if comparison.agrees() else None


def _positions(limit: int) -> Tensor:
    near = torch.arange(min(limit, _EVERY_POSITION_UP_TO))
    far = limit ** torch.linspace(0, 1, _FURTHER_POSITIONS, dtype=torch.float64)
    return torch.cat([near, far.round().long() - 1])
