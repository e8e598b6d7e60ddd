"""Holds an opaque module to treating each token by itself, in trials before it is accepted and on every call after."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.guards import calling_site
from attnrewrite.capture.untouched import ModuleState
from attnrewrite.support.devices import product_dtype

Axes = Sequence[int | None]
"""The token axis of each tensor, if it has one."""

_AT_ONCE = 2048
_REDUCTIONS = {"max", "min", "amax", "amin", "aminmax", "sum", "mean", "median", "quantile", "kthvalue", "logsumexp"}
_REDUCTIONS |= {"std", "var", "std_mean", "var_mean", "norm", "linalg_norm", "linalg_vector_norm", "prod"}
_HOST_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}


class NotTokenwise(Exception):
    def __init__(self, reason: str = "gives a token another result among other tokens") -> None:
        super().__init__(reason)


class GuardStep(NamedTuple):
    site: str
    name: str
    choices: tuple[Any, ...]
    """The way that a branch went, or the plain numbers that an element-wise op was given."""


class Steps(TorchFunctionMode):
    """Records the torch calls that a module makes on `length` tokens."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.taken: set[GuardStep] = set()
        self.gathering: set[GuardStep] = set()
        """Those that may gather values from several tokens. No trial shows what such a step does on the next input."""
        self.compared: set[int] = set()
        """The whole numbers that it looks for, which may be special tokens."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name != "__get__" and args and isinstance(x := args[0], Tensor):
            given = (*args[1:], *(kwargs or {}).values())
            is_elementwise = isinstance(result, Tensor) and result.is_floating_point() and result.shape == x.shape
            numbers = tuple(number for number in given if is_elementwise and isinstance(number, int | float))
            step = GuardStep(calling_site(), name, (result,) if isinstance(result, bool) else numbers)
            self.taken.add(step)
            if self._gathers(name, x, result[0] if isinstance(result, tuple) and result else result, given):
                self.gathering.add(step)
            if name.strip("_") in ("eq", "ne") and not x.is_floating_point():
                self.compared.update(int(y) for y in given if type(y) is int or (isinstance(y, Tensor) and not y.dim()))
        return result

    def _gathers(self, name: str, x: Tensor, result: Any, given: tuple[Any, ...]) -> bool:
        if name in _SCANS:
            return x.dim() > 0 and any(x.shape[axis] % self.length == 0 for axis in given if type(axis) is int)
        if not x.is_floating_point() or name not in _REDUCTIONS:
            return x.is_floating_point() and name in _HOST_READS
        # A norm over the channels keeps all the other axes, of which one holds the tokens.
        return x.dim() < 2 or result.shape[: x.dim() - 1] != x.shape[:-1]


class TokenGuard:
    """Runs a module. A call that takes a step which no trial took is tried again among other tokens."""

    def __init__(
        self,
        module: nn.Module,
        run: Callable[[list[Tensor]], list[Tensor]],
        sample: list[Tensor],
        input_axes: Axes,
        output_axes: Axes,
    ) -> None:
        self.module, self.run, self.sample = module, run, sample
        self.input_axes, self.output_axes = input_axes, output_axes
        self.trusted: set[GuardStep] = set()
        self.doubted: set[GuardStep] = set()

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs, steps = self._recorded(inputs)
        if not steps.taken <= self.trusted:
            self._check_among_others(inputs, outputs)
            if not steps.gathering - self.trusted:
                self.trusted |= steps.taken - self.doubted
        return outputs

    def try_plainly(self, longest: int, is_rough: bool = False) -> None:
        """Each token of the sample must get the same result alone, in reverse order and among `longest` tokens.

        A module `is_rough` if it may compute in half precision, whatever the dtype of its results.
        """
        outputs, tokens = self.run(self.sample), torch.arange(self._length(self.sample), device=self.sample[0].device)
        for chosen in (*tokens.split(1), tokens.flip(0), tokens.repeat(longest // len(tokens) + 1)[:longest]):
            got = self.run(_picked(self.sample, self.input_axes, chosen))
            _compare(got, _picked(outputs, self.output_axes, chosen), is_rough)

    def try_thoroughly(self, other: list[Tensor], ids: Tensor, vocabulary: int) -> None:
        """`other` is a sample of another length. An input that equals `ids` is tried with the whole vocabulary."""
        # A width can be a multiple of one length by chance, but hardly of both.
        first, second = (self._recorded(sample)[1] for sample in (self.sample, other))
        self.doubted = first.gathering & second.gathering
        self.trusted = (first.taken | second.taken) - self.doubted
        for inputs in (self.sample, *self._unusual_inputs(ids, vocabulary, first.compared)):
            outputs, steps = self._recorded([x.clone() for x in inputs])
            # What overflows on an extreme input may spread to other tokens, as it would in the model.
            if all(output.isfinite().all() for output in outputs):
                self._check_among_others(inputs, outputs)
                self.trusted |= steps.taken - steps.gathering - self.doubted

    def _unusual_inputs(self, ids: Tensor, vocabulary: int, compared: set[int]) -> Iterator[list[Tensor]]:
        first = torch.zeros(1, dtype=torch.long, device=ids.device)
        token = _picked(self.sample, self.input_axes, first)
        yield token
        for place, (x, axis) in enumerate(zip(self.sample, self.input_axes, strict=True)):
            if axis is not None and x.is_floating_point():
                huge = torch.finfo(x.dtype).max ** 0.2
                for factor in (0, 1 / huge, huge**0.25, huge, -huge):
                    yield [y * factor if at == place else y for at, y in enumerate(token)]
            elif axis is not None and torch.equal(x.flatten(), ids.flatten()):
                every = torch.arange(vocabulary, device=ids.device)
                repeated = (every[special].repeat(_AT_ONCE) for special in compared if 0 <= special < vocabulary)
                for part in (*every.split(_AT_ONCE), *repeated):
                    many = _picked(self.sample, self.input_axes, first.expand(len(part)))
                    yield [part.view_as(y) if at == place else y for at, y in enumerate(many)]

    def _recorded(self, inputs: list[Tensor]) -> tuple[list[Tensor], Steps]:
        with Steps(self._length(inputs)) as steps:
            return self.run(inputs), steps

    def _check_among_others(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """The sample, these tokens, and these in reverse, must get the same results together as apart."""
        state, device = ModuleState(self.module), inputs[0].device
        sample = [y if axis is None else x for x, y, axis in zip(self.sample, inputs, self.input_axes, strict=True)]
        sample_outputs, sizes = self.run(sample), [self._length(sample), self._length(inputs)]
        theirs, ours = torch.arange(sum(sizes), device=device).split(sizes)
        joined = [
            x if a is None else torch.cat([x, y], a) for x, y, a in zip(sample, inputs, self.input_axes, strict=True)
        ]
        together = _picked(joined, self.input_axes, torch.cat([theirs, ours, ours.flip(0)]))
        untouched = [x.clone() for x in together]
        got = self.run(together)
        if changed := state.first_change():
            raise NotTokenwise(f"keeps state between calls in {changed}")
        if not all(torch.allclose(x, y, 0, 0, equal_nan=True) for x, y in zip(together, untouched, strict=True)):
            raise NotTokenwise("writes into its input")
        for places, expected in ((theirs, sample_outputs), (ours, outputs), (ours.flip(0) + len(ours), outputs)):
            _compare(_picked(got, self.output_axes, places), expected)

    def _length(self, inputs: list[Tensor]) -> int:
        return inputs[0].shape[self.input_axes[0] or 0]


def _picked(tensors: list[Tensor], axes: Axes, tokens: Tensor) -> list[Tensor]:
    return [x if axis is None else x.index_select(axis, tokens) for x, axis in zip(tensors, axes, strict=True)]


def _compare(outputs: list[Tensor], expected: list[Tensor], is_rough: bool = False) -> None:
    for got, wanted in zip(outputs, expected, strict=True):
        is_precise = not is_rough and product_dtype(wanted.dtype, wanted.device).itemsize >= 4
        tolerance, largest = 1e-4 if is_precise else 5e-2, wanted.float().abs().max().clamp(min=1e-30)
        got, wanted = got.float() / largest, wanted.float() / largest
        if got.shape != wanted.shape or not (got - wanted).norm() <= tolerance * wanted.norm():
            raise NotTokenwise
