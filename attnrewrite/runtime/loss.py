"""The loss for `labels`. A graph ends at the logits, so a trial finds out how the model goes on from them."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy, pad

from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import InputError
from attnrewrite.hf.internals import own_model
from attnrewrite.support.devices import without_autocast

IGNORED_LABEL = -100
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**20, 2**24
"""Of those that are held in float32 at once. On a CPU, larger pieces leave larger holes in the heap."""


class _SummedCrossEntropy(torch.autograd.Function):
    """torch's holds three more tensors as large as the logits, and this one holds only their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.rows = max((_CPU_LOGITS if logits.is_cpu else _ACCELERATOR_LOGITS) // logits.shape[1], 1)
        ctx.save_for_backward(logits, labels)
        parts = zip(logits.split(ctx.rows), labels.split(ctx.rows), strict=True)
        return torch.stack([cross_entropy(x.float(), own, reduction="sum") for x, own in parts]).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> Any:
        logits, labels = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for x, own, into in zip(*(x.split(ctx.rows) for x in (logits, labels[:, None], gradient)), strict=True):
            errors = x.float().softmax(-1).scatter_add_(1, own.clamp(min=0), given.new_full(own.shape, -1))
            into.copy_(errors.mul_(given).masked_fill_(own == IGNORED_LABEL, 0))
        return gradient, None


@dataclass(frozen=True)
class Loss:
    shifts: bool = True
    """Whether a token's target is the next token's label, and not its own."""

    def __call__(self, logits: Tensor, labels: Tensor, items: Tensor | int | None = None) -> Tensor:
        """`items` counts the labels of all the batches whose gradients are summed."""
        labels = labels.to(logits.device, torch.int64)
        labels = (pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if self.shifts else labels).flatten()
        total: Tensor = _SummedCrossEntropy.apply(logits.flatten(0, 1), labels)
        return total / ((labels != IGNORED_LABEL).sum() if items is None else torch.as_tensor(items).to(total.device))


@dataclass(frozen=True)
class RouterLoss:
    """The model's own function that keeps its experts equally busy, and its share of the loss."""

    function: Callable[..., Tensor]
    chosen: int
    share: float

    def __call__(self, logits: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        return self.function(tuple(logits), logits[0].shape[-1], self.chosen, mask)


def has_router_loss(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def own_loss(model: nn.Module, ids: Tensor, classes: int) -> Loss:
    """`ids` has several rows. A model that takes no labels has no loss to differ from, and gets the usual one."""
    if "labels" not in inspect.signature(model.forward).parameters and not hasattr(model, "config"):
        return Loss()
    is_routed = hasattr(getattr(model, "config", None), "get_text_config") and has_router_loss(model.config)
    labels, result = _trial(model, ids, classes, **({"output_router_logits": False} if is_routed else {}))
    with suppress(Exception):  # The model's own code can return anything.
        loss, logits = (result["loss"], result["logits"]) if isinstance(result, dict) else result[:2]
        nearest = min((Loss(True), Loss(False)), key=lambda x: float((x(logits, labels) - loss).abs()))
        if _agree(nearest(logits, labels), loss):
            return nearest
    raise _refusal("is not the plain cross-entropy of its logits, as with smoothed labels")


def own_router_loss(model: nn.Module, ids: Tensor, classes: int, loss: Loss) -> RouterLoss:
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    labels, result = _trial(model, ids, classes, output_router_logits=True, attention_mask=mask)
    with suppress(AttributeError, TypeError, IndexError, RuntimeError):
        config, home = own_model(model).config.get_text_config(), sys.modules[type(own_model(model)).__module__]
        found = RouterLoss(home.load_balancing_loss_func, config.num_experts_per_tok, config.router_aux_loss_coef)
        extra = found(result.router_logits, mask)
        if _agree(extra, result.aux_loss) and _agree(loss(result.logits, labels) + found.share * extra, result.loss):
            return found
    raise _refusal("has a term for its routers (output_router_logits) that is not the usual one for load balancing")


def _trial(model: nn.Module, ids: Tensor, classes: int, **options: Any) -> tuple[Tensor, Any]:
    labels = torch.randint(classes, ids.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(ids.device)
    labels[0, :4], labels[-1, -2] = IGNORED_LABEL, 0
    with trial_copy(model) as clone, without_autocast(ids.device):
        try:
            return labels, clone(ids, labels=labels.clone(), **options)
        except Exception as error:  # The model's own code can raise anything.
            raise _refusal(f"cannot be tried ({type(error).__name__}: {error!s:.200})") from error


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs.float()).abs() <= 4 * torch.finfo(theirs.dtype).eps * theirs.float().abs())


def _refusal(what: str) -> InputError:
    return InputError(f"the model's own loss {what}. Leave out labels, and compute the loss from the logits.")
