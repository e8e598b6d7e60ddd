"""Modules that stay plain calls in the graph: quantised layers, and token-wise code that cannot be traced."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.capture.shallow_copy import device_of, plain_logits, quantised_modules
from attnrewrite.capture.token_guard import NotTokenwise, TokenGuard
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.program import TRIAL_LENGTH, Program
from attnrewrite.support.torch_private import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

_TRIAL_LENGTHS = (7, 11)
_NOT_AN_ENTRY_EACH = "does not take and give one entry for each token"


@torch.library.custom_op("attnrewrite::opaque", mutates_args=())
def _marker(inputs: list[Tensor], blanks: list[Tensor], path: str) -> list[Tensor]:
    raise AssertionError("the marker of an opaque call never outlives capture")


_marker.register_fake(lambda inputs, blanks, path: [torch.empty_like(blank) for blank in blanks])


@dataclass(frozen=True)
class _Tree:
    """Nested arguments or results, with their tensors taken out."""

    structure: TreeSpec
    leaves: tuple[Any, ...]

    @staticmethod
    def split(tree: Any) -> tuple["_Tree", list[Tensor]]:
        leaves, structure = tree_flatten(tree)
        blanks = tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        return _Tree(structure, blanks), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def join(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if leaf is Tensor else leaf for leaf in self.leaves], self.structure)


class OpaqueCall(nn.Module):
    """Calls a module with a flat list of tensors."""

    def __init__(self, module: nn.Module, path: str, arguments: _Tree) -> None:
        super().__init__()
        self.module, self.path, self.arguments = module, path, arguments
        self.guard: TokenGuard | None = None

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        try:
            return (self.guard or self.run)(tensors)
        except NotTokenwise as error:
            raise UnsupportedModel(
                f"on this input {self.path} {error}, which its trials did not show. "
                "A cache cannot serve this model for such input."
            ) from None

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.arguments.join([tensor.contiguous() for tensor in tensors])
        return _Tree.split(self.module(*args, **kwargs))[1]


@dataclass(frozen=True)
class _Probe:
    arguments: _Tree
    inputs: list[Tensor]
    results: _Tree
    outputs: list[Tensor]


class Stub(nn.Module):
    """Takes a module's place during tracing, with the output shapes that two trial runs showed."""

    def __init__(self, module: nn.Module, path: str, short: _Probe, long: _Probe) -> None:
        super().__init__()
        self.path, self.results = path, short.results
        self.input_axes = [_token_axis(a, b) for a, b in zip(short.inputs, long.inputs, strict=True)]
        self.output_axes = [_token_axis(a, b) for a, b in zip(short.outputs, long.outputs, strict=True)]
        self.outputs = [(tuple(output.shape), output.dtype) for output in short.outputs]
        if None in self.output_axes or not self.input_axes or self.input_axes[0] is None:
            raise NotTokenwise(_NOT_AN_ENTRY_EACH)
        self.__dict__["call"] = OpaqueCall(module, path, short.arguments)  # Not a submodule: export must not see it.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["call"].module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = _Tree.split((args, kwargs))[1]
        length = inputs[0].shape[self.input_axes[0]]  # type: ignore[index]
        blanks = [
            inputs[0].new_empty([length if at == axis else size for at, size in enumerate(shape)], dtype=dtype)
            for (shape, dtype), axis in zip(self.outputs, self.output_axes, strict=True)
        ]
        return self.results.join(_marker(inputs, blanks, self.path))


def _token_axis(short: Tensor, long: Tensor) -> int | None:
    changed = {axis: (a, b) for axis, (a, b) in enumerate(zip(short.shape, long.shape, strict=False)) if a != b}
    if short.dim() != long.dim() or list(changed.values()) not in ([], [_TRIAL_LENGTHS]):
        raise NotTokenwise(_NOT_AN_ENTRY_EACH)
    return next(iter(changed), None)


def make_stubs(model: nn.Module, paths: Collection[str], trial_length: int) -> dict[str, Stub]:
    """A stub for each module that runs. Raises NotTokenwise unless they all treat each token by itself."""
    if not paths:
        return {}
    quantised, stubs, checked = quantised_modules(model), {}, set()
    ids = [torch.arange(3, 3 + length, device=device_of(model))[None] for length in _TRIAL_LENGTHS]
    with trial_copy(model) as clone:
        trials, vocabulary = _recorded_calls(clone, paths, ids)
        for path, runs in trials.items():
            module, short, long = clone.get_submodule(path), runs[: len(runs) // 2], runs[len(runs) // 2 :]
            stub = stubs[path] = Stub(module, path, short[0], long[0])
            if any(run.arguments != short[0].arguments for run in runs):
                raise NotTokenwise("is called with different plain arguments")
            guard = TokenGuard(module, stub.call.run, short[0].inputs, stub.input_axes, stub.output_axes)
            if path not in quantised:
                guard.try_thoroughly(long[0].inputs, ids[0], vocabulary)
                guard.try_plainly(trial_length)
                stub.call.guard = guard
            elif type(module) not in checked:  # Quantised layers come by the hundred and share their code.
                guard.try_plainly(TRIAL_LENGTH // 2, is_rough=True)
                checked.add(type(module))
    return stubs


def _recorded_calls(clone: nn.Module, paths: Collection[str], ids: list[Tensor]) -> tuple[dict[str, list[_Probe]], int]:
    """How the model calls each module on these inputs, and the size of its vocabulary."""
    trials: dict[str, list[_Probe]] = defaultdict(list)

    def record(path: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        # Copies, since the model may go on to write into them.
        given, returned = tree_map_only(Tensor, Tensor.clone, ((args, kwargs), result))
        trials[path].append(_Probe(*_Tree.split(given), *_Tree.split(returned)))

    with ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(
                clone.get_submodule(path).register_forward_hook(partial(record, path), with_kwargs=True)
            )
        logits = [plain_logits(clone, tokens) for tokens in ids]
    return trials, logits[0].shape[-1]


def bind_calls(program: Program, stubs: dict[str, Stub]) -> None:
    """Turn the markers that stubs left in the graph into calls of the real modules."""
    graph = program.graph
    for marker in program.calls(torch.ops.attnrewrite.opaque.default):
        inputs, _, path = marker.args
        name = f"opaque.{str(path).replace('.', '_')}"
        program.attributes[name] = stubs[str(path)].call
        if stubs[str(path)].call.guard:
            program.limit_to_trial(program.trial_length, f"the opaque module {path}")
        with graph.inserting_before(marker):
            call = graph.create_node("call_module", name, (inputs,))
        call.meta.update(marker.meta)
        marker.replace_all_uses_with(call)
        graph.erase_node(marker)
