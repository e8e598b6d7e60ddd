"""Our ops in standard, functional torch ops that never read a value on the host.

A chunk attends to the cache as it was and to itself, and is written afterwards. So it may be wider than the ring.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attnrewrite.ir import reference
from attnrewrite.ir.specs import AttentionSpec


@dataclass(frozen=True)
class Ring:
    """`sinks` fixed slots, then a ring up to `capacity`. A tensor may have fewer slots until they are needed."""

    sinks: int
    capacity: int

    def tokens(self, lengths: Tensor, slots: int) -> Tensor:
        """The token in each slot, as [batch, slots], when rows hold `lengths` [batch, 1] tokens. -1 is empty."""
        slot, size = torch.arange(slots), max(self.capacity - self.sinks, 1)
        later = (lengths - 1 - slot).clamp(min=0)
        token = torch.where(slot < self.sinks, slot, slot + later - later % size)
        return torch.where(slot < lengths.clamp(max=self.capacity), token, -1)


@dataclass(frozen=True)
class Stored:
    """A cache tensor [batch, heads, slots, size], and the packed chunk [1, heads, N, size] that follows it."""

    past: Tensor
    chunk: Tensor
    ring: Ring


class Step:
    """One call: each row has `count` real tokens at the front of its `width` columns, after `start` earlier ones."""

    def __init__(self, start: Tensor, count: Tensor, width: int) -> None:
        self.start, self.count, self.batch, self.width = start[:, None], count[:, None], start.shape[0], width
        self._shared: dict[Any, Any] = {}

    @cached_property
    def end(self) -> Tensor:
        return self.start + self.count

    @cached_property
    def positions(self) -> Tensor:
        """[batch, width]. Padding repeats its row's last position, which is sure to be inside any table."""
        return torch.minimum(self.start + torch.arange(self.width), (self.end - 1).clamp(min=0))

    def append(self, stored: Stored) -> Tensor:
        """The cache tensor after this step. Each slot fetches its token, so no two writes can meet in one slot."""
        past, chunk = stored.past, stored.chunk
        _, heads, slots, size = past.shape

        def sources() -> tuple[Tensor, Tensor]:
            column = (stored.ring.tokens(self.end, slots) - self.start)[:, None]
            rows = torch.arange(heads)[:, None] * self.batch + torch.arange(self.batch)[:, None, None]
            return (column >= 0)[..., None], rows * self.width + column.clamp(min=0)

        is_new, source = self._once((stored.ring, heads), sources)
        return torch.where(is_new, torch.nn.functional.embedding(source, chunk.reshape(-1, size)), past)

    def attention(
        self,
        q: Tensor,
        k: Stored,
        v: Stored,
        spec: str,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Stored | Tensor | None = None,
        v_scale: Stored | Tensor | None = None,
    ) -> Tensor:
        """As reference.attention."""
        layer, slots = AttentionSpec.loads(spec), k.past.shape[2]
        dtype = torch.promote_types(q.dtype, torch.float32)
        alike = k.ring, replace(layer, layer=0), dtype
        is_sink, hidden, bias = self._once(alike, lambda: self._masks(layer, k.ring, slots, dtype))
        keys, values = (self._real(x, scale).to(dtype) for x, scale in ((k, k_scale), (v, v_scale)))

        def score(query: Tensor) -> Tensor:
            query = reference.through_fp8(query, q_scale) if layer.fp8_scores else query
            return self._grouped_matmul(self._rows(query.to(dtype) * layer.scale), keys.transpose(2, 3))

        scores = score(q) if sink_query is None else torch.where(is_sink, score(sink_query), score(q))
        if layer.softcap:
            scores = layer.softcap * torch.tanh(scores / layer.softcap)
        if bias is not None:
            scores = scores + bias
        # Not -inf: a row of padding may see nothing, and must stay finite.
        scores = scores.masked_fill(hidden, torch.finfo(torch.float32).min)
        if sink_logits is not None:
            scores = torch.cat([scores, sink_logits.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1)
        if sink_logits is not None:
            weights = weights[..., :-1]
        if layer.fp8_values and v_scale is not None:
            # An empty slot has a scale of 0.
            scales = self._joined(v_scale).clamp(min=reference.SMALLEST_SCALE).repeat_interleave(layer.group, 1).mT
            weights = reference.weights_through_fp8(weights * scales, scores.logsumexp(-1, keepdim=True)) / scales
        out = self._grouped_matmul(weights.to(dtype), values)
        return out.transpose(0, 1).reshape(1, layer.heads, -1, layer.value_size).to(q.dtype)

    def _masks(
        self, layer: AttentionSpec, ring: Ring, slots: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Which keys are sinks, which are hidden, and ALiBi. They broadcast against [batch, heads, width, keys]."""
        # A padding column's key lies past every query's position, so causality hides it.
        keys = torch.cat([ring.tokens(self.start, slots), self.start + torch.arange(self.width)], 1)[:, None, None]
        queries = self.positions[..., None]
        seen = layer.visible(queries, keys) & (keys >= 0)
        return keys < layer.sinks, ~seen, _alibi(layer, queries, keys, dtype) if layer.slopes else None

    def _grouped_matmul(self, x: Tensor, shared: Tensor) -> Tensor:
        """[batch, heads, width, a] times [batch, kv_heads, a, b], without repeating the KV heads."""
        heads, kv_heads = x.shape[1], shared.shape[1]
        product = x.reshape(self.batch, kv_heads, heads // kv_heads * self.width, x.shape[3]) @ shared
        return product.reshape(self.batch, heads, self.width, shared.shape[3])

    def _real(self, stored: Stored, scale: Stored | Tensor | None) -> Tensor:
        return self._joined(stored) if scale is None else self._joined(stored) * self._joined(scale)

    def _joined(self, x: Stored | Tensor) -> Tensor:
        if not isinstance(x, Stored):
            return x
        return torch.cat([reference.at_least_float(x.past), self._rows(reference.at_least_float(x.chunk))], 2)

    def _rows(self, packed: Tensor) -> Tensor:
        """[1, heads, batch * width, size] as [batch, heads, width, size]."""
        return packed.reshape(packed.shape[1], self.batch, self.width, packed.shape[3]).transpose(0, 1)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Layers that are alike share their masks and indices."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def _alibi(layer: AttentionSpec, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    if layer.rounded_slopes_gain is None:
        return reference.alibi(layer, queries, keys, dtype)
    # onnxruntime casts to bfloat16 but cannot multiply in it. The float32 product is exact, so it rounds the same.
    _, key_at = layer.positions_in_use(queries[:, None], keys)
    slopes = torch.tensor(layer.slopes, dtype=torch.float32)[:, None, None]
    slopes, key_at = (x.float().bfloat16().float() for x in (slopes, key_at))
    return (slopes * key_at).bfloat16().float() * layer.rounded_slopes_gain


def angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    # As a tensor, since the ONNX exporter rounds Python numbers to float32.
    tau = torch.tensor([math.tau], dtype=torch.float64)
    turned = positions.double()[:, None] * frequencies
    return (turned - (turned / tau).floor() * tau).float()


def quantize(x: Tensor, scale: Tensor, clipped: Tensor | None = None) -> Tensor:
    """An export has no state beside its cache, so it does not count what is clipped."""
    return reference.quantize(x, scale)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Each expert takes the rows that the router sends it when the graph runs, however many they are."""
    rows = [(experts == expert).nonzero()[:, 0] for expert in range(weight.shape[0])]
    products = [x.index_select(0, own) @ weight[expert].T for expert, own in enumerate(rows)]
    return x.new_zeros(x.shape[0], weight.shape[1]).index_put((torch.cat(rows),), torch.cat(products))
