"""What a model held at one moment: its modules, hooks, flags, settings and tensors."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from attnrewrite.identity import tensor_summary, words_of
from attnrewrite.torch_private import HOOK_TABLES, MEMBER_TABLES, dict_version, global_hooks, write_count

Path = tuple[Any, ...]
"""The attribute names and keys that lead from the model to a value."""

MISSING: Any = object()
_UNREAD = {*vars(nn.Module()), "generation_config"} - {"training", *HOOK_TABLES, *MEMBER_TABLES}
"""What a forward pass without gradients does not read."""
_DEEPEST, _LONGEST = 4, 4096
"""Bounds on the plain objects that are followed from a module, such as its config."""
_BYTES_EACH_STEP = 2**20

_dtype = attrgetter("dtype")
_forward = attrgetter("forward")
_contents = attrgetter("cell_contents")


@dataclass(frozen=True, eq=False)
class Held:
    """A tensor, and how it was."""

    tensor: Tensor
    form: tuple[Any, ...]
    address: int | None
    version: int | None
    summary: Tensor | None

    @staticmethod
    def of(tensor: Tensor, with_values: bool) -> "Held":
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        plain = plain and not (tensor.is_meta or tensor.is_quantized)
        return Held(
            tensor,
            (tensor.device, tensor.dtype, tensor.shape, tensor.stride() if plain else None),
            tensor.data_ptr() if plain else None,
            None if tensor.is_inference() else write_count(tensor),
            tensor_summary(tensor) if plain and with_values else None,
        )

    def has_its_values(self) -> bool:
        return self.summary is None or torch.equal(tensor_summary(self.tensor), self.summary)

    def has_changed(self, thorough: bool) -> bool:
        """Unless `thorough`, the values are read only after a write that torch has counted."""
        now = Held.of(self.tensor, with_values=False)
        return (thorough or (now.version, now.address) != (self.version, self.address)) and not self.has_its_values()

    def has_the_values_of(self, other: "Held") -> bool:
        return self.summary is not None and other.summary is not None and torch.equal(self.summary, other.summary)


class Snapshot:
    """`unwatched` holds the ids of modules that are left out, and of tensors whose values are."""

    def __init__(self, model: nn.Module, unwatched: Collection[int] = ()) -> None:
        self.values: dict[Path, Any] = {}
        self._unwatched = unwatched
        self._seen: dict[int, Path] = {}
        self._held: dict[int, Held] = {}
        self._containers: list[Any] = []
        self._modules: list[nn.Module] = []
        self._cells: list[CellType] = []
        self._add((), model, 0)
        self._classes = list(dict.fromkeys(map(type, self._modules)))
        for kind in self._classes:
            self._containers.append(vars(kind))
            self.values |= {(kind, name): value for name, value in vars(kind).items() if not name.startswith("__")}
        for name in HOOK_TABLES:
            self._add(("every module", name), global_hooks(name), 0)

        # Over a thousand of the modules' own tables are empty, and in a decode step only a new hook fills one.
        tables = {id(vars(module).get(name)) for module in self._modules for name in (*HOOK_TABLES, *MEMBER_TABLES)}
        self._empty = [container for container in self._containers if not container and id(container) not in tables]
        self._empty_tables = [container for container in self._containers if not container and id(container) in tables]
        self._next_hook = RemovableHandle.next_id
        self._dicts = [container for container in self._containers if container and isinstance(container, dict)]
        self._others = [container for container in self._containers if container and not isinstance(container, dict)]
        self._copies = [container.copy() for container in self._others]
        self._plain = [held.tensor for held in self._held.values() if held.address is not None]
        self._counted = [held.tensor for held in self._held.values() if held.version is not None]
        self._counted_watched = [tensor for tensor in self._counted if id(tensor) not in unwatched]
        self._marks = self._read_marks()
        self._details = self._read_details()

        self._words: list[Tensor] = []
        self._old_words: list[Tensor] = []
        self._costly: list[Held] = []
        budget = _BYTES_EACH_STEP
        summarised = [(held, held.summary) for held in self._held.values() if held.summary is not None]
        for held, summary in sorted(summarised, key=lambda pair: pair[0].tensor.nbytes):
            budget -= held.tensor.nbytes
            words = words_of(held.tensor) if budget >= 0 and held.tensor.is_cpu else None
            if words is not None and words.data_ptr() == held.address and words.shape == summary.shape:
                self._words.append(words)
                self._old_words.append(summary)
            else:
                self._costly.append(held)

    def is_current(self, thorough: bool) -> bool:
        """Unless `thorough`, quick enough for every decode step, after which the processor's caches are cold.

        A write through `.data` shows only in the values. Those of large tensors, or on a card, are read if `thorough`.
        """
        next_hook = RemovableHandle.next_id
        if (thorough or next_hook != self._next_hook) and any(self._empty_tables):
            return False
        self._next_hook = next_hook
        try:
            same = (
                not any(self._empty)
                and self._read_marks() == self._marks
                and self._others == self._copies
                and all(map(torch.equal, self._words, self._old_words))
            )
            if same and thorough:
                return self._read_details() == self._details and all(held.has_its_values() for held in self._costly)
            return same
        except (RuntimeError, ValueError, TypeError):  # Comparing a tensor or an array with what replaced it.
            return False

    def differences(self, later: "Snapshot") -> Iterator[tuple[Path, Any, Any]]:
        """Each path whose value is not the very same, with the earlier and the later value."""
        for path in self.values | later.values:
            old, new = self.values.get(path, MISSING), later.values.get(path, MISSING)
            if not _is_same(old, new):
                yield path, old, new

    def _read_marks(self) -> list[list[Any]]:
        return [
            list(map(dict_version, self._dicts)),  # What Dynamo's guards read: it changes with any write to the dict.
            list(map(type, self._modules)),
            list(map(_forward, self._classes)),
            list(map(_contents, self._cells)),
            list(map(Tensor.data_ptr, self._plain)),
            list(map(write_count, self._counted_watched)),
        ]

    def _read_details(self) -> list[list[Any]]:
        return [
            list(map(Tensor.stride, self._plain)),
            list(map(_dtype, self._plain)),
            list(map(write_count, self._counted)),
        ]

    def _add(self, path: Path, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._held:
                self._held[id(value)] = Held.of(value, id(value) not in self._unwatched)
            self.values[path] = self._held[id(value)]
        elif id(value) in self._seen:
            self.values[path] = self._seen[id(value)]
        elif isinstance(value, nn.Module) and id(value) not in self._unwatched:
            self._add_module(path, value)
        elif isinstance(value, FunctionType | MethodType) and depth <= _DEEPEST:
            self._add_function(path, value, depth)
        elif depth > _DEEPEST or (items := _items(value)) is None:
            self.values[path] = value
        else:
            self.values[path] = type(value)
            if not isinstance(value, tuple):
                self._seen[id(value)] = path
                self._containers.append(value if isinstance(value, dict | list | set) else vars(value))
            for key, item in items:
                self._add((*path, key), item, depth + 1)

    def _add_function(self, path: Path, function: FunctionType | MethodType, depth: int) -> None:
        """A hook may be switched by its object, or by a variable that it closes over."""
        self.values[path] = function
        if isinstance(function, MethodType):
            self._add((*path, "__self__"), function.__self__, depth + 1)
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                self._add((*path, name), cell.cell_contents, depth + 1)
                self._cells.append(cell)

    def _add_module(self, path: Path, module: nn.Module) -> None:
        self._seen[id(module)] = path
        self._modules.append(module)
        self._containers.append(vars(module))
        self.values[path] = (type(module), type(module).forward)
        for name, value in vars(module).items():
            if name in MEMBER_TABLES:
                self._containers.append(value)
                for key, member in value.items():
                    self._add((*path, key), member, 0)
            elif name not in _UNREAD:
                self._add((*path, name), value, 0)


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """What a container or a plain object holds."""
    if not isinstance(value, dict | list | tuple | set):
        if (
            isinstance(value, type | ModuleType)
            or not hasattr(value, "__dict__")
            or (callable(value) and not vars(value))
        ):
            return None
        value = vars(value)
    if len(value) > _LONGEST:
        return None
    if isinstance(value, set):
        return [(item, True) for item in value]
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Held) and isinstance(new, Held):
        in_place = old.tensor is new.tensor and old.form == new.form and old.address == new.address
        return in_place and old.version == new.version and (old.summary is None or old.has_the_values_of(new))
    try:
        return old is new or (type(old) is type(new) and bool(old == new))
    except (RuntimeError, ValueError):
        return False
