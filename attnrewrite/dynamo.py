"""`torch.compile(model, backend="attnrewrite", options={"plan": plan})`, for forward calls without a cache.

Dynamo's graph is specialised to one call, so a window longer than that call cannot be read from it. It serves to learn
what the call takes and returns; the module that it came from goes through the usual capture, rules and passes.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from attnrewrite.compiler import compile
from attnrewrite.errors import Error, InputError, UnsupportedModel
from attnrewrite.model import CompiledModel
from attnrewrite.passes.pipeline import checked_passes
from attnrewrite.planning import Plan
from attnrewrite.runtime.watch import ModelChanged
from attnrewrite.torch_private import frame_being_compiled

_compiled: weakref.WeakValueDictionary[Any, CompiledModel] = weakref.WeakValueDictionary()
"""Dynamo calls us again for each new shape, and one compilation serves them all."""

_USE_COMPILE = "attnrewrite.compile(model, plan) has no such limit."


def backend(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Callable[..., Any]:
    try:
        return _Call(graph, inputs, dict(options or {}))
    except Error as error:
        # Raised here it would arrive wrapped in one of Dynamo's errors, or be suppressed.
        def refuse(*_: Any, error: Error = error) -> Any:
            raise error

        return refuse


class _Call:
    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> None:
        self.plan, self.rules = Plan.load(options.pop("plan", None)), tuple(options.pop("rules", ()))
        self.passes = checked_passes(options.pop("passes", ()))
        if options:
            raise InputError(
                f"the attnrewrite backend takes the options plan, rules and passes, not {', '.join(options)}"
            )
        self.model, given = _traced_call()
        self.fast: CompiledModel | None = None

        uses_cache = given.pop("use_cache", None)
        uses_cache = (
            getattr(getattr(self.model, "config", None), "use_cache", False) if uses_cache is None else uses_cache
        )
        if uses_cache or any(given.get(name) is not None for name in ("cache", "past_key_values")):
            raise InputError(
                f'under torch.compile(backend="attnrewrite"), pass use_cache=False and no cache. {_USE_COMPILE}'
            )
        if getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False):
            raise UnsupportedModel(f"Dynamo breaks this model's forward into several graphs. {_USE_COMPILE}")
        results: Any = graph.graph.output_node().args[0]
        self.ranks = [getattr(result.meta["example_value"], "ndim", None) for result in results]
        if sorted(self.ranks, key=str) != ([0, 3] if given.get("labels") is not None else [3]):
            raise UnsupportedModel(f"the call returns more than logits and a loss. {_USE_COMPILE}")

        given.pop("return_dict", None)
        self.fixed, self.places = given, {}
        for place, (node, example) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)):
            for name, value in given.items():
                if (value is example and isinstance(value, Tensor)) or (
                    isinstance(example, torch.SymInt) and node.name.endswith(f"_{name}_")
                ):
                    self.places[name] = place
        if missing := [name for name, value in given.items() if isinstance(value, Tensor) and name not in self.places]:
            raise UnsupportedModel(f"the model ignores {missing[0]}; leave it out of the call")

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        given = self.fixed | {name: inputs[place] for name, place in self.places.items()}
        result = self._run(given | {"use_cache": False})
        return tuple(result.logits if rank else result.loss for rank in self.ranks)

    def _run(self, given: dict[str, Any]) -> Any:
        key = (id(self.model), self.plan, tuple(map(id, (*self.rules, *self.passes))))
        self.fast = _compiled.get(key)  # The cache holds it weakly.
        if self.fast is not None:
            with suppress(ModelChanged):  # Under torch.compile, it is compiled again without being asked.
                return self.fast(**given)
        self.fast = _compiled[key] = compile(self.model, self.plan, rules=self.rules, passes=self.passes)
        return self.fast(**given)


def _traced_call() -> tuple[nn.Module, dict[str, Any]]:
    """The module whose call Dynamo is compiling, and that call's arguments by name."""
    code, names = frame_being_compiled()
    declared = inspect.getargs(code)
    # The frame is forward itself, or a wrapper that has the module among its arguments or in its closure.
    positional = [*(names[name] for name in declared.args), *names.get(declared.varargs or "", ())]
    owners = (getattr(value, "__self__", value) for value in (*positional, *names.values()))
    model = next((owner for owner in owners if isinstance(owner, nn.Module)), None)
    if model is None:
        raise UnsupportedModel("the attnrewrite backend compiles a whole model, as in torch.compile(model, ...)")
    parameters = list(inspect.signature(model.forward).parameters)
    given = dict(zip(parameters, (value for value in positional if value is not model), strict=False))
    given |= names.get(declared.varkw or "", {})
    if parameters[0] in given:
        given["input_ids"] = given.pop(parameters[0])
    return model, {name: value for name, value in given.items() if value is not None}
