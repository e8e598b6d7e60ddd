"""Brings every step to one of a few shapes, since Gaudi compiles each shape."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.hpu.slots import Frame, held_tokens, may_wrap, read, write
from attnrewrite.ir.specs import StoreSpec, ring_slots

_NARROWEST_CHUNK = 64

Mode = Callable[[Sequence[Tensor], Sequence[Tensor], int, int], Tensor]
"""Logits from the inputs (tokens, positions, keep, extents), the stores, the width and the bucket."""


def padded_width(width: int, chunk: int) -> int:
    return 1 if width == 1 else min(max(_NARROWEST_CHUNK, 1 << (width - 1).bit_length()), chunk)


def run_step(
    graph: Callable[..., Tensor], inputs: Sequence[Tensor], stores: Sequence[Tensor], width: int, bucket: int
) -> Tensor:
    tokens, positions, keep, extents = inputs
    return graph(tokens, positions, keep, Frame(extents, width, bucket), *stores)


@dataclass
class StaticShapes:
    run: Mode
    specs: Sequence[StoreSpec]
    """One for each tensor of each store."""
    lock: AbstractContextManager[Any]

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        # One setting of autograd, whatever the caller's, so that it is no reason to compile again.
        with self.lock, torch.inference_mode(False), torch.no_grad():
            batch, kept = len(step.starts), len(keep)
            padding = 0 if kept == batch else max(batch * step.width - kept, 0)
            keep = torch.cat([keep, keep.new_zeros(padding)]) if padding else keep
            # Copies have one layout, and a later replay may overwrite them.
            inputs = [x.clone(memory_format=torch.contiguous_format) for x in (tokens, positions, keep, step.extents)]
            regular = [_regular(spec, store, step) for spec, store in zip(self.specs, stores, strict=True)]
            logits = self.run(inputs, regular, step.width, step.bucket)
            self._write_back(regular, stores, step)
            return logits[:, :kept] if padding else logits

    def _write_back(self, regular: Sequence[Tensor], stores: Sequence[Tensor], step: Step) -> None:
        copies = [found for found in zip(self.specs, regular, stores, strict=True) if found[1] is not found[2]]
        if copies:
            frame = Frame(step.extents, step.width, step.bucket)
            for spec, copy, store in copies:
                write(spec, store, read(spec, copy, frame.tokens), frame)


def _regular(spec: StoreSpec, store: Tensor, step: Step) -> Tensor:
    """The runtime widens a ring to suit each call. The graph gets a copy whose size the width alone decides."""
    if step.width > 1 and may_wrap(spec, step.bucket):
        slots = ring_slots(spec.sinks, spec.reach - 1 + step.width)
    else:
        slots = min(store.shape[2], ring_slots(spec.sinks, spec.reach))
    if slots == store.shape[2]:
        return store
    return read(spec, store, held_tokens(spec, step.extents[0, :, None] - 1, slots)).contiguous()
