"""Lets a captured step run on another cache than the one that it was captured with.

A CUDA graph keeps its kernels' pointers. So each kernel adds to a store's pointer, and to its number of slots, an entry
of a table on the device. Outside a graph that entry is zero.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import Numbers
from attnrewrite.support.devices import to_device

NO_TOKEN = -2
"""The slot of a token that only fills a step up to its captured size."""


class Moves:
    """A step that is being captured has one in its memo."""

    def __init__(self, stores: Sequence[Tensor]) -> None:
        self.entries = {id(store): 1 + index for index, store in enumerate(stores)}
        self.units = np.array([(store.itemsize, 1) for store in stores])
        self.captured = self.latest = _places(stores)
        self.table = torch.zeros(1 + len(stores), 2, dtype=torch.int64, device=stores[0].device)

    def move_to(self, stores: Sequence[Tensor]) -> None:
        if not np.array_equal(places := _places(stores), self.latest):
            self.table[1:].copy_(to_device((places - self.captured) // self.units, self.table.device))
            self.latest = places


def move_arguments(step: Step, stores: Mapping[str, Tensor]) -> dict[str, Any]:
    """What a kernel takes for the stores behind these pointers."""
    if (moves := step.memo.get(Moves)) is None:
        return {"Moves": _no_moves(step.device)} | {f"{pointer}_entry": 0 for pointer in stores}
    return {"Moves": moves.table} | {f"{pointer}_entry": moves.entries[id(x)] for pointer, x in stores.items()}


def _places(stores: Sequence[Tensor]) -> Numbers:
    return np.array([(store.data_ptr(), store.shape[2]) for store in stores], np.int64)


@cache
def _no_moves(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, 2, dtype=torch.int64, device=device)
