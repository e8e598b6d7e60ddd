"""The backend for `torch.compile`, as in `model.compile(backend="attnrewrite", options={"plan": plan})`.

Dynamo's graph is specialised to one call, so a window longer than that call cannot be read from it. It serves only to
learn what the call returns; the module that it came from goes through the usual capture, rules and passes.

Dynamo cannot trace a call with our cache. So in a model that was compiled in place, the first call puts a function of
ours where torch's was, and later calls go straight there.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, fx, nn

from attnrewrite.cache.cache import Cache
from attnrewrite.compiler import compile
from attnrewrite.errors import Error, InputError, UnsupportedModel
from attnrewrite.hf.settings import NEEDS_INTERNALS
from attnrewrite.model import CompiledModel
from attnrewrite.passes.pipeline import checked_passes
from attnrewrite.plan.plan import Plan
from attnrewrite.runtime.watch import ModelChanged
from attnrewrite.support.torch_private import (
    CALLS_OF_A_MODULE,
    COMPILED_IN_PLACE,
    HOOK_TABLES,
    running_compiled_call,
    traced_value,
    tree_leaves,
    uncompiled,
)

_compiled: weakref.WeakValueDictionary[Any, CompiledModel] = weakref.WeakValueDictionary()
"""Dynamo calls us again for each new shape, and one compilation serves them all."""

_CACHE_NAMES = ("cache", "past_key_values")
_USE_COMPILE = "attnrewrite.compile(model, plan) has no such limit."


def backend(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Callable[..., Any]:
    try:
        return _DynamoGraph(graph, _Model(dict(options or {})))
    except Error as error:
        # Raised here it would arrive wrapped in one of Dynamo's errors, or be suppressed.
        def refuse(*_: Any, error: Error = error) -> Any:
            raise error

        return refuse


class _Model:
    """Runs a model under the backend's options."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.plan, self.rules = Plan.load(options.pop("plan", None)), tuple(options.pop("rules", ()))
        self.passes = checked_passes(options.pop("passes", ()))
        if options:
            raise InputError(
                f"the attnrewrite backend takes the options plan, rules and passes, not {', '.join(options)}"
            )
        self.fast: CompiledModel | None = None

    def run(self, model: nn.Module, given: dict[str, Any]) -> Any:
        key = (id(model), self.plan, tuple(map(id, (*self.rules, *self.passes))))
        if (fast := _compiled.get(key)) is not None:
            with suppress(ModelChanged):  # Under torch.compile, it is compiled again without being asked.
                return self._call(fast, given)
        fast = _compiled[key] = compile(model, self.plan, rules=self.rules, passes=self.passes)
        return self._call(fast, given)

    def _call(self, fast: CompiledModel, given: dict[str, Any]) -> Any:
        self.fast = fast  # `_compiled` holds it weakly.
        for cache in filter(lambda value: isinstance(value, transformers.Cache), map(given.get, _CACHE_NAMES)):
            _convert(cache, fast, len(given["input_ids" if "input_ids" in given else "inputs_embeds"]))
        return fast(**given)

    def take_the_place_of(self, model: nn.Module, attribute: str) -> None:
        @functools.wraps(getattr(model, attribute))
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.run(model, _by_name(model, args, kwargs))

        setattr(model, attribute, forward)


def _convert(cache: Any, fast: CompiledModel, rows: int) -> None:
    """The caller expects its own object to be filled, so that object becomes one of our caches."""
    held = (getattr(x, "stands_for", None) for layer in cache.layers for x in tree_leaves(vars(layer)))
    ours = next(filter(None, held), None)
    if ours is None and cache.get_seq_length():
        raise InputError(f"this {type(cache).__name__} was not filled under the plan. Begin with an empty one.")
    source = ours.fork() if ours else fast.new_cache(rows)
    vars(cache).update(vars(source))
    vars(source).clear()  # Otherwise, as it is dropped, it would offer its tensors to the next cache.
    cache.__class__ = Cache


class _DynamoGraph:
    """Stands for Dynamo's graph of a forward call. Dynamo shares it among models of one class, so it knows no model."""

    def __init__(self, graph: fx.GraphModule, model: _Model) -> None:
        self.model = model
        self.is_broken = getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)
        results: Any = graph.graph.output_node().args[0]
        self.results = [result.meta["example_value"] for result in results]

    def __call__(self, *_: Any) -> tuple[Any, ...]:
        call = running_compiled_call()
        model = getattr(call.function, "__self__", None)
        if not isinstance(model, nn.Module) or call.function.__name__ not in CALLS_OF_A_MODULE:
            raise UnsupportedModel("the attnrewrite backend compiles a whole model, as in model.compile(...)")
        if any(vars(model)[table] for table in HOOK_TABLES):
            raise UnsupportedModel(f"under torch.compile, the top module's hooks would run twice. {_USE_COMPILE}")
        given = _by_name(model, call.args, call.kwargs)
        if refused := [name for name in NEEDS_INTERNALS if given.get(name)]:
            raise InputError(f"a compiled model does not take {refused[0]}: its graph maps tokens to logits")
        if self.is_broken or any(module is not model for module in call.modules):
            raise UnsupportedModel(f"Dynamo breaks this model's forward into several graphs. {_USE_COMPILE}")
        uses_cache = given.get("use_cache", getattr(getattr(model, "config", None), "use_cache", False))
        uses_cache = uses_cache or any(name in given for name in _CACHE_NAMES)
        attribute = next((x for x in COMPILED_IN_PLACE if uncompiled(vars(model).get(x)) == call.function), None)
        if uses_cache and not attribute:
            raise InputError(
                'torch.compile(model, backend="attnrewrite") takes no cache. Pass use_cache=False, or compile the '
                f'model in place with model.compile(backend="attnrewrite"). {_USE_COMPILE}'
            )
        if attribute and isinstance(model, transformers.PreTrainedModel):
            self.model.take_the_place_of(model, attribute)
        result = self.model.run(model, given | {"return_dict": True})
        wanted = {(3, result.logits.shape[-1]): result.logits} | ({(0,): result.loss} if "labels" in given else {})
        kinds = [(x.ndim, *x.shape[-1:]) if isinstance(x, Tensor) else None for x in self.results]
        if any(kinds.count(kind) != 1 for kind in wanted) or (len(kinds) > len(wanted) and not uses_cache):
            raise UnsupportedModel(f"the call returns more than logits and a loss. {_USE_COMPILE}")
        cache = next((result[name] for name in _CACHE_NAMES if name in result), None)
        pairs = zip(kinds, self.results, strict=True)
        return tuple(wanted[kind] if kind in wanted else _stand_in(example, cache) for kind, example in pairs)


def _stand_in(example: Any, cache: Cache | None) -> Any:
    """For what Dynamo goes on to put into a cache of transformers. NaN, so that nothing can read it unnoticed."""
    if not isinstance(example, Tensor):
        return traced_value(example)
    shape = [size if isinstance(size, int) else traced_value(size) for size in example.shape]
    blank = torch.full((), torch.nan, device=example.device).expand(shape)
    blank.stands_for = cache  # type: ignore[attr-defined]
    return blank


def _by_name(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(uncompiled(model.forward)).parameters)
    given = dict(zip(parameters, args, strict=False)) | kwargs
    if parameters[0] in given:
        given["input_ids"] = given.pop(parameters[0])
    return {name: value for name, value in given.items() if value is not None}
