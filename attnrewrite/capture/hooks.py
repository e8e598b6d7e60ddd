"""Refuses own code that acts on anything but the model's result. A graph holds only what leads to the logits."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.reachable import Name, Path, Reachable, path_name
from attnrewrite.capture.shallow_copy import device_of, plain_logits
from attnrewrite.capture.snapshot import Snapshot
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import UnsupportedModel
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.torch_private import HOOK_TABLES, global_hooks, tree_leaves, write_count

_TRIAL_LENGTH = 5
_ADVICE = (
    "A compiled model runs a graph, and never calls that code. To record activations, run the original model, or "
    "write a graph pass (docs/passes.md). Remove the recording before you compile."
)


class _DroppedEffect(BaseException):
    """Not an Exception, which the model's code might catch."""


def refuse_dropped_effects(model: nn.Module) -> None:
    if not Reachable(model).has_own_code:
        return
    device = device_of(model)
    with torch.inference_mode(False), trial_copy(model) as clone, without_autocast(device):
        trial, ids = _HookTrial(clone), torch.arange(3, 3 + 2 * _TRIAL_LENGTH, device=device).view(2, 1, -1)
        try:
            with suppress(Exception):  # Tracing meets the same error, and explains it.
                trial.run(*ids)
        except _DroppedEffect as effect:
            raise UnsupportedModel(f"{effect}. {_ADVICE}") from None


class _HookTrial:
    def __init__(self, clone: nn.Module) -> None:
        self.clone = clone
        self.snapshot = Snapshot(self.clone, with_values=False)

    def run(self, first: Tensor, second: Tensor) -> None:
        tables = [("every module", global_hooks(table)) for table in HOOK_TABLES]
        tables += [(path, vars(module)[table]) for path, module in self.clone.named_modules() for table in HOOK_TABLES]
        # `trial_copy` puts the tables back.
        for path, table in tables:
            for key, hook in table.items():
                if Reachable(hook).has_own_code:
                    table[key] = partial(self._call, path or "the model", hook)
        plain_logits(self.clone, first)
        # The first run may have filled a table for later ones.
        self._changes()
        plain_logits(self.clone, second)
        if outside := [path for path in self._changes() if any(isinstance(part, Name) for part in path)]:
            raise _DroppedEffect(f"the model's code writes to {path_name(outside[0])} in each call")

    def _call(self, where: str, hook: Callable[..., Any], *args: Any) -> Any:
        self._changes()
        given = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        before = [*map(write_count, given), *map(id, tree_leaves(args))]
        with _Uses() as uses, redirect_stdout(io.StringIO()) as text, redirect_stderr(text):
            result = hook(*args)
        if changes := self._changes():
            raise _DroppedEffect(f"a hook on {where} writes to {path_name(changes[0][-2:])}")
        acts = result is not None or before != [*map(write_count, given), *map(id, tree_leaves(args))]
        if not acts and (uses.any or text.getvalue()):
            raise _DroppedEffect(f"a hook on {where} looks at its tensors, and changes none of them")
        return result

    def _changes(self) -> list[Path]:
        """Since the last time."""
        if self.snapshot.is_current(thorough=False):
            return []
        before, self.snapshot = self.snapshot, Snapshot(self.clone, with_values=False)
        return [path for path, _, _ in before.differences(self.snapshot)]


class _Uses(TorchFunctionMode):
    """Notices any use of a tensor's values. A hook that is switched off has none."""

    any = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.any |= func.__name__ not in ("__get__", "size", "dim", "__len__") or isinstance(result, Tensor)
        return result
