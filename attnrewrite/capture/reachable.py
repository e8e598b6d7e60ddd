"""Lists all that a model's forward pass can read: its modules, their attributes, and whatever its own code names.

It looks only into kinds of values that it knows in full. Any other value that the code may read is *unseen*.
"""

import builtins
import dis
import enum
import gc
import logging
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from functools import cache, partial
from operator import length_hint
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import ProxyTypes

import numpy as np
import torch
from torch import Tensor, nn

from attnrewrite.hf.internals import SHARED_CODE, chosen_functions
from attnrewrite.support.libraries import (
    closure_of,
    codes_in,
    home_of,
    installed_package,
    is_library,
    is_library_class,
    is_library_function,
    is_standard,
    runs_library_code,
)
from attnrewrite.support.torch_private import HOOK_TABLES, MEMBER_TABLES, global_hooks

Path = tuple[Any, ...]
"""The attribute names and keys that lead from the model to a value."""

_IMMUTABLE = (
    *(type(None), int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented), enum.Enum, PurePath),
    *(re.Pattern, logging.Logger, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo),
    *(torch.iinfo, np.generic, np.dtype, MemberDescriptorType, GetSetDescriptorType),
)
_TRANSPARENT = {
    *(object, dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque, SimpleNamespace, torch.Size),
    *(partial, MethodType, property, staticmethod, classmethod),
}
"""The classes written in C whose instances hold nothing but references, which the garbage collector lists."""
_CACHED: Any = type(cache(int))
_WRITTEN_IN_C = 1 << 8
_READ_THE_WORLD = (
    *(open, input, eval, exec, globals, __import__, sys.modules),
    *(torch.load, torch.from_file, np.load, np.loadtxt),
)
_UNREAD = {*vars(nn.Module()), "generation_config"} - {"training", *HOOK_TABLES, *MEMBER_TABLES}
"""What a forward pass without gradients does not read."""
_CONSTRUCTORS = ("__new__", "__init__")
_NOT_CALLED = {*_CONSTRUCTORS, "__post_init__", "__repr__", "__setstate__", "__getstate__", "__init_subclass__"}
_DEEPEST, _LONGEST = 40, 2**14


class Name(NamedTuple):
    """In a path, a variable that lives outside every module: a global, or one that a function closes over."""

    name: str


class Reachable:
    """`left_out` holds the ids of objects that are not looked into. Nor are functions, unless `follows_code`."""

    def __init__(self, root: Any, left_out: Collection[int] = (), follows_code: bool = True) -> None:
        self.values: dict[Path, Any] = {}
        """Tensors, functions and immutable values as they are. Of any other object, its class."""
        self.holders: list[Any] = []
        """The objects in which a reference can be replaced."""
        self.namespaces: list[dict[str, Any]] = []
        """Those of classes, and of the libraries' modules that define the model."""
        self.variables: list[tuple[dict[str, Any], str]] = []
        """Each global that own code names, after its namespace. The others there may change freely."""
        self.has_own_code = False
        self._left_out, self._follows_code = left_out, follows_code
        self._seen: dict[int, Path] = {}
        self._names = {"forward", *HOOK_TABLES}
        """Every name and string in own code, and so every attribute that it may read."""
        self._packages: set[str | None] = {None}
        """The installed ones of which the model holds a part."""
        self._unknown: list[tuple[Path, str | None]] = []
        self._unless_unnamed: list[tuple[str, Path, Any, dict[str, Any] | None]] = []
        self._add((), root, None)
        for table in HOOK_TABLES:
            self._add(("every module", table), global_hooks(table), None)
        while named := [entry for entry in self._unless_unnamed if entry[0] in self._names]:
            self._unless_unnamed = [entry for entry in self._unless_unnamed if entry[0] not in self._names]
            for name, path, value, namespace in named:
                self.variables += [] if namespace is None else [(namespace, name)]
                self._add(path, value, None)
        self.unseen = [path for path, attribute in self._unknown if attribute is None or attribute in self._names]

    def _add(self, path: Path, value: Any, attribute: str | None) -> None:
        """`attribute` is the last one on the path, unless own code has the value in hand already."""
        if type(value) in ProxyTypes:  # It passes for its referent, and raises once that has gone.
            self._add_unknown(path, id(value), attribute)
        elif isinstance(value, (Tensor, *_IMMUTABLE)) or id(value) in self._left_out:
            self.values[path] = value
        elif id(value) in self._seen:
            self.values[path] = self._seen[id(value)]
        elif len(path) > _DEEPEST or any(value is x for x in _READ_THE_WORLD) or self._is_foreign(path, value):
            self._add_unknown(path, value, attribute)
        else:
            if not isinstance(value, tuple | frozenset):  # Whether equal ones are one object is up to the interpreter.
                self._seen[id(value)] = path
            self._look_into(path, value, attribute)

    def _is_foreign(self, path: Path, value: Any) -> bool:
        """A package that own code only names is left alone: it may lead to all others, whose state is not ours."""
        if (package := installed_package(value)) in self._packages:
            return False
        if isinstance(value, nn.Module) or not (self.has_own_code and any(isinstance(part, Name) for part in path)):
            self._packages.add(package)
        return package not in self._packages

    def _add_unknown(self, path: Path, value: Any, attribute: str | None) -> None:
        self.values[path] = value
        self._unknown.append((path, attribute))

    def _look_into(self, path: Path, value: Any, attribute: str | None) -> None:
        kind: Any = type(value)
        self.values[path] = value if isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type) else kind
        if isinstance(value, nn.Module):
            self._add_module(path, value)
        elif home_of(kind).startswith("attnrewrite.") or (kind is FunctionType and not self._follows_code):
            pass  # Our own stand-ins keep notes as the model runs.
        elif isinstance(value, FunctionType):
            self._add_function(path, value, attribute)
        elif isinstance(value, BuiltinFunctionType):
            if value.__self__ is not None:
                self._add((*path, "__self__"), value.__self__, attribute)
        elif isinstance(value, ModuleType):
            self._add_namespace(path, value, attribute)
        elif isinstance(value, type):
            self._add_class(value)
            self._add_constructors(value)
        elif _is_transparent(kind) and not (kind.__module__ == "builtins" and length_hint(value) > _LONGEST):
            self._add_object(path, value, attribute)
        elif _is_library_callable(value):
            self.values[path] = value
        else:
            self._seen.pop(id(value), None)  # Another path to it may be one that is read.
            self._add_unknown(path, value, attribute)

    def _add_module(self, path: Path, module: nn.Module) -> None:
        self.values[path] = type(module), type(module).forward
        self.holders += module, vars(module)
        self._add_class(type(module))
        for name, value in vars(module).items():
            if name in MEMBER_TABLES:
                self.holders.append(value)
                for key, member in value.items():
                    self._add((*path, key), member, key)
            elif name not in _UNREAD:
                self._add((*path, name), value, name)

    def _add_object(self, path: Path, value: Any, attribute: str | None) -> None:
        own = getattr(value, "__dict__", {})
        self.holders += [value, own] if hasattr(value, "__dict__") else [value]
        self._add_class(type(value))
        for name, item in own.items():
            self._add((*path, name), item, name)
        for key, item in _items(value):
            self._add((*path, key), item, attribute)
        for name, function in chosen_functions(value):
            self._add((*path, name), function, None)

    def _add_function(self, path: Path, function: FunctionType, attribute: str | None) -> None:
        is_own = not is_library_function(function)
        if is_own and is_standard(home := function.__globals__.get("__name__")) and not is_library(home):
            del self._seen[id(function)]
            return self._add_unknown(path, function, attribute)
        self.has_own_code |= is_own
        self.holders += function.__closure__ or ()
        for name, value in closure_of(function):
            if name == "__class__":  # It is there for `super()`, and is not called.
                self._add_class(value)
            # Of a library's decorator, only what it wraps is the model's.
            elif is_own or isinstance(value, FunctionType | MethodType | partial | nn.Module):
                self._add((*path, Name(name)), value, None if is_own else attribute)
        if not is_own:
            return
        self.holders += function, vars(function)
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            self._add((*path, Name(name)), getattr(function, name) or None, None)
        self.values[*path, "__code__"] = function.__code__
        names, variables, imports = _used_by(function.__code__)
        # `super().__init__` leads only to the bases, whose constructors are added with this one.
        self._names |= names.difference(_CONSTRUCTORS) if function.__name__ in _CONSTRUCTORS else names
        for name in variables:
            self.variables.append((function.__globals__, name))
            self._add((*path, Name(name)), function.__globals__.get(name, vars(builtins).get(name)), None)
        for name in imports:
            if name in sys.modules:
                self._add((*path, Name(name)), sys.modules[name], None)
            else:  # It is relative, or has not been imported yet.
                self._add_unknown((*path, Name(name)), name, None)

    def _add_namespace(self, path: Path, module: ModuleType, attribute: str | None) -> None:
        """Code can read a setting under a name that it computes, so of an own module all plain values count."""
        is_own, file = not is_library(module.__name__), vars(module).get("__file__") or ".py"
        if is_own and (is_standard(module.__name__) or not file.endswith(".py")):
            return self._add_unknown(path, module, attribute)
        if is_own:
            self.namespaces.append(vars(module))
        for name, value in list(vars(module).items()):
            if is_own and not (_is_special(name) or callable(value) or isinstance(value, ModuleType)):
                self._add((*path, Name(name)), value, name)
            elif not _is_special(name):
                self._unless_unnamed.append((name, (*path, Name(name)), value, vars(module)))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base.__flags__ & _WRITTEN_IN_C or id(names := gc.get_referents(vars(base))[0]) in self._seen:
                continue
            if not is_library_class(base):
                self._add_own_class(base, names)
            elif issubclass(base, nn.Module):
                self._add_patches((base,), names)
                for home in (base.__module__, *SHARED_CODE):
                    self._add_patches((home,), getattr(sys.modules.get(home), "__dict__", {}))

    def _add_constructors(self, kind: type) -> None:
        """Code that holds a class may call it."""
        for base in kind.__mro__:
            if not (base.__flags__ & _WRITTEN_IN_C or is_library_class(base)):
                for name in filter(vars(base).__contains__, _CONSTRUCTORS):
                    self._add((base, name), vars(base)[name], None)

    def _add_own_class(self, kind: type, names: dict[str, Any]) -> None:
        self._seen[id(names)] = (kind,)
        self._packages.add(installed_package(kind))
        self.namespaces.append(names)
        for name, value in names.items():
            if not isinstance(value, FunctionType | property | staticmethod | classmethod):
                if not _is_special(name):
                    self._add((kind, name), value, name)
            elif _is_special(name) and name not in _NOT_CALLED:
                self._add((kind, name), value, None)
            else:
                self._unless_unnamed.append((name, (kind, name), value, None))

    def _add_patches(self, path: Path, names: dict[str, Any]) -> None:
        """In a library's namespace, a function or a number may be replaced, and its own code is not looked into."""
        if not names or id(names) in self._seen:
            return
        self._seen[id(names)] = path
        self.namespaces.append(names)
        for name, value in list(names.items()):
            if isinstance(value, FunctionType | partial) and (name == "__call__" or not _is_special(name)):
                self._add((*path, name), value, name)
            elif isinstance(value, BuiltinFunctionType | int | float):
                self.values[*path, name] = value


def path_name(path: Path) -> str:
    parts = (part.name if isinstance(part, Name) else getattr(part, "__name__", str(part)) for part in path)
    return ".".join(parts) or "the model"


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    """What an object refers to, besides its class and its `__dict__`."""
    if isinstance(value, dict):
        yield from dict.items(value)
    elif isinstance(value, set | frozenset):
        yield from ((item, item) for item in value)
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    else:
        slots = (x for kind in type(value).__mro__ for x in vars(kind).values() if isinstance(x, MemberDescriptorType))
        yield from ((x.__name__, getattr(value, x.__name__, None)) for x in slots if x.__name__ != "__dict__")


@cache
def _used_by(function: CodeType) -> tuple[set[str], list[str], list[str]]:
    """Its names and strings, the globals that it reads or writes, and the modules that it imports."""
    codes = list(codes_in(function))
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    steps = [step for code in codes for step in dis.get_instructions(code)]
    variables = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")}
    return names, sorted(variables), sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"})


@cache
def _is_transparent(kind: type) -> bool:
    """Python's own classes only add references to their base. One from an extension has a `__new__` written in C."""
    in_c = (
        x
        for x in kind.__mro__
        if x.__flags__ & _WRITTEN_IN_C or isinstance(vars(x).get("__new__"), BuiltinFunctionType)
    )
    return _TRANSPARENT.issuperset(in_c)


def _is_library_callable(value: Any) -> bool:
    """An op, a ufunc, or a library's function under `functools.cache`."""
    if isinstance(value, _CACHED):
        return runs_library_code(value.__wrapped__)
    return callable(value) and home_of(type(value)).partition(".")[0] in ("torch", "numpy")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
