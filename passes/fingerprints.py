"""A pass's fields as JSON, so that a saved cache opens only under an equal pass."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEEPEST = 8


def plain_value(value: Any, depth: int = 0) -> Any:
    """What is not understood gives its repr and its identity, so it equals nothing in another process."""
    if isinstance(value, Enum | torch.dtype | torch.device | range | bytes):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = torch.as_tensor(value)
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), hashlib.sha256(data.tobytes()).hexdigest()]
    if depth > _DEEPEST or (parts := _parts(value)) is None:
        return [repr(value), id(value)]
    return [type(value).__qualname__, [[name, plain_value(part, depth + 1)] for name, part in parts]]


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = _parts(value) if depth <= _DEEPEST else None
    return [tensor for _, part in parts or () for tensor in tensors_in(part, depth + 1)]


def _parts(value: Any) -> Iterator[tuple[str, Any]] | None:
    named: Mapping[Any, Any]
    if isinstance(value, list | tuple):
        named = dict(enumerate(value))
    elif isinstance(value, set | frozenset):
        named = dict(enumerate(sorted(value, key=repr)))
    elif isinstance(value, Mapping):
        named = value
    elif isinstance(value, nn.Module):
        named = {"layout": repr(value), **value.state_dict(keep_vars=True)}
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        named = {"code": value.__code__, "defaults": value.__defaults__, "cells": cells}
    elif isinstance(value, CodeType):
        named = {"code": value.co_code, "constants": value.co_consts, "names": value.co_names}
    elif is_dataclass(value) and not isinstance(value, type):
        named = {f.name: getattr(value, f.name) for f in fields(value)} | getattr(value, "__dict__", {})
    elif hasattr(value, "__dict__") and not callable(value):
        named = vars(value)
    else:
        return None
    return ((str(name), part) for name, part in named.items())
