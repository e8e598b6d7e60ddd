"""Builds a model with its parameters on the meta device. Buffers stay real, since they hold frequencies and masks."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnrewrite.support.torch_private import tree_leaves

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_LEAST_SPARED = 2**16


def without_weights(build: Callable[[], nn.Module]) -> nn.Module:
    """A tensor is made before anyone says that it is a weight. So large ones are first all taken for weights."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        for factories in (_FACTORIES, _FACTORIES[:1]):
            with suppress(Exception), _OnMeta(factories):  # The constructor may need the values of one.
                if not _lacks_a_table(model := build()):
                    return model
        return build()


def _lacks_a_table(model: nn.Module) -> bool:
    held = (x for module in model.modules() for x in tree_leaves([*vars(module).values(), *module.buffers(False)]))
    return any(isinstance(x, Tensor) and x.is_meta and not isinstance(x, nn.Parameter) for x in held)


class _OnMeta(TorchFunctionMode):
    def __init__(self, factories: Collection[Any]) -> None:
        super().__init__()
        self.factories = factories

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.factories:
            blank = func(*args, **kwargs | {"device": "meta"})
            if blank.dim() > 1 and blank.is_floating_point() and math.prod(blank.shape) >= _LEAST_SPARED:
                return blank
        return func(*args, **kwargs)
