"""Attention over a latent through the usual tiles and the C++ decode. Long rows expand it a tile at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.latent import Chosen, RaggedLatent
from attnrewrite.backends.torch.attention import Inputs, TiledAttention
from attnrewrite.backends.torch.rows import Rows, rows_of
from attnrewrite.backends.torch.tiles import Tile
from attnrewrite.ir import latent
from attnrewrite.ir.reference import at_least_float
from attnrewrite.ir.specs import AttentionSpec, StoreSpec


class TiledLatent(RaggedLatent):
    def __init__(self, kind: type[TiledAttention], spec: AttentionSpec, store: StoreSpec, device: torch.device) -> None:
        self.spec = spec
        self.store = store
        # The whole of a latent serves as its value, since flash needs equal sizes. The surplus is dropped afterwards.
        self.absorbing = kind(replace(spec.absorbed, value_size=spec.absorbed.key_size), store, device)
        self.expanding = _Expanding(spec, store, device)

    def _absorbed(
        self, queries: list[Tensor], latents: Tensor, sink_logits: Tensor | None, step: Step, rows: Chosen | None
    ) -> Tensor:
        extras = {"sink_query": queries[1]} if len(queries) > 1 else {}
        extras |= {} if sink_logits is None else {"sink_logits": sink_logits}
        return self.absorbing(
            queries[0], latents, latents, step, () if rows is None else self._groups(step, rows), **extras
        )

    def _expanded(
        self,
        queries: list[Tensor],
        latents: Tensor,
        weights: tuple[Tensor, Tensor],
        sink_logits: Tensor | None,
        step: Step,
        rows: Chosen,
    ) -> Tensor:
        out = latents.new_empty(1, queries[0].shape[2], self.spec.heads, self.spec.value_size).transpose(1, 2)
        # Many processors multiply slowly in half precision.
        given = Inputs(queries, [latents], sink_logits, tuple(map(at_least_float, weights)))
        self.expanding.fill(out, given, self._groups(step, rows), step)
        return out

    def _groups(self, step: Step, rows: Chosen) -> list[Rows]:
        return [group for group in rows_of(step, self.store) if rows[group.first]]


class _Expanding(TiledAttention):
    def _read(self, given: Inputs, rows: Rows, tile: Tile, step: Step) -> list[Tensor | None]:
        assert given.stores[0] is not None
        key_weight, value_weight = given.weights
        latents = rows.read(given.stores[0], tile, step).to(key_weight.dtype)
        return [*latent.expand(latents, key_weight, value_weight, self.spec), None, None]
