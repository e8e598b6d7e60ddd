"""Lets a trace follow habits of published models that torch.export loses or refuses."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.guards import calling_site
from attnrewrite.support.torch_private import ASSERT, symbolic_log2, tree_map_only, without_export_verifier


class Branches(TorchFunctionMode):
    """Answers `if tensor:` with a guess, and leaves an assertion in the graph so that the guess can be checked."""

    def __init__(self) -> None:
        super().__init__()
        self.guesses: dict[str, bool] = {}
        self.latest: str | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        self.latest = calling_site()
        guess = self.guesses.setdefault(self.latest, False)
        ASSERT(args[0] != 0 if guess else args[0] == 0, self.latest)
        return guess


class DataAssignments(TorchFunctionMode):
    """After `weight.data = value`, whatever reads the weight gets the value. Export drops the assignment unseen."""

    def __init__(self) -> None:
        super().__init__()
        self.assigned: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.assigned[id(args[0])] = args[0], self._current(args[1])
            return None
        if self.assigned:
            args, kwargs = tree_map_only(Tensor, self._current, (args, kwargs))
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        return func(*args, **(kwargs or {}))

    def _current(self, tensor: Tensor) -> Tensor:
        return self.assigned[id(tensor)][1] if id(tensor) in self.assigned else tensor


@contextmanager
def symbolic_math() -> Iterator[None]:
    """Keeps the length a symbol through `math.log`, `log2` and `sqrt`, which would turn it into a plain number."""
    log, log2, sqrt = math.log, math.log2, math.sqrt

    def is_symbol(x: Any) -> bool:
        return isinstance(x, torch.SymInt | torch.SymFloat)

    def any_log2(x: Any) -> Any:
        return symbolic_log2(x) if is_symbol(x) else log2(x)

    def any_log(x: Any, *base: Any) -> Any:
        return any_log2(x) / log2(*base or [math.e]) if is_symbol(x) else log(x, *base)

    def any_sqrt(x: Any) -> Any:
        return torch.sym_sqrt(x) if is_symbol(x) else sqrt(x)

    with (
        mock.patch.multiple(math, log=any_log, log2=any_log2, sqrt=any_sqrt),
        # Export traces the logarithm well, and then finds that its file format has no such operator.
        without_export_verifier(),
    ):
        yield
