"""What a model held at one moment, to tell later whether any of that has changed, or to put it back."""

import gc
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter, is_
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from attnrewrite.capture.reachable import Path, Reachable
from attnrewrite.support.identity import tensor_summary, words_of
from attnrewrite.support.torch_private import HOOK_TABLES, MEMBER_TABLES, dict_version, write_count

MISSING: Any = object()
_BYTES_EACH_STEP = 2**20

_dtype = attrgetter("dtype")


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
        plain = is_plain(tensor)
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
    """`unwatched` holds the ids of objects that are left out, and of tensors whose values are.

    `unread` holds those of tensors that no step reads, which only a thorough look takes in.
    """

    def __init__(
        self,
        root: Any,
        unwatched: Collection[int] = (),
        with_values: bool = True,
        follows_code: bool = True,
        unread: Collection[int] = (),
    ) -> None:
        found = Reachable(root, unwatched, follows_code)
        self.unseen, self.has_own_code = found.unseen, found.has_own_code
        tensors = {id(value): value for value in found.values.values() if isinstance(value, Tensor)}
        self._held = {key: Held.of(tensor, with_values and key not in unwatched) for key, tensor in tensors.items()}
        self.values: dict[Path, Any] = {path: self._held.get(id(x), x) for path, x in found.values.items()}
        self.tensors = [held.tensor for held in self._held.values() if held.address is not None]

        self._contents = [(holder, _contents(holder)) for holder in found.holders]
        self._variables = found.variables
        self._data = [tensor.data for tensor in self.tensors]
        dicts = [holder for holder in found.holders if isinstance(holder, dict)]
        modules = [holder for holder in found.holders if isinstance(holder, nn.Module)]
        # Over a thousand of the modules' own tables are empty, and in a decode step only a new hook fills one.
        tables = {id(vars(module).get(name)) for module in modules for name in (*HOOK_TABLES, *MEMBER_TABLES)}
        self._empty_tables = [holder for holder in dicts if not holder and id(holder) in tables]
        self._next_hook = RemovableHandle.next_id
        self._dicts = [holder for holder in dicts if holder or id(holder) not in tables] + found.namespaces
        self._others = [holder for holder in found.holders if not isinstance(holder, dict)]
        self._counted = [held.tensor for held in self._held.values() if held.version is not None]
        self._counted_watched = [tensor for tensor in self._counted if id(tensor) not in unwatched]
        self._read = [tensor for tensor in self.tensors if id(tensor) not in unread]
        self._references = self._read_references()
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
        if self._read_marks() != self._marks or not _are_identical(self._read_references(), self._references):
            return False
        if not all(map(torch.equal, self._words, self._old_words)):
            return False
        return not thorough or (self._read_details() == self._details and all(x.has_its_values() for x in self._costly))

    def differences(self, later: "Snapshot") -> Iterator[tuple[Path, Any, Any]]:
        """Each path whose value is not the very same, with the earlier and the later value."""
        for path in self.values | later.values:
            old, new = self.values.get(path, MISSING), later.values.get(path, MISSING)
            if not _is_same(old, new):
                yield path, old, new

    def restore(self) -> None:
        """Puts back what containers, attributes and variables held, and where each tensor lay. Not its values."""
        for holder, before in self._contents:
            if before is not None and not _are_identical(_flat(_contents(holder)), _flat(before)):
                _refill(holder, before)
        for (namespace, name), before in zip(self._variables, self._references, strict=False):
            if before is MISSING:
                namespace.pop(name, None)
            elif namespace.get(name) is not before:
                namespace[name] = before
        for tensor, data in zip(self.tensors, self._data, strict=True):
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data

    def _read_references(self) -> list[Any]:
        return [namespace.get(name, MISSING) for namespace, name in self._variables] + gc.get_referents(*self._others)

    def _read_marks(self) -> list[list[Any]]:
        return [
            list(map(dict_version, self._dicts)),  # What Dynamo's guards read: it changes with any write to the dict.
            list(map(Tensor.data_ptr, self._read)),
            list(map(write_count, self._counted_watched)),
        ]

    def _read_details(self) -> list[list[Any]]:
        return [
            list(map(Tensor.data_ptr, self.tensors)),
            list(map(Tensor.stride, self.tensors)),
            list(map(_dtype, self.tensors)),
            list(map(write_count, self._counted)),
        ]


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose memory holds just its values."""
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return is_dense and not (value.is_meta or value.is_quantized)


def _contents(holder: Any) -> Any:
    """A shallow copy, or None of what cannot be refilled."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, CellType):
        return gc.get_referents(holder)
    return list(holder) if isinstance(holder, list | set | deque) else None


def _flat(contents: Any) -> list[Any]:
    return [*contents, *contents.values()] if isinstance(contents, dict) else list(contents)


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(holder, CellType):
        with suppress(IndexError):
            holder.cell_contents = contents[0]
        return
    holder.clear()
    (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)


def _are_identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Held) and isinstance(new, Held):
        in_place = old.tensor is new.tensor and old.form == new.form and old.address == new.address
        return in_place and old.version == new.version and (old.summary is None or old.has_the_values_of(new))
    try:
        return old is new or (type(old) is type(new) and bool(old == new))
    except (RuntimeError, ValueError):  # Two arrays.
        return False
