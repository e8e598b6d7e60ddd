"""Runs small parts of a graph on the CPU, to prove things about them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.ir.nodes import aten, dtype_of, is_tensor, shape_at, shape_of
from attnrewrite.ir.program import Program

HOST = torch.device("cpu")


class Evaluator:
    """Values of nodes for a sequence of `length` tokens, remembered. `given` cuts the graph at some nodes."""

    def __init__(self, program: Program, length: int, given: Mapping[Node, Any] | None = None) -> None:
        self.program = program
        self.length = length
        self.values: dict[Node, Any] = {program.length: length, **(given or {})}

    def __call__(self, node: Node) -> Any:
        if node not in self.values:
            with torch.no_grad():
                self.values[node] = self.compute(node)
        return self.values[node]

    def compute(self, node: Node) -> Any:
        if node.op == "get_attr":
            tensor = self.program.attributes[str(node.target)]
            return random_like(tensor, self.length) if tensor.is_meta else tensor.detach().cpu()
        return call_on_cpu(node, self)


def at_positions(program: Program, positions: Tensor, given: Mapping[Node, Any] | None = None) -> Evaluator:
    return Evaluator(program, len(positions), {program.input("positions"): positions, **(given or {})})


def call_on_cpu(node: Node, value_of_input: Callable[[Node], Any]) -> Any:
    assert callable(node.target), f"{node} has no value"
    args, kwargs = map_arg((node.args, node.kwargs), value_of_input)
    if node.target in (aten.mm.dtype, aten.addmm.dtype, aten.bmm.dtype):  # Only a card has these.
        operands = [x.to(dtype_of(node)) for x in args if isinstance(x, Tensor)]
        return node.target.overloadpacket(*operands, **{name: x for name, x in kwargs.items() if name != "out_dtype"})  # type: ignore[attr-defined]
    return node.target(*args, **({**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))


def call_on_numbers(node: Node, numbers: Mapping[Node, Any]) -> Any:
    """One element of a pointwise op's result, from one of each input."""

    def element(used: Node) -> Any:
        if not is_tensor(used):
            return numbers[used]
        # A tensor with no axes takes less part in choosing the result's dtype.
        return torch.from_numpy(np.full([1] if shape_of(used) else [], numbers[used])).to(dtype_of(used))

    return call_on_cpu(node, element).item()


def random_like(value: Tensor, length: int, seed: int = 0) -> Tensor:
    """Integers are 0 or 1, which nearly every op takes as an index. The global generator is left alone."""
    generator = torch.Generator().manual_seed(seed)
    shape = shape_at(value.shape, length)
    if value.dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=value.dtype)
    if value.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(value.dtype)
    return torch.randint(2, shape, generator=generator).to(value.dtype)


def last_holding(holds: Callable[[int], bool], first: int, last: int) -> int:
    """`last` if both ends hold. Otherwise the length just before one that fails, found by bisection."""
    if not holds(first):
        return first - 1
    return last if holds(last) else bisect_left(range(last), True, first + 1, key=lambda n: not holds(n)) - 1
