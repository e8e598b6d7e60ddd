"""Compiles one region of a fused graph. On a CPU its code is kept on disk, so a later start does not trace it."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from attnrewrite.backends.kernels import listener, load_kernels
from attnrewrite.backends.toolchain import toolchain
from attnrewrite.ir.nodes import shape_of, size_at, token_axes
from attnrewrite.support.disk_cache import Entry
from attnrewrite.support.torch_private import (
    TRACING,
    assumptions_about,
    fake_examples,
    generating_cpp,
    inductor_compile,
    meet_assumptions,
    run_generated,
    trace_to_aten,
)

# Keeps the model's own roundings in half precision, which Inductor would otherwise skip.
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "size_asserts": False, "alignment_asserts": False}
_ONE_TOKEN_OPTIONS = _OPTIONS | {"cpp.min_chunk_size": 4096}
_KEYED_LIBRARIES = ("aten", "prims", "attnrewrite", "attnrewrite_cpu")


class Compiled(NamedTuple):
    call: Callable[[list[Any]], Any]
    """Takes the sizes that are symbols, and then the tensors."""
    symbols: list[int]
    """Which of the token axes' sizes are symbols. A size of 1 never is."""
    assumptions: str
    """For which sizes of the token axes the code is right."""


class CompiledRegion:
    """Compiled on first use: once for a single token, where overheads count, and once for any number of them.

    It goes straight to Inductor, since Dynamo's guards would cost more than the rest of a small layer's overhead.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Node]) -> None:
        self.module = module
        self.computed = [place for place, node in enumerate(inputs) if node.op != "get_attr"]
        self.moving = [(place, axis) for place in self.computed for axis in token_axes(shape_of(inputs[place]))]
        """Each token axis, after its input's place."""
        self.for_one_token = tuple(size_at(shape_of(inputs[place])[axis], 1) for place, axis in self.moving)
        self.shapes = [shape_of(node) for node in inputs]
        self.compiled: list[Compiled] = []
        self.by_sizes: dict[tuple[int, ...], tuple[Callable[[list[Any]], Any], list[int]]] = {}

    def run(self, *given: Tensor) -> Any:
        inputs = list(given)
        for place in self.computed:
            inputs[place] = inputs[place].contiguous()
        sizes = tuple([inputs[place].shape[axis] for place, axis in self.moving])
        if 0 in sizes:  # No logits are wanted, so there is next to nothing to do.
            return self.module.forward(*inputs)
        if (found := self.by_sizes.get(sizes)) is None:
            with TRACING:
                compiled = self._compiled_for(inputs, sizes)
            found = self.by_sizes[sizes] = compiled.call, [sizes[index] for index in compiled.symbols]
        return found[0](found[1] + inputs)

    def _compiled_for(self, inputs: list[Tensor], sizes: tuple[int, ...]) -> Compiled:
        for compiled in self.compiled:
            if meet_assumptions(compiled.assumptions, sizes):
                return compiled
        entry = self._entry(inputs, sizes)
        if entry and (content := entry.read()):
            source, symbols, assumptions = json.loads(content)
            if meet_assumptions(assumptions, sizes):
                self.compiled.append(Compiled(run_generated(source, load_kernels), symbols, assumptions))
                return self.compiled[-1]
        self.compiled.append(self._compile(inputs, sizes == self.for_one_token, entry))
        return self.compiled[-1]

    def _entry(self, inputs: list[Tensor], sizes: tuple[int, ...]) -> Entry | None:
        libraries = (getattr(node.target, "namespace", "aten") for node in self.module.graph.nodes)
        if not all(x.is_cpu for x in inputs) or not set(libraries) <= set(_KEYED_LIBRARIES):
            return None
        layouts = [(str(x.dtype), at in self.computed or x.stride()) for at, x in enumerate(inputs)]
        kind = sizes == self.for_one_token, [size == 1 for size in sizes], torch.get_num_threads()
        return Entry("region", toolchain(), self.module.code, self.shapes, layouts, kind)

    def _compile(self, inputs: list[Tensor], single: bool, entry: Entry | None) -> Compiled:
        with torch.inference_mode(False), torch.no_grad():
            # An axis of size 1 may have any stride and still be contiguous, so the examples get the plain ones.
            examples = [x.new_empty(x.shape) if at in self.computed else _plain(x) for at, x in enumerate(inputs)]
            fakes = fake_examples(examples, [] if single else self.moving)
            sizes = [fakes[place].shape[axis] for place, axis in self.moving]
            symbols = [index for index, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
            # Inductor's cache remembers what it assumed of a symbol only if the symbol is an input.
            arguments = [*(sizes[index] for index in symbols), *fakes]
            traced = trace_to_aten(lambda *values: self.module.forward(*values[len(symbols) :]), arguments)
            with generating_cpp(load_kernels) if inputs[0].is_cpu else nullcontext():
                function, source = inductor_compile(traced, arguments, _ONE_TOKEN_OPTIONS if single else _OPTIONS)
        assumptions = assumptions_about(sizes)
        if entry is None or source is None:
            return Compiled(partial(_call_wrapped, function), symbols, assumptions)
        call = run_generated(source, load_kernels)
        entry.write(json.dumps([source, symbols, assumptions]).encode())
        return Compiled(call, symbols, assumptions)


def _call_wrapped(function: Callable[..., Any], arguments: list[Any]) -> Any:
    if listen := listener.get():
        listen(None, ())
    return function(*arguments)


def _plain(weight: Tensor) -> Tensor:
    """An inference tensor cannot be traced."""
    if not weight.is_inference():
        return weight.detach()
    return torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
