"""Attention over a latent in a ragged step, where each row takes the way that costs it less arithmetic."""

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


class RaggedLatent:
    """A backend says how some rows attend with absorbed queries, and how others attend to the expanded latent."""

    spec: AttentionSpec
    longest_always_absorbed = 1

    def __call__(
        self,
        step: Step,
        q: Tensor,
        latents: Tensor,
        key_weight: Tensor,
        value_weight: Tensor,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        spec, queries = self.spec, [q] if sink_query is None else [q, sink_query]
        if step.width <= self.longest_always_absorbed or not (expands := self._expanding_rows(step)).any():
            absorbed = [latent.absorb(x, key_weight, spec) for x in queries]
            return latent.restore(self._absorbed(absorbed, latents, sink_logits, step, None), value_weight, spec)

        out = self._expanded(queries, latents, (key_weight, value_weight), sink_logits, step, expands)
        if len(others := spread(step.offsets, np.where(expands, 0, step.counts))[1]):
            tokens = to_device(others, step.device)
            absorbed = [self._absorb_only(tokens, x, key_weight) for x in queries]
            mixed = self._absorbed(absorbed, latents, sink_logits, step, ~expands)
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

    def _absorbed(
        self, queries: list[Tensor], latents: Tensor, sink_logits: Tensor | None, step: Step, rows: Chosen | None
    ) -> Tensor:
        """Packed weighted sums of latents, written for these rows or else for all. A second query scores the sinks."""
        raise NotImplementedError

    def _expanded(
        self,
        queries: list[Tensor],
        latents: Tensor,
        weights: tuple[Tensor, Tensor],
        sink_logits: Tensor | None,
        step: Step,
        rows: Chosen,
    ) -> Tensor:
        """The packed result, written for these rows."""
        raise NotImplementedError
