"""Tables whose values change while a model trains."""

import weakref
from itertools import count
from typing import Literal

import torch
from torch import Tensor

LEARNT: weakref.WeakValueDictionary[int, "LearntTable"] = weakref.WeakValueDictionary()
"""A spec is JSON, so it names each table by its key, which is good in this process alone."""
_KEYS = count()


class LearntTable:
    """A flat list of floats. Nothing is concluded from its values, and backends' copies are updated in place."""

    kind: Literal["float"] = "float"

    def __init__(self, values: Tensor) -> None:
        self.key = next(_KEYS)
        self._copies: list[tuple[weakref.ref[Tensor], int]] = []
        self.update(values)
        LEARNT[self.key] = self

    def followed_by(self, copy: Tensor, offset: int = 0) -> Tensor:
        """`copy` holds the values from `offset` on."""
        self._copies = [pair for pair in self._copies if pair[0]() is not None] + [(weakref.ref(copy), offset)]
        return copy

    @torch.inference_mode()  # A copy may have been made in that mode.
    def update(self, values: Tensor) -> None:
        flat = values.detach().flatten().to("cpu", copy=True).double()
        self.values = flat.numpy()
        for reference, offset in self._copies:
            if (copy := reference()) is not None:
                copy[offset : offset + len(flat)].copy_(flat.to(copy.dtype))
