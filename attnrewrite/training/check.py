"""Before a graph trains, its gradient for a short input is compared with the model's own.

A trace shows how a result is computed, but not a backward pass that the model's code has written for itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from attnrewrite.capture.shallow_copy import plain_logits, quantised_modules
from attnrewrite.capture.training import WithoutDropout, set_training
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.evaluate import random_like
from attnrewrite.plan.planner import Planned
from attnrewrite.support.devices import product_dtype
from attnrewrite.training.call import UncachedCall
from attnrewrite.training.documents import Documents
from attnrewrite.training.graph import LOGITS, UncachedGraph

_MOST_ELEMENTS = 2**24
"""Of the weights whose gradients are compared. The small ones lie in every layer, and show a fault after them."""
_TOLERANCE, _ROUGH_TOLERANCE = 5e-3, 0.3


def check_gradient(planned: Planned, graph: UncachedGraph, tokens: Tensor) -> None:
    """`graph` has only the passes that change nothing."""
    weights = _compared_weights(planned)
    with _learning(list(weights.values())), WithoutDropout():
        got = _gradients(lambda: _logits(graph, _call(tokens), tokens), list(weights.values()))
        with trial_copy(planned.model) as clone:
            quantised = [planned.model.get_submodule(path) for path in quantised_modules(planned.model)]
            set_training(clone, quantised)
            expected = _gradients(lambda: plain_logits(clone, tokens.clone()), list(weights.values()))
    names = ["the logits", *(f"the gradient of {name}" for name in weights)]
    if (at := _first_far(got, expected, _is_rough(planned))) is not None:
        raise UnsupportedModel(
            f"in training mode, the graph gets {names[at]} wrong. The model may have a backward pass of its own, or "
            "draw random numbers where a trace cannot see them. It can still run in eval mode."
        )


def why_not_flex(planned: Planned, graph: UncachedGraph, tokens: Tensor) -> str | None:
    """Against attention in blocks, under all the passes."""
    weights = [*_compared_weights(planned).values(), *planned.pass_parameters]

    def gradients(uses_flex: bool) -> list[Tensor]:
        def logits() -> Tensor:
            tables = {key: x for step in planned.passes for key, x in step.learnt_tables().items()}
            return _logits(graph, replace(_call(tokens), tables=tables, uses_flex=uses_flex), tokens)

        with _learning(weights):
            return _gradients(logits, weights)

    try:
        got = gradients(True)
    except Exception as error:  # Inductor and Triton can raise anything.
        return f"it fails here ({error!r:.200})"
    is_far = _first_far(got, gradients(False), planned.rounds or _is_rough(planned)) is not None
    return "its results are wrong here" if is_far else None


def _compared_weights(planned: Planned) -> dict[str, Tensor]:
    consulted = set(map(id, planned.program.consulted))
    named = [(name, x) for name, x in planned.model.named_parameters() if x.is_floating_point() and x.itemsize > 1]
    named = sorted((pair for pair in named if id(pair[1]) not in consulted), key=lambda pair: pair[1].numel())
    named = [pair for pair in named if pair[1].requires_grad] or [pair for pair in named if pair[1].dim() == 1]
    before = accumulate((x.numel() for _, x in named), initial=0)
    return {name: x for (name, x), total in zip(named, before, strict=False) if total + x.numel() <= _MOST_ELEMENTS}


@contextmanager
def _learning(weights: Sequence[Tensor]) -> Iterator[None]:
    """Where only a pass learns, its gradient still flows through the model."""
    frozen = [weight for weight in weights if not weight.requires_grad and not weight.is_inference()]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def _call(tokens: Tensor) -> UncachedCall:
    return UncachedCall(Documents.of(tokens, None, None, tokens.device))


def _logits(graph: UncachedGraph, call: UncachedCall, tokens: Tensor) -> Tensor:
    return graph(call, tokens, [LOGITS])[LOGITS]


def _gradients(run: Callable[[], Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """The last logits, which is all that some models give, and the gradients of a random sum of them."""
    with torch.enable_grad():
        logits, found = run()[0, -1].float(), {}
        if logits.requires_grad and (learning := [weight for weight in weights if weight.requires_grad]):
            direction = random_like(logits, 1).to(logits.device)
            gradients = torch.autograd.grad(logits, learning, direction, materialize_grads=True)
            found = dict(zip(map(id, learning), gradients, strict=True))
    return [logits.detach(), *(found.get(id(x), torch.zeros_like(x)).float() for x in weights)]


def _is_rough(planned: Planned) -> bool:
    return product_dtype(planned.dtype, planned.program.device).itemsize < 4 or bool(quantised_modules(planned.model))


def _first_far(got: list[Tensor], expected: list[Tensor], is_rough: bool) -> int | None:
    """A gradient is measured against the largest too, since one that should be zero is all rounding."""
    errors = torch.stack([(a - b).norm() for a, b in zip(got, expected, strict=True)])
    sizes = torch.stack([x.norm() for x in expected])
    sizes[1:] = sizes[1:].clamp(min=float(max(sizes[1:], default=0)) * (1 if is_rough else 0.01))
    far = (~(errors <= sizes * (_ROUGH_TOLERANCE if is_rough else _TOLERANCE))).nonzero()
    return int(far[0]) if len(far) else None
