"""Attention over a latent in a ragged step, where each row takes the way that costs it less arithmetic."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import spread
from attnrewrite.ir import latent
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.support.devices import to_device

Chosen = NDArray[np.bool_]
"""For each row of a step."""
Given = dict[str, Tensor]
"""An attention's operands by name, without the weights. Both `k` and `v` are the store of latents."""


class RaggedLatent:
    """A backend says how some rows attend with absorbed queries, and how others attend to the expanded latent."""

    spec: AttentionSpec
    longest_always_absorbed = 1

    def __call__(self, step: Step, key_weight: Tensor, value_weight: Tensor, **given: Tensor) -> Tensor:
        spec = self.spec
        if step.width <= self.longest_always_absorbed or not (expands := self._expanding_rows(step)).any():
            absorbed = _with_queries(given, lambda q: latent.absorb(q, key_weight, spec))
            return latent.restore(self._absorbed(step, absorbed, None), value_weight, spec)

        out = self._expanded(step, given, (key_weight, value_weight), expands)
        if len(others := spread(step.offsets, np.where(expands, 0, step.counts))[1]):
            tokens = to_device(others, step.device)
            absorbed = _with_queries(given, lambda q: self._absorb_only(tokens, q, key_weight))
            mixed = self._absorbed(step, absorbed, ~expands)
            out.index_copy_(2, tokens, latent.restore(mixed.index_select(2, tokens), value_weight, spec))
        return out

    def _expanding_rows(self, step: Step) -> Chosen:
        def expands(start: int, count: int) -> bool:
            keys = min(start, self.spec.sinks + self.spec.reach) + count
            return count > self.longest_always_absorbed and latent.is_cheaper_expanded(self.spec, count, keys)

        return np.array(list(map(expands, step.starts, step.counts)))

    def _absorb_only(self, tokens: Tensor, q: Tensor, key_weight: Tensor) -> Tensor:
        """Absorbed queries, of which only those of these tokens are filled in."""
        some = latent.absorb(q.index_select(2, tokens), key_weight, self.spec)
        return some.new_empty(*q.shape[:3], some.shape[3]).index_copy_(2, tokens, some)

    def _absorbed(self, step: Step, given: Given, rows: Chosen | None) -> Tensor:
        """Packed weighted sums of latents, written for these rows or else for all."""
        raise NotImplementedError

    def _expanded(self, step: Step, given: Given, weights: tuple[Tensor, Tensor], rows: Chosen) -> Tensor:
        """The packed result, written for these rows."""
        raise NotImplementedError


def _with_queries(given: Given, change: Callable[[Tensor], Tensor]) -> Given:
    return given | {name: change(given[name]) for name in ("q", "sink_query") if name in given}
