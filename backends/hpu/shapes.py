"""Brings every step to one of a few shapes, since Gaudi compiles each shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.hpu.compiling import Compiled
from attnrewrite.tracing_lock import TRACING

_NARROWEST_CHUNK = 64


def padded_width(width: int, chunk: int) -> int:
    return 1 if width == 1 else min(max(_NARROWEST_CHUNK, 1 << (width - 1).bit_length()), chunk)


@dataclass
class StaticShapes:
    run: Compiled

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        with TRACING:  # Any step may be compiled by Dynamo.
            batch = len(step.starts)
            kept = len(keep)
            padding = max((batch if kept <= batch else batch * step.width) - kept, 0)
            keep = torch.cat([keep, keep.new_zeros(padding)]) if padding else keep
            # Copies have one layout, so strides are no reason to compile again.
            inputs = [x.clone(memory_format=torch.contiguous_format) for x in (tokens, positions, keep, step.extents)]
            logits = self.run(inputs, stores, step.width, step.bucket)
            return logits[:, :kept] if padding else logits
