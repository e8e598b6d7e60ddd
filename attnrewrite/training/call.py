"""What one run of a graph gives to its ops, beside their operands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnrewrite.expr.learnt import LearntTable
from attnrewrite.training.documents import Documents


@dataclass(frozen=True)
class UncachedCall:
    documents: Documents
    tables: Mapping[LearntTable, Tensor] = field(default_factory=dict)
    drops: bool = False
    """Whether dropout applies."""
    autocast: torch.dtype | None = None
    uses_flex: bool = False
    weights: Mapping[int, Tensor] = field(default_factory=dict)
    """For some layers, zeros [batch, heads, columns, columns] to which attention adds its weights."""
    block_masks: dict[Any, Any] = field(default_factory=dict, init=False)
    """Layers with one mask share FlexAttention's form of it."""


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient of `x`."""
    return rounded.detach() + (x - x.detach()).to(rounded.dtype) if x.requires_grad else rounded
