"""Has `hpu_backend` compile a step by regions, once for each shape. Layers that are alike share their regions.

One kind of region appends to the cache and attends, and the other does all that lies between two attentions. Only the
first sees the cache, so a new bucket compiles nothing of the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from attnrewrite.backends.base import Shape
from attnrewrite.backends.hpu.slots import Frame, Placement


class Region:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Node]) -> None:
        self.function = module.forward
        self.computed = [place for place, node in enumerate(inputs) if node.op.startswith("call")]
        self.names = {node.target for node in inputs if node.op == "placeholder"}
        self.compiled: dict[Any, Callable[..., Any]] = {}

    def run(self, *given: Any) -> Any:
        inputs = list(given)
        for place in self.computed:  # With one layout, strides are no reason to compile again.
            inputs[place] = inputs[place].contiguous().view(-1).view(inputs[place].shape)
        key = tuple(x.shapes if isinstance(x, Placement) else x.shape for x in inputs)
        if key not in self.compiled:
            # Dynamo stops compiling a code object after a few shapes, so each shape gets its own.
            own = FunctionType(_run_region.__code__.replace(), _run_region.__globals__)
            self.compiled[key] = torch.compile(own, backend="hpu_backend", dynamic=False)
        return self.compiled[key](self.function, inputs)

    def count(self, shapes: Iterable[Shape]) -> int:
        """How often it compiles for steps of these shapes, of which the wide ones keep few logits or all."""
        if "step" in self.names:
            return len(set(shapes))
        widths = {shape.width for shape in shapes}
        return len(widths) + len(widths - {1}) * ("keep" in self.names)


def _run_region(function: Callable[..., Any], inputs: Sequence[Tensor | Placement]) -> Any:
    return function(*[Frame(x) if isinstance(x, Placement) else x for x in inputs])
