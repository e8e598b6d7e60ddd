"""Traces an indexer that pools and chooses in its own `forward`, where no entry of the catalogue can stand in.

Such code branches on the length. So it is traced only up to its product of queries and keys. The rest is run by itself,
at several lengths, to learn its numbers and to check that `top_keys` computes the same.
"""

import copy
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.mixers import Blank, are_the_same_keys, blank_of, drawn
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir import choosing, ops
from attnrewrite.ir.program import LONGEST_TRIAL, Program
from attnrewrite.ir.specs import ChoiceSpec
from attnrewrite.support.libraries import runs_library_code
from attnrewrite.support.torch_private import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

_FIRST_TRIAL = 151


def counts_of(length: int) -> Tensor:
    """What an indexer's `attention_mask` holds for one row with no padding."""
    return torch.arange(length + 1, device="cpu")[None]


def check_counts(counts: Tensor) -> None:
    """In a trace, the branch becomes an assertion that is then proved for every length."""
    if (counts != torch.arange(counts.shape[-1], device=counts.device)).any():
        raise UnsupportedModel("an indexer is given a mask that does not count the tokens")


def _is_top_k(value: Any) -> bool:
    return isinstance(value, FunctionType) and [*inspect.signature(value).parameters][:2] == ["scores", "budget"]


def has_top_k(home: ModuleType) -> bool:
    return any(map(_is_top_k, list(vars(home).values())))


class _Learnt(NamedTuple):
    spec: ChoiceSpec
    results: TreeSpec
    place: int
    """That of the tokens among the results."""
    tried: int


class _FirstProduct(TorchFunctionMode):
    """Notes the first product with two axes of `length`. In a trace it stops the indexer there."""

    def __init__(self, length: int | None = None) -> None:
        super().__init__()
        self.length = length
        self.scores: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_product = self.scores is None and func in (torch.matmul, Tensor.matmul, Tensor.__matmul__)
        if is_product and blank_of(result).shape[-2:] == (self.length, self.length):
            self.scores = result
            if self.length is None:
                raise _Stop
        return result


class _Stop(Exception):
    pass


class InlineIndexers:
    def __init__(self, model: nn.Module) -> None:
        names = {kind: _top_k_in(kind) for kind in set(map(type, model.modules()))}
        self._paths = {path: name for path, module in model.named_modules() if (name := names[type(module)])}
        self._learnt: dict[Any, _Learnt] = {}
        self._unknown: tuple[nn.Module, str, inspect.BoundArguments] | None = None

    def install(self, clone: nn.Module) -> None:
        for path in self._paths:
            module = clone.get_submodule(path)
            module.forward = partial(self._forward, module, path)

    def learn(self) -> bool:
        """Whether the last trace stopped at an indexer whose numbers were not known. They are now."""
        if self._unknown is None:
            return False
        (module, path, blanks), self._unknown = self._unknown, None
        try:
            self._learnt[_kind(module)] = _Trial(module, self._paths[path], blanks).learn()
        except Exception as error:  # Its code can raise anything.
            raise UnsupportedModel(
                f"{path} chooses keys, but not as the best blocks by their best token, beside the latest ones: {error}"
            ) from error
        return True

    def limit(self, program: Program) -> None:
        """A library's code is known to do the same at any length."""
        for (kind, *_), learnt in self._learnt.items():
            if not runs_library_code(kind.forward):
                program.limit_to(learnt.tried, f"the model's own indexer {kind.__name__} has been checked no further")

    def _forward(self, module: nn.Module, path: str, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(type(module).forward).bind(None, *args, **kwargs)
        if (learnt := self._learnt.get(_kind(module))) is None:
            bound.arguments = tree_map_only(Tensor, blank_of, bound.arguments)
            self._unknown = module, path, bound
            raise _Stop
        check_counts(bound.arguments["attention_mask"])
        with suppress(_Stop), _FirstProduct() as product:
            type(module).forward(module, *args, **kwargs)
        leaves: list[Any] = [None] * learnt.results.num_leaves
        leaves[learnt.place] = ops.top_keys(product.scores, learnt.spec.dumps())
        return tree_unflatten(leaves, learnt.results)


class _Observed(NamedTuple):
    scores: Tensor
    ranks: Tensor
    """What the indexer gave its top-k function."""
    budget: int
    results: Any


class _Trial:
    """Runs a copy of the indexer that has random weights, on random inputs."""

    def __init__(self, module: nn.Module, top_k: str, blanks: inspect.BoundArguments) -> None:
        self.generator, self.top_k, self.blanks = torch.Generator().manual_seed(0), top_k, blanks
        tensors = {id(x): self._like(x) for x in (*module.parameters(), *module.buffers())}
        self.module = copy.deepcopy(module, {id(module.forward): None, **tensors})

    def learn(self) -> _Learnt:
        first = self._run(_FIRST_TRIAL)
        leaves, results = tree_flatten(first.results)
        place = max(range(len(leaves)), key=lambda at: 0 if leaves[at] is None else leaves[at].shape[-1])
        page = leaves[place].shape[-1] // min(first.budget, first.ranks.shape[-1])
        if (longest := (first.budget + 2) * page + 3) > LONGEST_TRIAL:
            raise ValueError(f"it keeps more than the {LONGEST_TRIAL:,} tokens on which it can be checked")
        last = self._run(longest)
        if not (local := int(last.ranks[..., -1, :].isposinf().sum(-1).max())):
            raise ValueError("a query need not see its own block")
        spec = ChoiceSpec(page, first.budget - 1, last=local - 1, by_best_token=True)
        for run in (first, last, self._run(3 * page)):
            if not are_the_same_keys(tree_flatten(run.results)[0][place], choosing.top_keys(run.scores, spec.dumps())):
                raise ValueError(f"it takes other keys among {run.scores.shape[-1]:,}")
        return _Learnt(spec, results, place, longest)

    def _like(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return torch.zeros_like(x, device="cpu") if x.is_meta else x.cpu()
        return torch.randn(x.shape, generator=self.generator, device="cpu").to(x.dtype)

    @torch.no_grad()
    def _run(self, length: int) -> _Observed:
        def draw(blank: Blank) -> Tensor:
            return drawn(blank, length, None, self.generator).to(blank.dtype)

        arguments = tree_map_only(Blank, draw, self.blanks.arguments) | {"attention_mask": counts_of(length)}
        bound = inspect.BoundArguments(self.blanks.signature, arguments)
        home, thread, calls = _globals(type(self.module)), threading.get_ident(), list[Any]()
        own = home[self.top_k]

        def noting(scores: Tensor, budget: int, *args: Any, **kwargs: Any) -> Any:
            calls.extend([(scores, budget)] * (threading.get_ident() == thread))
            return own(scores, budget, *args, **kwargs)

        with mock.patch.dict(home, {self.top_k: noting}), _FirstProduct(length) as product:
            results = type(self.module).forward(self.module, *bound.args[1:], **bound.kwargs)
        if product.scores is None or len(calls) != 1:
            raise ValueError("it does not take the top keys of one product of queries and keys")
        ((ranks, budget),) = calls
        return _Observed(product.scores, ranks, budget, results)


def _globals(kind: type[nn.Module]) -> dict[str, Any]:
    return getattr(inspect.unwrap(kind.forward), "__globals__", {})


def _top_k_in(kind: type[nn.Module]) -> str | None:
    """The name of the top-k function that the class's `forward` calls itself."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    names = code.co_names if code and "attention_mask" in code.co_varnames else ()
    return next((name for name in names if _is_top_k(_globals(kind).get(name))), None)


def _kind(module: nn.Module) -> tuple[Any, ...]:
    """Equal for indexers that differ in their weights and their layer alone."""
    settings = vars(module).items()
    return type(module), *(
        (name, x) for name, x in settings if isinstance(x, int | float | str) and name != "layer_idx"
    )
