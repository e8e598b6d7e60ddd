"""Attention that gathers its keys: from each of its stores in turn, and merged by their log-sum-exp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.choosing import places
from attnrewrite.backends.choosing.gather import Gather, GatherSpec, ListedKeys
from attnrewrite.backends.choosing.ranking import SlotCopier
from attnrewrite.backends.pages import movable
from attnrewrite.expr.expressions import SCORE, K, Q
from attnrewrite.ir import latent
from attnrewrite.ir.choosing import is_among
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.specs import FULL, PAGE, AttentionSpec, Retention, Variant


class ChosenAttention:
    def __init__(
        self,
        spec: AttentionSpec,
        retention: Retention,
        codec: Codec | None,
        dtype: torch.dtype,
        piece_size: int,
        gather: Callable[[GatherSpec], Gather],
        copier: SlotCopier,
    ) -> None:
        """`piece_size` is that of a slot of the pooled keys."""
        self.spec, self.retention, self.copier = spec, retention, copier
        self.dense: Any = None
        """For a step that has chosen every key."""
        mask, score = spec.for_all
        plain = GatherSpec(
            spec.absorbed if spec.latent_size else spec, spec.for_all, dtype, None, bool(spec.latent_size)
        )
        own = replace(plain, codec=codec, variant=Variant(mask & ~spec.reads_exact if spec.exact else mask, score))
        self.of_tokens = gather(own if spec.pooled or spec.eviction else replace(own, run=PAGE, page=spec.page))
        if spec.exact:
            self.of_exact = gather(replace(plain, variant=Variant(mask & spec.reads_exact, score)))
        if spec.pooled:
            self.pieces = spec.key_size // piece_size
            self.of_pooled = gather(replace(plain, variant=Variant(K <= Q, SCORE), pieces=self.pieces))

    def __call__(
        self, step: Step, dense: Any, q: Tensor, k: Sequence[Tensor], v: Sequence[Tensor], **given: Any
    ) -> Tensor:
        spec, chosen = self.spec, given.get("chosen")
        if dense is not None and chosen is None:
            result: Tensor = self.dense(*dense[0], **dense[1])
            return result
        chosen = None if chosen is None else chosen[0]
        queries = latent.absorb(q, given["key_weight"], spec) if spec.latent_size else q
        keys = self._tokens(step, k, v, chosen, given.get("key_positions"))
        parts = [self.of_tokens(step, queries, keys)]
        if spec.exact:
            parts.append(self.of_exact(step, queries, self._exact(step, keys, given["k_exact"], given["v_exact"])))
        if spec.pooled:
            slots, positions = step.derive(places.entries, spec.pooled, self.pieces)
            pooled = ListedKeys([given["k_pooled"]], [given["v_pooled"]], slots, positions[None], chosen)
            parts.append(self.of_pooled(step, queries, pooled))
        out = _merged(parts, given.get("sink_logits")).to(q.dtype).transpose(0, 1)[None]
        return latent.restore(out, given["value_weight"], spec) if spec.latent_size else out

    def _tokens(
        self, step: Step, k: Sequence[Tensor], v: Sequence[Tensor], chosen: Tensor | None, positions: Tensor | None
    ) -> ListedKeys:
        if self.spec.pooled:
            return _in_a_ring(step, self.retention, k, v)
        if positions is None:
            slots, firsts = step.derive(places.whole_pages)
            return ListedKeys(k, v, slots, firsts[None], chosen)
        slots, beyond = step.derive(places.held_slots, self.retention)
        held = self.copier.take(step, positions, slots.flatten()).view(-1, *slots.shape)
        return ListedKeys(k, v, slots, beyond.where(beyond > 0, held))

    def _exact(self, step: Step, rounded: ListedKeys, k: Tensor, v: Tensor) -> ListedKeys:
        """The exact store's tokens, of which a query may read only those that it has among the `rounded` ones."""
        keys = _in_a_ring(step, self.spec.exact_store, [k], [v])
        if self.spec.eviction:
            is_held = is_among(rounded.positions.sort().values, keys.positions)
            return keys._replace(positions=keys.positions.where(is_held, FULL))
        if rounded.chosen is None:
            return keys
        pages = keys.positions[0, step.derive(places.token_places)[0]] // self.spec.page
        numbers = torch.arange(pages.shape[1], device=pages.device)
        return keys._replace(chosen=numbers.where(is_among(rounded.chosen, pages), FULL))


def _in_a_ring(step: Step, retention: Retention, k: Sequence[Tensor], v: Sequence[Tensor]) -> ListedKeys:
    slots, positions = step.derive(places.ring_tokens, retention)
    if not step.tables[retention].has_deferred:
        return ListedKeys(k, v, slots, positions[None])

    # A copy of just these slots, followed by the chunk that has yet to go into the ring.
    def with_chunk(store: Tensor) -> Tensor:
        if (chunk := step.deferred(store)) is store:
            return store
        past = movable(store).index_select(2, slots.clamp(min=0).flatten())
        return torch.cat([past, movable(chunk)], 2).view(store.dtype)

    copied = torch.arange(slots.numel(), device=slots.device).view_as(slots)
    places_in_copy = copied.where(slots >= 0, slots + slots.numel() + sum(step.counts))
    return ListedKeys(list(map(with_chunk, k)), list(map(with_chunk, v)), places_in_copy, positions[None])


def _merged(parts: Sequence[tuple[Tensor, Tensor]], sink_logits: Tensor | None) -> Tensor:
    outs, totals = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    if len(outs) == 1 and sink_logits is None:
        return outs[0]
    total = totals.logsumexp(0)
    total = total if sink_logits is None else torch.logaddexp(total, sink_logits.to(total.dtype))
    return (outs * (totals - total.masked_fill(total == -math.inf, 0)).exp()[..., None]).sum(0)
