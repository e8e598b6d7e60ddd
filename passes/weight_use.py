"""Watches what a user's pass does with the model's weights while it runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from attnrewrite.errors import PlanError
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import TorchDispatchMode, schema_of, tree_leaves


class WeightUse(TorchDispatchMode):
    """Stops a write before it happens, and records each weight whose values the pass has read."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.tensors = {_memory(x): (name, x) for name, x in program.attributes.items() if _memory(x)}
        self.read: dict[str, Tensor] = {}

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(schema_of(func).arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            for name, tensor in filter(None, (self.tensors.get(_memory(x)) for x in tree_leaves(given))):
                if argument.is_write:
                    raise PlanError(f"it writes to {name}, which is the model's own. Use a copy, with Editor.constant.")
                if isinstance(tensor, nn.Parameter):
                    self.read[name] = tensor
        return func(*args, **kwargs)


def _memory(value: Any) -> int:
    """0 for anything that has no memory of its own."""
    return value.untyped_storage().data_ptr() if type(value) in (Tensor, nn.Parameter) and not value.is_sparse else 0
