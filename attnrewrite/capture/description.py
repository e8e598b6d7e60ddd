"""A digest of all that a trace of a model may depend on, short of its weights' values: code, settings and constants.

Code in an installed library is known by its file. Any other code is known by its instructions, and by whatever it
names. A value that cannot be described in full makes the whole model `Indescribable`.
"""

import enum
import hashlib
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from attnrewrite.disk_cache import own_folders
from attnrewrite.hf.internals import registries
from attnrewrite.identity import words_of
from attnrewrite.torch_private import HOOK_TABLES, global_hooks, schema_of

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), re.Pattern, PurePath, enum.Enum)
_NAMED = (torch.dtype, torch.device, torch.Size, torch.layout, np.dtype, np.generic, logging.Logger)
_PATCHABLE = ("transformers.", "torch.nn.", "attnrewrite.")
"""The packages that are searched for functions which someone has put in place of their own."""
_WRITTEN_IN_C = 1 << 8
"""The flag of an immutable class."""
_MOST_VALUES, _DEEPEST = 500_000, 200
_UNREAD = {"generation_config", "__dict__", "__weakref__", "__doc__", "_abc_impl", "__annotations__", "__slotnames__"}
_UNREAD |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}


class Indescribable(Exception):
    pass


def digest_of(model: nn.Module, *others: Any) -> str:
    """Equal in two processes only if the model, and the other values, would behave alike in both."""
    description = _Description()
    hooks = [list(global_hooks(table).values()) for table in HOOK_TABLES]
    for value in (model, others, hooks, registries(), sorted(_patches(), key=lambda patch: patch[0])):
        description.add(value)
    description.write(torch.get_default_dtype(), _library_state())
    return description.digest.hexdigest()


class _Description:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.seen: dict[int, tuple[int, Any]] = {}
        """By id, when each object came first. The object is kept, so that no other can get its id."""
        self.depth = 0

    def write(self, *values: Any) -> None:
        self.digest.update(repr(values).encode())

    def add(self, value: Any) -> None:
        if isinstance(value, _PLAIN + _NAMED):
            return self.write(value)
        if type(value) not in (tuple, frozenset) and id(value) in self.seen:
            return self.write("again", self.seen[id(value)][0])
        if type(value) not in (tuple, frozenset):  # Whether equal ones are shared is up to the interpreter.
            self.seen[id(value)] = len(self.seen), value
        if len(self.seen) > _MOST_VALUES or self.depth > _DEEPEST:
            raise Indescribable
        self.depth += 1
        for part in self._parts(value):
            self.add(part)
        self.write("end")
        self.depth -= 1

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            self._write_tensor(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield value.dtype, value.shape, value.tobytes()
        elif isinstance(value, FunctionType):
            yield from _of_function(value)
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        elif isinstance(value, type):
            yield from _of_class(value)
        elif isinstance(value, ModuleType):  # Of one that is not installed, the code that names it adds what it reads.
            yield value.__name__, _installed(_file_of(value))
        elif isinstance(value, MethodType):
            yield value.__func__, value.__self__
        elif isinstance(value, partial):
            yield value.func, value.args, value.keywords
        elif isinstance(value, staticmethod | classmethod | property):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, BuiltinFunctionType | MethodDescriptorType | MemberDescriptorType):
            yield value.__qualname__, getattr(value, "__self__", None)
        elif schema_of(value) is not None or isinstance(value, type(torch.ops.aten.add) | type(torch.ops.aten)):
            yield str(value) if callable(value) else value.name
        else:
            yield from _of_object(value)

    def _write_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            raise Indescribable
        self.write(type(tensor).__name__, tensor.dtype, tensor.device, tensor.shape, tensor.stride())
        if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
            self.digest.update(words_of(tensor).to("cpu", copy=True).numpy().data)


def _of_object(value: Any) -> Iterator[Any]:
    kind: Any = type(value)
    yield kind
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif kind.__new__ is not object.__new__ or any(base.__flags__ & _WRITTEN_IN_C for base in kind.__mro__[:-1]):
        raise Indescribable  # Not all of its state need be in its attributes.
    for base in kind.__mro__:
        slots = [name for name, slot in vars(base).items() if isinstance(slot, MemberDescriptorType)]
        yield from ((name, getattr(value, name, None)) for name in slots)
    yield from _entries(getattr(value, "__dict__", {}))


def _entries(names: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in names.items():
        if name in HOOK_TABLES:  # Their keys count all hooks that the process has ever made.
            yield name, tuple(value.values())
        elif name not in _UNREAD:
            yield name, value


def _of_function(function: FunctionType) -> Iterator[Any]:
    code = function.__code__
    try:
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:
        raise Indescribable from None
    if stamp := _installed(code.co_filename):
        yield stamp, code.co_qualname, code.co_firstlineno, cells
        return
    yield code, function.__defaults__, function.__kwdefaults__, cells, vars(function)
    names = sorted(_names_in(code))
    homes, searched = [function.__globals__, *_namespaces(cells, names)], set()
    for home in homes:
        if id(home) not in searched:
            searched.add(id(home))
            named = {name: home[name] for name in names if name in home}
            yield from named.items()
            homes += _namespaces(tuple(named.values()), names)


def _namespaces(values: tuple[Any, ...], names: list[str]) -> list[dict[str, Any]]:
    """Of the modules among these values that are not installed, and of those that a function may import itself."""
    modules = [value for value in (*values, *map(sys.modules.get, names)) if isinstance(value, ModuleType)]
    return [vars(module) for module in modules if not _installed(_file_of(module))]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _of_class(kind: type) -> Iterator[Any]:
    home = sys.modules.get(kind.__module__)
    stamp = home and _installed(_file_of(home))
    yield kind.__module__, kind.__qualname__, stamp, kind.__bases__
    if not stamp or vars(home).get(kind.__name__) is not kind:
        yield from _entries(vars(kind))
    elif issubclass(kind, nn.Module | transformers.PretrainedConfig):
        # A method, or a function beside the class, may have been swapped for another.
        for names in (vars(kind), vars(home)):
            yield tuple((name, _outline(value)) for name, value in names.items() if _is_outlined(name, value))


def _is_outlined(name: str, value: Any) -> bool:
    return isinstance(value, FunctionType | partial) or (isinstance(value, int | float) and not name.startswith("_"))


def _outline(value: Any) -> Any:
    is_installed = isinstance(value, FunctionType) and _installed(value.__code__.co_filename)
    return (value.__code__.co_filename, value.__code__.co_firstlineno, value.__qualname__) if is_installed else value


def _patches() -> Iterator[tuple[str, Any]]:
    """The functions in some libraries' modules that come from outside any library."""
    for path, module in list(sys.modules.items()):
        if path == "torch" or f"{path}.".startswith(_PATCHABLE):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if type(value) is FunctionType and not _installed(value.__code__.co_filename):
                    yield f"{path}.{name}", value


def _file_of(module: ModuleType) -> str:
    is_built_in = module.__name__.partition(".")[0] in (*sys.builtin_module_names, "torch")
    return vars(module).get("__file__") or (sys.executable if is_built_in else "")


@cache
def _installed(file: str) -> tuple[Any, ...] | None:
    """What tells one version of an installed file from another. None for any other file."""
    if file.startswith(tuple(f"{folder}{os.sep}" for folder in own_folders())):
        return (Path(file).name,)  # Every entry is keyed by all of our source.
    if file.startswith("<frozen ") or file == sys.executable:
        return (file,)
    roots = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *torch.__path__, *transformers.__path__]
    if not os.path.isabs(file) or not (file.startswith(tuple(roots)) or "-packages" in file):
        return None
    try:
        state = os.stat(file)
    except OSError:
        return None
    return file, state.st_size, state.st_mtime_ns


@cache
def _library_state() -> list[Any]:
    """The parts of transformers that all models share. In a checkout, they change under one version."""
    root = Path(transformers.__path__[0])
    return [
        _installed(str(path)) for part in ("", "utils", "integrations") for path in sorted((root / part).glob("*.py"))
    ]
