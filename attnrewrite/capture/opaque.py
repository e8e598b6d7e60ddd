"""Modules that stay plain calls in the graph: quantised layers, and token-wise code that cannot be traced."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from attnrewrite.capture.twin import make_twin, plain_logits
from attnrewrite.ir.program import Program

_TRIAL_LENGTHS = (7, 11)
_LONG_TRIAL_REPEATS = 300
"""Makes over 2,000 tokens, enough to overflow an expert with a fixed capacity."""


class NotTokenwise(Exception):
    pass


def quantised_modules(model: nn.Module) -> set[str]:
    """Leaves whose weights are packed or of a special type. Tracing them would dequantise the weights in the graph."""

    def is_packed(weight: Tensor) -> bool:
        return type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.dtype.itemsize == 1

    leaves = ((path, module) for path, module in model.named_modules() if not any(module.children()))
    return {path for path, module in leaves if any(map(is_packed, module.parameters()))}


@torch.library.custom_op("attnrewrite::opaque", mutates_args=())
def _marker(inputs: list[Tensor], blanks: list[Tensor], path: str) -> list[Tensor]:
    raise AssertionError("the marker of an opaque call never outlives capture")


_marker.register_fake(lambda inputs, blanks, path: [torch.empty_like(blank) for blank in blanks])


@dataclass(frozen=True)
class _Tree:
    """Nested arguments or results, with their tensors taken out."""

    structure: pytree.TreeSpec
    leaves: tuple[Any, ...]

    @staticmethod
    def split(tree: Any) -> tuple["_Tree", list[Tensor]]:
        leaves, structure = pytree.tree_flatten(tree)
        blanks = tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        return _Tree(structure, blanks), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def join(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        return pytree.tree_unflatten(
            [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves], self.structure
        )


class OpaqueCall(nn.Module):
    """Calls a module with a flat list of tensors."""

    def __init__(self, module: nn.Module, arguments: _Tree) -> None:
        super().__init__()
        self.module, self.arguments = module, arguments

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.arguments.join([tensor.contiguous() for tensor in tensors])
        return _Tree.split(self.module(*args, **kwargs))[1]


@dataclass(frozen=True)
class _Trial:
    arguments: _Tree
    inputs: list[Tensor]
    results: _Tree
    outputs: list[Tensor]


class Stub(nn.Module):
    """Takes a module's place during tracing, with the output shapes that two trial runs showed."""

    def __init__(self, module: nn.Module, path: str, short: _Trial, long: _Trial) -> None:
        super().__init__()
        self.path, self.results = path, short.results
        self.input_axes = [_token_axis(a, b) for a, b in zip(short.inputs, long.inputs, strict=True)]
        self.output_axes = [_token_axis(a, b) for a, b in zip(short.outputs, long.outputs, strict=True)]
        self.outputs = [(tuple(output.shape), output.dtype) for output in short.outputs]
        if (
            short.arguments != long.arguments
            or None in self.output_axes
            or not self.input_axes
            or self.input_axes[0] is None
        ):
            raise NotTokenwise
        self.__dict__["call"] = OpaqueCall(module, short.arguments)  # Not a submodule: export must not see its weights.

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

    def check_tokenwise(self, trial: _Trial) -> None:
        """Each token must get the same result alone, in another order and in a long sequence."""
        length = _TRIAL_LENGTHS[0]
        tokens = torch.arange(length, device=trial.inputs[0].device)
        for chosen in (*tokens.split(1), tokens.flip(0), tokens.repeat(_LONG_TRIAL_REPEATS)):
            pairs = zip(trial.inputs, self.input_axes, strict=True)
            outputs = self.call([x if axis is None else x.index_select(axis, chosen) for x, axis in pairs])
            for got, whole, axis in zip(outputs, trial.outputs, self.output_axes, strict=True):
                assert axis is not None
                expected = whole.index_select(axis, chosen).float()
                tolerance = 1e-4 if whole.dtype.itemsize >= 4 else 5e-2
                if got.shape != expected.shape or not (got - expected).norm() <= tolerance * expected.norm():
                    raise NotTokenwise


def _token_axis(short: Tensor, long: Tensor) -> int | None:
    if short.dim() != long.dim():
        raise NotTokenwise
    changed = [
        (axis, sizes) for axis, sizes in enumerate(zip(short.shape, long.shape, strict=True)) if len(set(sizes)) > 1
    ]
    if changed and [sizes for _, sizes in changed] != [_TRIAL_LENGTHS]:
        raise NotTokenwise
    return changed[0][0] if changed else None


@torch.no_grad()
def make_stubs(model: nn.Module, paths: Collection[str], device: torch.device) -> dict[str, Stub]:
    """A stub for each module that runs. Raises NotTokenwise unless they all treat each token by itself."""
    if not paths:
        return {}
    quantised = quantised_modules(model)
    twin = make_twin(model, shared=[model.get_submodule(path) for path in quantised])
    trials: dict[str, list[_Trial]] = {path: [] for path in paths}

    def recorder(path: str) -> Any:
        return lambda _, args, kwargs, result: trials[path].append(
            _Trial(*_Tree.split((args, kwargs)), *_Tree.split(result))
        )

    hooks = [twin.get_submodule(path).register_forward_hook(recorder(path), with_kwargs=True) for path in paths]
    try:
        for length in _TRIAL_LENGTHS:
            plain_logits(twin, torch.arange(3, 3 + length, device=device)[None])
    finally:
        for hook in hooks:
            hook.remove()

    stubs, checked = {}, set()
    for path, runs in trials.items():
        if runs:
            module = twin.get_submodule(path)
            stubs[path] = Stub(module, path, runs[0], runs[len(runs) // 2])
            # Quantised layers come by the hundred and share their code, so one of each type is tried.
            if path not in quantised or type(module) not in checked:
                stubs[path].check_tokenwise(runs[0])
                checked.add(type(module))
    return stubs


def bind_calls(program: Program, stubs: dict[str, Stub]) -> None:
    """Turn the markers that stubs left in the graph into calls of the real modules."""
    graph = program.graph
    for marker in program.calls(torch.ops.attnrewrite.opaque.default):
        inputs, _, path = marker.args
        name = f"opaque.{str(path).replace('.', '_')}"
        program.attributes[name] = stubs[str(path)].call
        with graph.inserting_before(marker):
            call = graph.create_node("call_module", name, (inputs,))
        call.meta.update(marker.meta)
        marker.replace_all_uses_with(call)
        graph.erase_node(marker)
