"""Copies slots and states through a kernel. Unlike torch's own ops, it can follow a store that has moved."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.choosing.ranking import SlotCopier
from attnrewrite.backends.pages import Numbers
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.backends.triton.generate import load, render
from attnrewrite.backends.triton.moves import move_arguments
from attnrewrite.backends.triton.target import Target
from attnrewrite.ir.specs import Retention

_AS_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def _kernel() -> Any:
    return load(render("copy")).copy


class TritonCopier(SlotCopier):
    def __init__(self, target: Target) -> None:
        self.block = 2048 if target.runs_assembly else 2**16

    def take(self, step: Step, store: Tensor, slots: Tensor) -> Tensor:
        out = store.new_empty(1, store.shape[1], len(slots), store.shape[3])
        self.copy(step, store, slots, out, store.shape[1], takes=True)
        return out

    def put(self, step: Step, store: Tensor, slots: Tensor, chunk: Tensor) -> None:
        self.copy(step, store, slots, chunk.contiguous(), store.shape[1], takes=False)

    def copy(self, step: Step, store: Tensor, slots: Tensor, chunk: Tensor, heads: int, takes: bool) -> None:
        """Both tensors are read as [heads, slots, size]."""
        if not (tokens := len(slots)):
            return
        size, bits = chunk.numel() // (heads * tokens), _AS_BITS[store.itemsize]
        channels = min(1 << (size - 1).bit_length(), self.block)
        rows = min(self.block // channels, 256)
        _kernel()[(-(-tokens // rows), heads, -(-size // channels))](
            store.view(bits),
            chunk.view(bits),
            slots.contiguous(),
            **move_arguments(step, {"Store": store}),
            tokens=tokens,
            slots=store.numel() // (heads * size),
            SIZE=size,
            TAKES=takes,
            BLOCK_T=rows,
            BLOCK_C=channels,
        )


@dataclass(eq=False)
class CopyingAppend:
    spec: Retention
    copier: TritonCopier

    def __call__(self, step: Step, stores: Sequence[Tensor], chunks: Sequence[Tensor]) -> None:
        table = step.tables[self.spec]
        for store, chunk in zip(stores, chunks, strict=True):
            self.copier.put(step, store, table.slots, chunk)
            if table.has_deferred:
                step.defer(table, store, chunk)


class StatesByToken(StateRows):
    """For a captured decode step. Each packed token is a row, and only the device knows its state."""

    def __init__(self, step: Step, copier: TritonCopier) -> None:
        super().__init__([1] * step.size, [1] * step.size, range(step.size), range(step.size), step.device)
        self.step, self.copier = step, copier

    @cached_property
    def by_count(self) -> dict[int, StateRows]:
        return {1: self}

    def read(self, state: Tensor) -> Tensor:
        own = state.new_empty(self.step.size, *state.shape[1:])
        self.copier.copy(self.step, state, self.step.derive(_state_indices)[0], own, 1, takes=True)
        return own

    def write(self, state: Tensor, own: Tensor) -> None:
        self.copier.copy(self.step, state, self.step.derive(_state_indices)[1], own, 1, takes=False)


def _state_indices(step: Step) -> Numbers:
    """[2, N]: the state that each token reads, which is none for a row's first, and the one that it writes."""
    rows = np.flatnonzero(step.counts)
    indices = np.array(step.state_indices or range(len(step.counts)))[rows]
    return step.filled(np.stack([np.where(np.array(step.starts)[rows] > 0, indices, -1), indices]), -1)
