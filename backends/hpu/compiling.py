"""Has `hpu_backend` compile the whole step, once for each shape."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.hpu.slots import Frame, flat


class Compiled:
    def __init__(self, graph: Callable[..., Tensor]) -> None:
        self.graph = graph
        self.steps: dict[Any, Callable[..., Tensor]] = {}

    def __call__(self, inputs: Sequence[Tensor], stores: Sequence[Tensor], width: int, bucket: int) -> Tensor:
        """Logits from the inputs, which are the tokens, their positions, the indices to keep and the extents."""
        key = (bucket, *(x.shape for x in (*inputs, *stores)))
        if key not in self.steps:
            # Dynamo stops compiling a code object after a few shapes, so each shape gets its own.
            own = FunctionType(_run_step.__code__.replace(), _run_step.__globals__)
            self.steps[key] = torch.compile(own, backend="hpu_backend", dynamic=False)
        # `hpu_backend` writes in place only into an input itself. A write through a view would copy the whole store.
        memory = [flat(store) for store in stores]
        return self.steps[key](self.graph, inputs, memory, [tuple(store.shape) for store in stores], width, bucket)


def _run_step(
    graph: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    memory: Sequence[Tensor],
    shapes: Sequence[tuple[int, ...]],
    width: int,
    bucket: int,
) -> Tensor:
    tokens, positions, keep, extents = inputs
    stores = [tensor.view(shape) for tensor, shape in zip(memory, shapes, strict=True)]
    return graph(tokens, positions, keep, Frame(extents, width, bucket, memory), *stores)
