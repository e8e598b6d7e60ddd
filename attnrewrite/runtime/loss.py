"""The loss for `labels`. A graph ends at the logits, so a trial finds out how the model goes on from them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import InputError
from attnrewrite.support.devices import without_autocast

IGNORED_LABEL = -100
Loss = Callable[[Tensor, Tensor], Tensor]


def _of_each_token(logits: Tensor, labels: Tensor) -> Tensor:
    targets = labels.to(logits.device).flatten()
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets, ignore_index=IGNORED_LABEL)


def _of_the_next_token(logits: Tensor, labels: Tensor) -> Tensor:
    return _of_each_token(logits[:, :-1], labels[:, 1:])


def own_loss(model: nn.Module, ids: Tensor, classes: int) -> Loss:
    """`ids` has several rows. A model that takes no labels has no loss to differ from, and gets the usual one."""
    parameters = inspect.signature(model.forward).parameters
    if "labels" not in parameters and not hasattr(model, "config"):
        return _of_the_next_token
    labels = torch.randint(classes, ids.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(ids.device)
    labels[0, :4], labels[-1, -2] = IGNORED_LABEL, 0
    with trial_copy(model) as clone, without_autocast(ids.device):
        try:
            result: Any = clone(ids, labels=labels.clone())
            loss, logits = (result["loss"], result["logits"]) if isinstance(result, dict) else result[:2]
            tolerance = 4 * torch.finfo(loss.dtype).eps * loss.float().abs()
            errors = {x: (x(logits, labels) - loss.float()).abs() for x in (_of_the_next_token, _of_each_token)}
        except Exception as error:  # The model's own code can raise anything.
            raise _refusal(f"cannot be tried ({type(error).__name__}: {error!s:.200})") from error
    if errors[nearest := min(errors, key=lambda x: float(errors[x]))] <= tolerance:
        return nearest
    raise _refusal("is not the plain cross-entropy of its logits, as with a router's loss or smoothed labels")


def _refusal(what: str) -> InputError:
    return InputError(f"the model's own loss {what}. Leave out labels, and compute the loss from the logits.")
