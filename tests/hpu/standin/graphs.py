"""`hpu_backend`: what a compiled step may do, and a quick substitute for Dynamo that records and replays ops."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo import register_backend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.hpu.standin.card import cards, require
from tests.hpu.standin.dtypes import check_dtypes

aten = torch.ops.aten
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


class _OnTheCard(TorchDispatchMode):
    """Refuses the ops that a compiled step cannot run, or would run at a great cost."""

    def __init__(self, inputs):
        super().__init__()
        self.inputs = inputs

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.index.Tensor:
            require(all(x.dtype != torch.bool for x in _tensors(args[1])), "a boolean index waits for the host")
        else:
            require(not any(tag in op.tags for tag in _READS_VALUES), f"{op} waits for the host inside a graph")
        if op.overloadpacket in (aten.index_put_, aten.index_copy_):
            written = args[0].untyped_storage().data_ptr()
            owners = [x for x in self.inputs if x.untyped_storage().data_ptr() == written]
            in_place = op.overloadpacket is aten.index_copy_ and any(x is args[0] for x in owners)
            require(in_place or not owners, f"{op} would copy the whole input: only index_copy_ on it stays in place")
        result = op(*args, **kwargs or {})
        _refuse_float64(_tensors(args) + _tensors(result))
        check_dtypes(op, args, result)
        return result


class _Recording(_OnTheCard):
    def __init__(self, inputs):
        super().__init__(inputs)
        self.ops, self.results = [], list(inputs)
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.ops.append(
            (op, _mapped(self.bound, args), {name: _mapped(self.bound, value) for name, value in kwargs.items()})
        )
        result = super().__torch_dispatch__(op, types, args, kwargs)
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
        results += _tensors(op(*_mapped(value, args), **{name: _mapped(value, x) for name, x in kwargs.items()}))
    return [value(output) for output in outputs]


def _key(args):
    layouts = ((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(args))
    return (torch.is_autocast_enabled("cpu"), *layouts)


def compile_without_dynamo(function, *, backend, dynamic):
    """Stands for `torch.compile` where Dynamo's seconds for each shape would add up. `function` returns tensors."""
    card, compiled = cards[-1], {}
    require(backend == "hpu_backend" and dynamic is False, "expected static shapes under hpu_backend")

    def run(*args):
        key, inputs = _key(args), _tensors(tree_leaves(args))
        if key in compiled:
            ops, outputs, structure = compiled[key]
            return tree_unflatten(_run(ops, inputs, outputs), structure)
        with _NoHostTraffic(), _Recording(inputs) as recording:
            output = function(*args)
        outputs, structure = tree_flatten(output)
        compiled[key] = recording.ops, list(map(recording.bound, outputs)), structure
        card.compilations += 1
        return output

    return run


@register_backend
def hpu_backend(module, example_inputs):
    cards[-1].compilations += 1

    def run(*args):
        with _OnTheCard(_tensors(args)):
            return module.forward(*args)

    return run
