"""Brings every step to one of a few shapes, since Gaudi compiles each shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.hpu.paged import blocks_of
from attnrewrite.backends.hpu.slots import Placement, flat
from attnrewrite.ir.specs import StoreSpec
from attnrewrite.support.tracing_lock import TRACING

_NARROWEST_CHUNK = 64


def padded_width(width: int, chunk: int) -> int:
    return 1 if width == 1 else min(max(_NARROWEST_CHUNK, 1 << (width - 1).bit_length()), chunk)


@dataclass
class StaticShapes:
    graph: Callable[..., Tensor]
    kinds: Sequence[StoreSpec] = ()
    """If given, the stores are a pool's, and these are their kinds in the order of `Placement.blocks`."""

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        with TRACING:  # Any step may be compiled by Dynamo.
            batch = len(step.starts)
            kept = len(keep)
            padding = max((batch if kept <= batch else batch * step.width) - kept, 0)
            keep = torch.cat([keep, keep.new_zeros(padding)]) if padding else keep
            # Copies have one layout, so strides are no reason to compile again.
            given = tokens, positions, keep, step.extents
            *inputs, extents = [x.clone(memory_format=torch.contiguous_format) for x in given]
            blocks = tuple(blocks_of(step.tables[kind]) for kind in self.kinds)
            placement = Placement(extents, step.width, 0 if blocks else step.bucket, blocks)
            logits = self.graph(*inputs, placement, *map(flat, stores))
            return logits[:, :kept] if padding else logits
