"""Calibration's `observe` on a ragged step: its definition, a row at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import gather, scatter
from attnrewrite.ir import reference
from attnrewrite.ir.specs import StoreSpec
from attnrewrite.support.devices import to_device


@dataclass(eq=False)
class RaggedObserve:
    layer: str
    store: StoreSpec

    def __call__(
        self,
        largest: Tensor,
        chunks: Sequence[Tensor],
        keys: Tensor,
        step: Step,
        sink_query: Tensor | None,
        sink_logits: Tensor | None,
    ) -> None:
        for row in np.flatnonzero(step.counts).tolist():
            own = slice(step.offsets[row], step.offsets[row] + step.counts[row])
            start, count, _ = step.extents[:, row, None]
            seen = self._past(keys, step, row)
            reference.append([seen], [chunks[1][:, :, own]], start, count, self.store.dumps())
            query = None if sink_query is None else sink_query[:, :, own]
            pieces = [chunk[:, :, own] for chunk in chunks]
            reference.observe(largest, pieces, seen, self.layer, start, count, query, sink_logits)

    def _past(self, keys: Tensor, step: Step, row: int) -> Tensor:
        """A row's earlier keys, in a ring with room for its new ones."""
        table = step.tables[self.store]
        slots = min(step.starts[row], self.store.sinks + self.store.reach) + step.counts[row]
        rows, tokens = table.past()
        rows, tokens = rows[rows == row], tokens[rows == row]
        places = np.stack([table.locate(rows, tokens), self.store.slots_on_host(tokens, slots)])
        sources, targets = to_device(places, step.device)
        past = keys.new_zeros(1, keys.shape[1], slots, keys.shape[3])
        scatter(past, targets, gather(keys, sources))
        return past
