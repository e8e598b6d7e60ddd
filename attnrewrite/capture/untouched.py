"""Undoes what a trace or a trial run does to the caller's model.

A copy is not enough: it shares the weights, and a closure, such as a wrapped `forward`, leads back to the original.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.capture.shallow_copy import quantised_modules, shallow_copy
from attnrewrite.capture.snapshot import Snapshot, is_plain
from attnrewrite.support.torch_private import MEMBER_TABLES, TRACING, TorchDispatchMode, schema_of, tree_leaves

_LARGEST_COPY = 2**16


def _quantised(model: nn.Module) -> list[nn.Module]:
    """Such a layer may repack itself on its first call, and half of that cannot be undone."""
    return [model.get_submodule(path) for path in quantised_modules(model)]


@contextmanager
def restored(model: nn.Module, follows_code: bool = True) -> Iterator[Snapshot]:
    """Afterwards, all that the model's code can reach refers to what it did before."""
    snapshot = Snapshot(model, set(map(id, _quantised(model))), with_values=False, follows_code=follows_code)
    try:
        yield snapshot
    finally:
        snapshot.restore()


class ModuleState:
    """What a module holds now, to tell later whether running it has changed any of that."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.held = module, dict(self._contents(module))
        # Weights are too large to copy, and writes to them are undone, which the self-check then notices.
        small = ((name, x) for name, x in self.held.items() if is_plain(x) and x.numel() <= _LARGEST_COPY)
        self.values = {name: x.clone() for name, x in small}

    def first_change(self, values_only: bool = False) -> str | None:
        """The name of an attribute that has changed. `values_only` looks at numbers and small tensors alone."""
        for name, value in self._contents(self.module):
            before = self.held.get(name)
            if name in self.values and isinstance(value, Tensor):
                copy = self.values[name]
                same = value.shape == copy.shape and bool(((value == copy) | value.isnan()).all())
            elif isinstance(value, int | float):
                same = type(value) is type(before) and value == before
            else:
                same = values_only or value is before
            if not same:
                return name
        return None

    @staticmethod
    def _contents(root: nn.Module) -> Iterator[tuple[str, Any]]:
        for path, module in root.named_modules(prefix=type(root).__name__):
            for name, value in vars(module).items():
                if not isinstance(value, dict | list):
                    yield f"{path}.{name}", value
                    continue
                prefix = path if name in MEMBER_TABLES else f"{path}.{name}"
                entries = list(value.items() if isinstance(value, dict) else enumerate(value))
                yield from ((f"{prefix}.{key}", item) for key, item in entries)


class UndoneWrites(TorchDispatchMode):
    """Copies a weight's memory just before an op first writes to it, and puts the copy back at the end."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile, which FlexAttention calls, gives up on a function for good."""
        return True

    def __init__(self, tensors: Collection[Tensor]) -> None:
        super().__init__()
        self.watched = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(func)
        for index, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            for tensor in filter(is_plain, tree_leaves(given) if argument.is_write else ()):
                storage = tensor.untyped_storage()
                if storage.data_ptr() in self.watched and storage.data_ptr() not in self.copies:
                    self.copies[storage.data_ptr()] = storage, storage.clone()
        return func(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for storage, copy in self.copies.values():
            storage.copy_(copy)


@contextmanager
def trial_copy(model: nn.Module) -> Iterator[nn.Module]:
    """A copy to run on real inputs. It is good inside the block only, since some models rewrite their weights."""
    with TRACING, torch.no_grad(), restored(model) as snapshot:
        clone = shallow_copy(model, _quantised(model))
        with UndoneWrites(snapshot.tensors):
            yield clone
