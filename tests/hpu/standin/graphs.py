"""HPU graphs and `hpu_backend`. A captured graph is a list of ops, bound to the memory it was recorded with."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo import register_backend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.hpu.standin.card import cards, require

_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _Result(NamedTuple):
    number: int


def _mapped(function, value):
    return [_mapped(function, item) for item in value] if type(value) in (list, tuple) else function(value)


def _tensors(value):
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _refuse_float64(tensors):
    require(all(x.dtype not in (torch.float64, torch.complex128) for x in tensors), "float64 on the device")


class _NoHostTraffic(TorchFunctionMode):
    """On the CPU these never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        host = (Tensor.tolist, Tensor.numpy, Tensor.cpu, torch.tensor)
        require(function not in host, f"{function.__name__} crosses to the host inside a graph")
        return function(*args, **kwargs or {})


class _Recording(TorchDispatchMode):
    def __init__(self, inputs=()):
        super().__init__()
        self.ops, self.recipe, self.results = [], [], list(inputs)
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.index.Tensor:
            require(all(x.dtype != torch.bool for x in _tensors(args[1])), "a boolean index waits for the host")
        else:
            require(not any(tag in op.tags for tag in _READS_VALUES), f"{op} waits for the host inside a graph")
        self.ops.append((op, _mapped(self.bound, args), {name: self.bound(value) for name, value in kwargs.items()}))
        self.recipe.append(str((op, _mapped(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, args))))
        result = op(*args, **kwargs)
        _refuse_float64(_tensors(args) + _tensors(result))
        for tensor in _tensors(result):
            self.numbers[id(tensor)] = len(self.results)
            self.results.append(tensor)
        return result

    def bound(self, value):
        if not isinstance(value, Tensor):
            return value
        # An alias keeps the memory, whatever becomes of the tensor.
        return _Result(self.numbers[id(value)]) if id(value) in self.numbers else value.data


def _run(ops, inputs, outputs):
    results = list(inputs)

    def value(bound):
        return results[bound.number] if isinstance(bound, _Result) else bound

    for op, args, kwargs in ops:
        results += _tensors(op(*_mapped(value, args), **{name: value(x) for name, x in kwargs.items()}))
    return [value(output) for output in outputs]


def _traced(card, function, args, kwargs):
    with _NoHostTraffic(), _Recording() as recording:
        output = function(*args, **kwargs)
    recipe = hash(tuple(recording.recipe))
    card.compilations += recipe not in card.recipes
    card.recipes.add(recipe)
    return recording, output


class _Graph:
    def __init__(self, card, function, args, kwargs):
        recording, self.output = _traced(card, function, args, kwargs)
        self.ops, self.inputs = recording.ops, _tensors(tree_leaves((args, kwargs)))
        self.outputs = [recording.bound(tensor) for tensor in _tensors(self.output)]

    def replay(self, args, kwargs):
        for captured, given in zip(self.inputs, _tensors(tree_leaves((args, kwargs))), strict=True):
            captured.copy_(given)
        for captured, computed in zip(_tensors(self.output), _run(self.ops, [], self.outputs), strict=True):
            captured.copy_(computed)
        return self.output


def _key(args, kwargs):
    leaves = tree_leaves((args, kwargs))
    layouts = ((x.shape, x.stride(), x.storage_offset()) if isinstance(x, Tensor) else x for x in leaves)
    return (torch.is_autocast_enabled("cpu"), *kwargs, *layouts)


def wrap_in_hpu_graph(card, module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    function, captured = module.forward, {}

    def forward(*args, bypass_hpu_graphs=False, **kwargs):
        key = None if bypass_hpu_graphs else _key(args, kwargs)
        if key in captured:
            card.replays += 1
            return captured[key].replay(args, kwargs)
        if bypass_hpu_graphs or len(captured) == max_graphs:
            return _traced(card, function, args, kwargs)[1]
        captured[key] = _Graph(card, function, args, kwargs)
        card.captures += 1
        return captured[key].output

    module.forward, module.clear_cache = forward, captured.clear
    return module


def compile_without_dynamo(function, *, backend, dynamic):
    """Stands for `torch.compile` where Dynamo's seconds for each shape would add up. `function` returns one tensor."""
    card, compiled = cards[-1], {}
    require(backend == "hpu_backend" and dynamic is False, "expected static shapes under hpu_backend")
    require(not card.lazy, "hpu_backend is for eager mode only")

    def run(*args):
        key, inputs = _key(args, {}), _tensors(tree_leaves(args))
        if key in compiled:
            return _run(compiled[key][0], inputs, compiled[key][1])[0]
        with _NoHostTraffic(), _Recording(inputs) as recording:
            output = function(*args)
        compiled[key] = recording.ops, [recording.bound(output)]
        card.compilations += 1
        return output

    return run


@register_backend
def hpu_backend(module, example_inputs):
    card = cards[-1]
    require(not card.lazy, "hpu_backend is for eager mode only")
    _refuse_float64(_tensors([node.meta.get("example_value") for node in module.graph.nodes]))
    card.compilations += 1
    return module.forward
