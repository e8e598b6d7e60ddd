"""Swaps some of a model's functions for the catalogue's while it is traced, and then checks that they compute the same.

The trace of a scan or of an indexer's helper is of no use: it is an unrolled loop, or holds for some lengths only.
"""

import dis
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from attnrewrite.errors import Error, UnsupportedModel
from attnrewrite.hf.internals import undecorated
from attnrewrite.ir.program import TRIAL_LENGTH, Program
from attnrewrite.support.libraries import runs_library_code
from attnrewrite.support.torch_private import formula_of, traced_value, tree_flatten, tree_leaves

_SHORTEST_TRIAL, _PAST_A_CHUNK = 150, 22
_TOLERANCE = 1e-4
_ADVICE = "docs/guides/adding-a-family.md shows how to add an entry."


@dataclass(frozen=True)
class CatalogueEntry:
    """Stands in for every function that has the parameters which `function` requires."""

    function: Callable[..., Any]
    ranges: Mapping[str, tuple[float, float] | Callable[[int], Tensor]]
    """Where the trial draws a tensor's values from, or what makes it for a length. Other tensors are normal.

    A tensor of booleans is true where the draw is above 0.
    """
    suits: Callable[[ModuleType], bool] = lambda _: True
    """Whether to look for such a function in this Python module."""
    shortest_trial: Callable[[Mapping[str, Any]], int] = lambda _: 0
    """For these arguments, if that is more than any number among them."""

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def fits(self, signature: inspect.Signature) -> bool:
        return all(name in signature.parameters for name, own in self.parameters.items() if own.default is own.empty)


@dataclass(frozen=True)
class Blank:
    """Stands for a traced tensor. An axis of tokens has the size None."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype


class Swaps:
    def __init__(self, model: nn.Module, entries: Sequence[CatalogueEntry]) -> None:
        kinds = _classes(model)
        names = sorted({kind.__module__ for kind in kinds} & sys.modules.keys())
        homes: list[ModuleType | type] = [*map(sys.modules.__getitem__, names), *kinds]
        self.swaps = [
            swap
            for home in homes
            for name, value in list(vars(home).items())
            if (swap := _Swap.of(home, name, value, entries))
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as patches:
            for swap in self.swaps:
                patches.enter_context(mock.patch.object(swap.home, swap.name, swap))
            yield

    def check(self, program: Program) -> None:
        """Compare each function with its entry, for every way in which a trace has called it.

        A library's function is known to do the same at any length. Any other is tried at the longest that it will get.
        """
        for swap in self.swaps:
            for arguments in swap.calls.values():
                swap.check(arguments, _SHORTEST_TRIAL)
                if not all(runs_library_code(getattr(x, "__func__", x)) for x in (swap.original, swap.inner)):
                    swap.check(arguments, program.trial_length)
                    program.limit_to_trial(program.trial_length, f"the model's own function {swap.name}")


def _classes(model: nn.Module) -> list[type]:
    """Those of the model's modules and their bases, without torch's."""
    kinds = dict.fromkeys(kind for own in dict.fromkeys(map(type, model.modules())) for kind in own.__mro__)
    return [kind for kind in kinds if kind.__module__.partition(".")[0] not in ("torch", "builtins")]


class _Swap:
    """Of a function in a Python module, or of a method that never reads `self` and so is one."""

    def __init__(self, home: ModuleType | type, name: str, function: Any, entry: CatalogueEntry) -> None:
        self.home = home
        self.name = name
        self.signature = inspect.signature(getattr(function, "forward", function))
        self.entry = entry
        self.original = function
        self.inner = function if isinstance(function, MethodType) else undecorated(function)
        self.thread = threading.get_ident()
        self.calls: dict[str, dict[str, Any]] = {}

    @classmethod
    def of(cls, home: ModuleType | type, name: str, value: Any, entries: Sequence[CatalogueEntry]) -> "_Swap | None":
        # With the package `kernels` installed, transformers wraps these functions in modules.
        if not issubclass(type(value), FunctionType | nn.Module):
            return None
        try:
            signature = inspect.signature(getattr(value, "forward", value))
        except (TypeError, ValueError):
            return None
        module = sys.modules.get(home.__module__) if isinstance(home, type) else home
        entry = next((x for x in entries if x.fits(signature) and module and x.suits(module)), None)
        if entry is None:
            return None
        if isinstance(home, type):
            if not isinstance(value, FunctionType) or _mentions(value, next(iter(signature.parameters))):
                return None
            value = MethodType(value, home)
        return cls(home, name, value, entry)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:  # The name is the whole process's, and the model may be in use.
            return self.original(*args, **kwargs)
        given = self._by_name(args, kwargs)
        blanks = {name: self._blank(name, value) for name, value in given.items()}
        self.calls[repr(blanks)] = blanks
        return self._run_entry(given)

    def check(self, blanks: dict[str, Any], shortest: int) -> None:
        # Longer than any number that could be the size of a chunk, so that the state is handed on.
        numbers = [value for value in blanks.values() if isinstance(value, int) and value <= TRIAL_LENGTH]
        numbers.append(min(self.entry.shortest_trial(blanks), TRIAL_LENGTH))
        length = max([shortest, *(number + _PAST_A_CHUNK for number in numbers)])
        generator = torch.Generator().manual_seed(0)
        given = {
            name: drawn(value, length, self.entry.ranges.get(name), generator) if isinstance(value, Blank) else value
            for name, value in blanks.items()
        }
        with torch.no_grad():
            got = self._run_entry(given)
            expected = self._run_original(given)
        if tree_flatten(got)[1] != tree_flatten(expected)[1]:
            raise self._refusal("returns something else")
        for ours, own in zip(tree_leaves(got), tree_leaves(expected), strict=True):
            if ours is None:  # A final state that the entry leaves out. A model that used it would have failed.
                continue
            if not ours.is_floating_point() and isinstance(own, Tensor):
                if not are_the_same_keys(ours, own):
                    raise self._refusal(f"takes other keys on random inputs of {length:,} tokens")
            elif not isinstance(own, Tensor) or ours.shape != own.shape:
                raise self._refusal("returns other shapes")
            elif not (error := float((ours - own).norm() / own.norm())) <= _TOLERANCE:
                raise self._refusal(f"differs from it by {error:.1g} on random inputs of {length:,} tokens")

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """An argument that the entry does not know must have its default, be switched off, or go unread."""
        own = self.signature.parameters
        given = {name: x.default for name, x in own.items() if x.default is not x.empty}
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            if own[name].kind is not own[name].VAR_KEYWORD:
                given[name] = value
            else:
                is_read = _mentions(self.inner, name)
                given |= {key: extra for key, extra in value.items() if is_read or key in self.entry.parameters}
        for name, value in given.items():
            harmless = (own[name].default,) if name in own else (None, False)
            if name not in self.entry.parameters and (isinstance(value, Tensor) or value not in harmless):
                raise self._refusal(f"is given {name}, which the entry does not know")
        return given

    def _blank(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return blank_of(value)
        if any(isinstance(leaf, Tensor | torch.SymInt | torch.SymFloat) for leaf in tree_leaves(value)):
            raise self._refusal(f"is given {name}, which is neither a tensor nor a constant")
        return value

    def _run_entry(self, given: dict[str, Any]) -> Any:
        try:
            return self.entry.function(**{name: x for name, x in given.items() if name in self.entry.parameters})
        except Exception as error:  # A user's entry can raise anything.
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise self._refusal(f"makes the entry fail ({cause})") from error

    def _run_original(self, given: dict[str, Any]) -> Any:
        # transformers 5.17 hands even CPU tensors to fla's or mamba_ssm's kernels. Its own torch code lies inside.
        for function in (self.original, self.inner):
            try:
                return function(**given)
            except Exception as error:
                failure = error
        raise self._refusal(f"fails on random inputs ({type(failure).__name__}: {failure!s:.200})") from failure

    def _refusal(self, what: str) -> UnsupportedModel:
        return UnsupportedModel(
            f"{self.home.__name__.rpartition('.')[2]}.{self.name} has the parameters of the catalogue's entry "
            f"{self.entry.function.__name__}, but {what}. {_ADVICE}"
        )


def _mentions(function: Callable[..., Any], variable: str) -> bool:
    return any(variable in tree_leaves(instruction.argval) for instruction in dis.get_instructions(function))


def are_the_same_keys(ours: Tensor, own: Tensor) -> bool:
    """Both list each query's keys, in any order, with -1 for none."""
    if ours.shape[:-1] != own.shape[:-1] or own.is_floating_point():
        return False
    size = int(max(ours.max(), own.max())) + 2
    taken = (
        x.new_zeros(*x.shape[:-1], size, dtype=torch.bool).scatter_(-1, x.long().clamp(min=-1) + 1, True)
        for x in (ours, own)
    )
    return torch.equal(*(x[..., 1:] for x in taken))


def blank_of(x: Tensor) -> Blank:
    return Blank(tuple(map(_fixed_size, x.shape)), x.dtype)


def _fixed_size(size: int | torch.SymInt) -> int | None:
    if isinstance(size, torch.SymInt):
        return int(traced_value(size)) if formula_of(size).is_number else None
    return size


def drawn(blank: Blank, length: int, bounds: Any, generator: torch.Generator) -> Tensor:
    """Floats are float32 whatever the model's are, so that rounding hides no difference."""
    if callable(bounds):
        return bounds(length)  # type: ignore[no-any-return]
    shape = [length if size is None else size for size in blank.shape]
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    values = values.uniform_(*bounds, generator=generator) if bounds else values.normal_(generator=generator)
    if bounds and blank.dtype == torch.bool:
        return values > 0
    return values if blank.dtype.is_floating_point else values.abs().to(blank.dtype)
