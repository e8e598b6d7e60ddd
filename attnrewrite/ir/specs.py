"""What each op computes, as frozen values that travel inside the graph as JSON."""

import json
from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import Literal, Self

import torch
from torch import Tensor

FULL = 2**30
"""The span of a head that forgets nothing. No row holds more tokens, so positions fit in 32 bits."""

Pairing = Literal["half", "interleaved"]


def ring_slots(sinks: int, reach: int) -> int:
    """The most slots that a head needs, however long the stream."""
    return min(-(-(sinks + reach) // 64) * 64, FULL)


@dataclass(frozen=True)
class Spec:
    def dumps(self) -> str:
        chosen = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        return json.dumps(chosen, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> Self:
        spec = _parse(cls, text)  # type: ignore[arg-type]
        assert isinstance(spec, cls)
        return spec


@cache
def _parse(kind: type[Spec], text: str) -> Spec:
    return kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text).items()})


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """Causal attention. The first group of fields is what the model does; the passes fill in the second."""

    layer: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    softcap: float | None = None
    native_window: int = FULL
    native_chunk: int = FULL
    """A query sees only the keys in its own block of this many positions."""
    slopes: tuple[float, ...] = ()
    """ALiBi: each head adds `slope * (key position - query position)`."""
    rounded_slopes_gain: float | None = None
    """Set where the model adds `gain * bfloat16(slope * bfloat16(key position))` instead."""

    sinks: int = 0
    spans: tuple[int, ...] = ()
    """The plan's window for each query head."""
    cache_positions: bool = False
    head_ids: tuple[int, ...] = ()
    """The model's query heads that this op computes, where a layer was split by memory or among ranks."""
    fp8_scores: bool = False
    fp8_values: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def model_heads(self) -> tuple[int, ...]:
        return self.head_ids or tuple(range(self.heads))

    @cached_property
    def head_spans(self) -> tuple[int, ...]:
        return self.spans or (FULL,) * self.heads

    @cached_property
    def reach(self) -> int:
        """The most recent keys that any head sees, which is what the cache must keep beside the sinks."""
        return min(max(self.head_spans), self.native_window, self.native_chunk)

    @cached_property
    def last_position(self) -> int:
        """Where a query's position stops advancing."""
        return self.sinks + self.spans[0] - 1 if self.cache_positions else FULL

    def first_visible(self, token: int, span: int) -> tuple[int, int]:
        """The first sink and the first other key that query `token` sees. Neither falls as `token` grows."""
        position = min(token, self.last_position)
        first_native = max(position - self.native_window + 1, position - position % self.native_chunk)
        return first_native, max(first_native + token - position, token - span + 1, self.sinks)

    def positions_in_use(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Token numbers [queries, 1] and [keys] as the positions that the model's own mask and bias see."""
        positions = queries.clamp(max=self.last_position)
        return positions, torch.where(keys < self.sinks, keys, keys - (queries - positions))

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Which keys each query sees, as [heads or 1, queries, keys]."""
        queries = queries[:, None]
        spans = self.head_spans if len(set(self.head_spans)) > 1 else self.head_spans[:1]
        in_span = queries - keys < torch.tensor(spans, device=keys.device)[:, None, None]
        seen = (keys <= queries) & (in_span | (keys < self.sinks))
        if min(self.native_window, self.native_chunk) < FULL:
            query_at, key_at = self.positions_in_use(queries, keys)
            seen &= query_at - key_at < self.native_window
            seen &= query_at // self.native_chunk == key_at // self.native_chunk
        return seen

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        """ALiBi as float32 [heads, queries, keys]."""
        query_at, key_at = self.positions_in_use(queries[:, None], keys)
        slopes = torch.tensor(self.slopes, dtype=torch.float32, device=keys.device)[:, None, None]
        if self.rounded_slopes_gain is None:
            return slopes * (key_at - query_at)
        return (slopes.bfloat16() * key_at.bfloat16()).float() * self.rounded_slopes_gain


@dataclass(frozen=True)
class StoreSpec(Spec):
    """Where a cache keeps tokens: `sinks` fixed slots, then a ring over the remaining slots."""

    sinks: int = 0
    reach: int = FULL

    def slots(self, tokens: Tensor, capacity: int) -> Tensor:
        ring = max(capacity - self.sinks, 1)
        return torch.where(tokens < self.sinks, tokens, self.sinks + (tokens - self.sinks) % ring)

    def runs(self, first: int, stop: int, capacity: int) -> list[tuple[int, int, int]]:
        """Tokens `first` to `stop` as runs of (token, slot, count) that are contiguous in memory."""
        runs = []
        while first < stop:
            slot = first if first < capacity else self.sinks + (first - self.sinks) % (capacity - self.sinks)
            count = min(stop - first, capacity - slot)
            runs.append((first, slot, count))
            first += count
        return runs
