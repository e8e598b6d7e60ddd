"""Eager mode: `hpu_backend` compiles the whole step, once for each shape."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.hpu.shapes import run_step


class Compiled:
    def __init__(self, graph: Callable[..., Tensor]) -> None:
        self.graph = graph
        self.steps: dict[Any, Callable[..., Tensor]] = {}

    def __call__(self, inputs: Sequence[Tensor], stores: Sequence[Tensor], width: int, bucket: int) -> Tensor:
        key = (bucket, *(x.shape for x in (*inputs, *stores)))
        if key not in self.steps:
            # Dynamo stops compiling a code object after a few shapes, so each shape gets its own.
            own = FunctionType(run_step.__code__.replace(), run_step.__globals__)
            self.steps[key] = torch.compile(own, backend="hpu_backend", dynamic=False)
        return self.steps[key](self.graph, inputs, stores, width, bucket)
