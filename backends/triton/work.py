"""Cuts a ragged step into tiles of (token, head) pairs, so that no row pays for the width of another."""

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.latent import Chosen
from attnrewrite.backends.pages import spread
from attnrewrite.support.devices import to_device

LONGEST_SHORT_ROW = 16
"""Up to this many tokens a row is bound by memory, so the heads of a group share its tiles and its keys are split."""


def work_of(step: Step, is_short: bool, pack: int, pairs: int, chosen: Chosen | None = None) -> Tensor | None:
    """The tiles of the short rows or of the wide ones, each as `its number in its row * rows + row`. None if none.

    A tile has `pairs` pairs of a token and one of `pack` heads. With `chosen`, those are the rows, whatever their
    widths. All layers share the result.
    """
    if (key := (work_of, is_short, pack, pairs, None if chosen is None else chosen.tobytes())) not in step.memo:
        step.memo[key] = _listed(step, is_short, pack, pairs, chosen)
    return step.memo[key]  # type: ignore[no-any-return]


def _listed(step: Step, is_short: bool, pack: int, pairs: int, chosen: Chosen | None) -> Tensor | None:
    rows, counts = len(step.counts), np.array(step.counts)
    if step.width == 1 and is_short:
        # Made on the device, since a replayed step reads nothing from the host. An empty row's tiles do nothing.
        return torch.arange(rows * -(-pack // pairs), device=step.device)
    chosen = (counts <= LONGEST_SHORT_ROW) == is_short if chosen is None else chosen
    sizes = np.where(chosen, -(-counts * pack // pairs), 0)
    if not sizes.any():
        return None
    row, tile = spread(np.zeros_like(counts), sizes)
    # Late tokens have the most keys, so they start first.
    order = np.argsort(-(np.array(step.starts)[row] + tile * pairs // pack))
    return to_device((tile * rows + row)[order], step.device)
