"""The values in a program as JSON, and back. Only the types listed here pass, in either direction."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import torch

from attnrewrite.errors import Error
from attnrewrite.ir.nodes import Varies, aten
from attnrewrite.ir.program import Limit, Mixer, Store
from attnrewrite.ir.specs import Retention

_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Limit, Mixer, Store, Retention)}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {str(value): value for value in vars(torch).values() if isinstance(value, _TORCH_CONSTANTS)}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(home, name)
    for home, names in (
        (operator, "getitem add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_"),
        (math, "floor ceil trunc"),
        (torch, "sym_float sym_int sym_max sym_min sym_not"),
    )
    for name in names.split()
}
"""What a trace does with the length, and with the results of an op that has several."""
_OP = re.compile(r"(\w+)\.(\w+)\.(\w+)", re.ASCII)
_TOUCH_FILES = ("aten.from_file.", "aten.save.")


class NotSerialisable(Error):
    """A program holds something that a file cannot."""


def encode(value: Any, others: Mapping[type, Callable[[Any], Any]]) -> Any:
    """A plain value or list as itself, and all else as {tag: content}. `others` give that of nodes and tensors."""
    if isinstance(value, Varies):
        return {"varies": value.name}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if type(value) is complex:
        return {"complex": encode([value.real, value.imag], others)}
    if isinstance(value, list):
        return [encode(item, others) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), others)}
    if isinstance(value, dict):
        return {"dict": [encode([key, item], others) for key, item in value.items()]}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"constant": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if type(value) in _RECORDS.values():
        content = {field.name: getattr(value, field.name) for field in fields(value)}
        return {type(value).__name__: encode(content, others)}
    for kind, content_of in others.items():
        if isinstance(value, kind):
            return {kind.__name__.lower(): encode(content_of(value), {})}
    raise NotSerialisable(f"a saved program cannot hold a {type(value).__name__}. Add it to ir/encoding.py.")


_READERS: dict[str, Callable[[Any], Any]] = {
    "varies": Varies.__getitem__,
    "float": float,
    "complex": lambda parts: complex(*parts),
    "tuple": tuple,
    "dict": dict,
    "constant": _CONSTANTS.__getitem__,
    "device": torch.device,
}


def decode(data: Any, others: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`others` reads the tags that `encode` left to its caller."""
    if isinstance(data, list):
        return [decode(item, others) for item in data]
    if not isinstance(data, dict):
        return data
    [(tag, content)] = data.items()
    content = decode(content, others)
    if tag in _RECORDS:
        return record(_RECORDS[tag], content)
    return (others.get(tag) or _READERS[tag])(content)


def record(kind: Any, content: dict[str, Any]) -> Any:
    """A dataclass from exactly its fields."""
    if unlike := content.keys() ^ {field.name for field in fields(kind)}:
        raise ValueError(f"its {kind.__name__} differs from ours in the fields {sorted(unlike)}")
    made = kind(**content)
    check_types(made)
    return made


def check_types(made: Any) -> None:
    """Numbers in a dataclass are written into generated kernels, so text must not pass for one."""
    for name, hint in get_type_hints(type(made)).items():
        if not _is_of(getattr(made, name), hint):
            raise ValueError(f"{type(made).__name__}.{name} is not of type {hint}")


def _is_of(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    inner = get_args(hint)
    if origin is None:
        return hint is Any or isinstance(value, (int, float) if hint is float else hint)
    if origin is UnionType:
        return any(_is_of(value, choice) for choice in inner)
    if not isinstance(value, origin):
        return False
    if origin is dict:
        return all(_is_of(key, inner[0]) and _is_of(item, inner[1]) for key, item in value.items())
    if origin is list or inner[-1] is ...:
        return all(_is_of(item, inner[0]) for item in value)
    return len(value) == len(inner) and all(map(_is_of, value, inner))


def function_name(function: Any) -> str:
    name = next((name for name, known in _FUNCTIONS.items() if known is function), str(function))
    find_function(name)
    return name


def find_function(name: str) -> Any:
    """An op that is registered with torch already, or a listed function. Nothing is imported."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    found: Any = torch.ops
    for part in name.split(".") if _OP.fullmatch(name) else ():
        found = getattr(found, part, None)
    if not isinstance(found, type(aten.add.Tensor)) or str(found) != name or name.startswith(_TOUCH_FILES):
        raise NotSerialisable(f"{name!r:.80} is not a registered op or a function that a saved program may call")
    return found
