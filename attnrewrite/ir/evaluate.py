"""Runs small parts of a graph on the CPU, to prove things about them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.ir.nodes import aten, dtype_of, shape_at
from attnrewrite.ir.program import Program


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
        return call_on_cpu(node, map_arg(node.args, self), map_arg(node.kwargs, self))


def at_positions(program: Program, positions: Tensor, given: Mapping[Node, Any] | None = None) -> Evaluator:
    return Evaluator(program, len(positions), {program.input("positions"): positions, **(given or {})})


def call_on_cpu(node: Node, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    assert callable(node.target), f"{node} has no value"
    if node.target in (aten.mm.dtype, aten.addmm.dtype, aten.bmm.dtype):  # Only a card has these.
        operands = [x.to(dtype_of(node)) for x in args if isinstance(x, Tensor)]
        return node.target.overloadpacket(*operands, **{name: x for name, x in kwargs.items() if name != "out_dtype"})  # type: ignore[attr-defined]
    return node.target(*args, **({**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))


def random_like(value: Tensor, length: int, seed: int = 0) -> Tensor:
    """Integers are 0 or 1, which nearly every op takes as an index. The global generator is left alone."""
    generator = torch.Generator().manual_seed(seed)
    shape = shape_at(value.shape, length)
    if value.dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=value.dtype)
    if value.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(value.dtype)
    return torch.randint(2, shape, generator=generator).to(value.dtype)


def last_holding(holds: Callable[[int], bool], lengths: Iterable[int]) -> int | None:
    """The length just before the first that fails, bisecting between the `lengths` tried; None if none fails."""
    good = None
    for bad in sorted(set(lengths)):
        if not holds(bad):
            good = bad - 1 if good is None else good
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if holds(middle) else (good, middle)
            return good
        good = bad
    return None
