"""Which rows of a step expand a layer's latent, and which absorb its weights."""

import numpy as np
from numpy.typing import NDArray

from attnrewrite.backends.base import Step
from attnrewrite.ir.latent import is_cheaper_expanded
from attnrewrite.ir.specs import AttentionSpec


def expanding_rows(spec: AttentionSpec, step: Step) -> NDArray[np.bool_]:
    """For each row, whether expanding takes less arithmetic. Never for a row of one token."""
    if step.width == 1:
        return np.zeros(len(step.counts), np.bool_)
    keys = (min(start, spec.sinks + spec.reach) + count for start, count in zip(step.starts, step.counts, strict=True))
    return np.array([is_cheaper_expanded(spec, *sizes) for sizes in zip(step.counts, keys, strict=True)])
