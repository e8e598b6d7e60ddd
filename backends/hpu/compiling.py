"""Has `hpu_backend` compile a step by regions, once for each shape. Layers that are alike share their regions.

One kind of region appends to the cache and attends, one is a mixer, and the third does all that lies between those.
Only the first sees the cache, so a new bucket compiles nothing of the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from attnrewrite.backends.base import Shape, Step
from attnrewrite.backends.dense.frame import Frame
from attnrewrite.backends.hpu.frame import Placement, page_lists
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.support.devices import to_device
from attnrewrite.support.torch_private import TRACING


@dataclass
class StaticShapes:
    """Runs a padded step on the graph of regions."""

    graph: Callable[..., Tensor]
    stores: int
    """How many of the tensors are stores, and not states."""
    by_page: bool = False

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *tensors: Tensor) -> Tensor:
        with TRACING:  # Any step may be compiled by Dynamo.
            batch = len(step.starts)
            kept = len(keep)
            padding = max((batch if kept <= batch else batch * step.width) - kept, 0)
            keep = torch.cat([keep, keep.new_zeros(padding)]) if padding else keep
            # Copies have one layout, so strides are no reason to compile again.
            given = tokens, positions, keep, step.extents[:2]
            *inputs, extents = [x.clone(memory_format=torch.contiguous_format) for x in given]
            lists = page_lists(step) if self.by_page else {}
            placement = Placement(extents, step.width, 0 if lists else step.bucket, lists, step.replays)
            flat = [store.view(-1, store.shape[3]) for store in tensors[: self.stores]]
            logits = self.graph(*inputs, placement, *flat, *tensors[self.stores :])
            return logits[:, :kept] if padding else logits


class HpuRegion:
    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.function = function
        nodes = {place: x for place, x in enumerate(inputs) if isinstance(x, Node)}
        self.computed = [place for place, node in nodes.items() if node.op.startswith("call")]
        self.names = {node.target for node in nodes.values() if node.op == "placeholder"}
        self.compiled: dict[Any, Callable[..., Any]] = {}

    def run(self, *given: Any) -> Any:
        inputs: list[Any] = [x._replace(replays=None) if isinstance(x, Placement) else x for x in given]
        for place in self.computed:  # With one layout, strides are no reason to compile again.
            inputs[place] = inputs[place].contiguous().view(-1).view(inputs[place].shape)
        key = tuple(x.shapes if isinstance(x, Placement) else getattr(x, "shape", x) for x in inputs)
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


def _run_region(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    return function(*[x.frame() if isinstance(x, Placement) else x for x in inputs])


class MixerRegion(nn.Module):
    """A module, since those stay out of the other regions. So a crop can run it again, with no new compilation."""

    def __init__(self, mixer: Callable[..., tuple[Tensor, Tensor]], operands: Sequence[Any]) -> None:
        def in_place(frame: Frame, state: Tensor, *operands: Any) -> Tensor:
            out, after = mixer(frame, state, *operands)
            state.copy_(after)
            return out

        super().__init__()
        self.region = HpuRegion(in_place, [None, None, *operands])

    def forward(self, placement: Placement, state: Tensor, *operands: Any) -> Any:
        def replay(rows: StateRows, into: Tensor) -> None:
            with TRACING:
                self.region.run(Placement(to_device([rows.starts, rows.counts], rows.device), width), into, *operands)

        width = placement.width
        if placement.replays is not None:
            placement.replays[id(state)] = replay
        return self.region.run(Placement(placement.extents, width), state, *operands)
