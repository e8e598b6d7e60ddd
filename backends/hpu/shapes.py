"""Brings every step to one of a few shapes, since Gaudi compiles each shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.hpu.compiling import Compiled
from attnrewrite.backends.hpu.slots import Frame, flat, held_tokens, may_wrap, read, write
from attnrewrite.ir.specs import StoreSpec, ring_slots
from attnrewrite.tracing_lock import TRACING

_NARROWEST_CHUNK = 64


def padded_width(width: int, chunk: int) -> int:
    return 1 if width == 1 else min(max(_NARROWEST_CHUNK, 1 << (width - 1).bit_length()), chunk)


@dataclass
class StaticShapes:
    run: Compiled
    specs: Sequence[StoreSpec]
    """One for each tensor of each store."""

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        # One setting of autograd, whatever the caller's, so that it is no reason to compile again.
        # Any step may be compiled by Dynamo, so each takes the lock.
        with TRACING, torch.inference_mode(False), torch.no_grad():
            batch = len(step.starts)
            kept = len(keep)
            padding = 0 if kept == batch else max(batch * step.width - kept, 0)
            keep = torch.cat([keep, keep.new_zeros(padding)]) if padding else keep
            # Copies have one layout, so strides are no reason to compile again.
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
                write(spec, flat(store), read(spec, copy, frame.tokens), frame)


def _regular(spec: StoreSpec, store: Tensor, step: Step) -> Tensor:
    """The runtime widens a ring to suit each call. The graph gets a copy whose size the width alone decides."""
    if step.width > 1 and may_wrap(spec, step.bucket):
        slots = ring_slots(spec.sinks, spec.reach - 1 + step.width)
    else:
        slots = min(store.shape[2], ring_slots(spec.sinks, spec.reach))
    if slots == store.shape[2]:
        return store
    return read(spec, store, held_tokens(spec, step.extents[0, :, None] - 1, slots))
