"""Attention over a latent. Short rows absorb the weights, and long ones expand the latent a tile at a time."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.expanding import expanding_rows
from attnrewrite.backends.pages import spread
from attnrewrite.backends.torch.attention import Attention, Inputs
from attnrewrite.backends.torch.rows import Rows, rows_of
from attnrewrite.backends.torch.tiles import Tile
from attnrewrite.devices import to_device
from attnrewrite.ir import latent
from attnrewrite.ir.reference import at_least_float
from attnrewrite.ir.specs import AttentionSpec, StoreSpec


class LatentAttention:
    def __init__(self, kind: type[Attention], spec: AttentionSpec, store: StoreSpec, device: torch.device) -> None:
        self.spec = spec
        self.store = store
        # The whole of a latent serves as its value, so that it is read as one tensor. `restore` drops the surplus.
        self.absorbed = kind(replace(spec.absorbed, value_size=spec.absorbed.key_size), store, device)
        self.expanding = _Expanding(spec, store, device)

    def __call__(
        self, q: Tensor, k: Tensor, _: Tensor, step: Step, key_weight: Tensor, value_weight: Tensor, **extras: Any
    ) -> Tensor:
        spec, expands = self.spec, expanding_rows(self.spec, step)
        queries = {"q": q} | ({"sink_query": extras.pop("sink_query")} if "sink_query" in extras else {})
        if not expands.any():
            absorbed = {name: latent.absorb(x, key_weight, spec) for name, x in queries.items()}
            return latent.restore(self.absorbed(k=k, v=k, step=step, **absorbed, **extras), value_weight, spec)

        groups = rows_of(step, self.store)
        out = q.new_empty(1, q.shape[2], spec.heads, spec.value_size).transpose(1, 2)
        weights = at_least_float(key_weight), at_least_float(value_weight)  # As the tiles' arithmetic is.
        given = Inputs([*queries.values()], [k], extras.get("sink_logits"), weights)
        self.expanding.fill(out, given, [rows for rows in groups if expands[rows.first]], step)
        if short := [rows for rows in groups if not expands[rows.first]]:
            tokens = to_device(spread(step.offsets, np.where(expands, 0, step.counts))[1], step.device)
            absorbed = {name: self._absorbed_at(tokens, x, key_weight) for name, x in queries.items()}
            mixed = self.absorbed(k=k, v=k, step=step, groups=short, **absorbed, **extras)
            out.index_copy_(2, tokens, latent.restore(mixed.index_select(2, tokens), value_weight, spec))
        return out

    def _absorbed_at(self, tokens: Tensor, q: Tensor, key_weight: Tensor) -> Tensor:
        """Absorbed queries, of which only those of these tokens are filled in."""
        some = latent.absorb(q.index_select(2, tokens), key_weight, self.spec)
        return some.new_empty(*q.shape[:3], some.shape[3]).index_copy_(2, tokens, some)


class _Expanding(Attention):
    def _read(self, given: Inputs, rows: Rows, tile: Tile, step: Step) -> list[Tensor | None]:
        assert given.stores[0] is not None
        key_weight, value_weight = given.weights
        latents = rows.read(given.stores[0], tile, step).to(key_weight.dtype)
        return [*latent.expand(latents, key_weight, value_weight, self.spec), None, None]
