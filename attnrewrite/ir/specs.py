"""What each op computes, as frozen values that travel inside the graph as JSON."""

import json
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnrewrite.expr.expressions import FULL as FULL
from attnrewrite.expr.expressions import (
    SCORE,
    TRUE,
    Expr,
    H,
    K,
    Q,
    apply,
    from_json,
    lookup,
    substitute,
    to_json,
    where,
)
from attnrewrite.expr.key_ranges import KeyRange, key_range, reach_of
from attnrewrite.expr.variants import Standard

Pairing = Literal["half", "interleaved"]
PAGE = 64
"""The slots of a store that are allocated together."""
FIRST_EXACT = 4
"""Where recent tokens are read unrounded, so are at least this many of the first, which draw much of the attention."""


def ring_slots(sinks: int, reach: int) -> int:
    """The most slots that a head needs, however long the stream."""
    return min(-(-(sinks + reach) // PAGE) * PAGE, FULL)


def next_eviction(periods: Iterable[int], length: int) -> int:
    """The next length at which a row evicts by itself. A step may not take it past that."""
    return min(((length // every + 1) * every for every in periods), default=FULL)


@dataclass(frozen=True)
class Spec:
    @cached_property
    def options(self) -> set[str]:
        """The fields that have a default, and another value."""
        return {f.name for f in fields(self) if f.default is not MISSING and getattr(self, f.name) != f.default}

    def dumps(self) -> str:
        chosen = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        return json.dumps(chosen, separators=(",", ":"), default=lambda x: {"steps": to_json(x)})

    @classmethod
    def loads(cls, text: str) -> Self:
        spec = _parse(cls, text)  # type: ignore[arg-type]
        assert isinstance(spec, cls)
        return spec


@lru_cache(maxsize=2048)
def _parse(kind: type[Spec], text: str) -> Spec:
    return kind(**{key: _field(value) for key, value in json.loads(text).items()})


def _field(value: Any) -> Any:
    return from_json(value["steps"]) if isinstance(value, dict) else tuple(value) if isinstance(value, list) else value


class Variant(NamedTuple):
    """What a backend computes for some keys. Here `q` and `k` are token numbers, and `h` is a head of this op."""

    mask: Expr
    """Whether the query sees the key. Causality and the plan's window are part of it."""
    score: Expr


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """Causal attention. The first group of fields is what the model does; the passes fill in the second."""

    layer: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    mask: Expr = TRUE
    """Which earlier keys a query sees. `h` is the model's head, and `q` and `k` are the positions that it sees."""
    score: Expr = SCORE
    """What becomes of a scaled score, with the same `h`, `q` and `k`."""
    dropout: float = 0.0
    """Of the attention weights, in training."""
    distances: int = 0
    """Where the op is given `distance_bias`: its entries for each query. `score` then only adds to a score."""

    sinks: int = 0
    spans: tuple[int, ...] = ()
    """The plan's window for each query head."""
    cache_positions: bool = False
    head_ids: tuple[int, ...] = ()
    """The model's query heads that this op computes, where a layer was split by memory or among ranks."""
    fp8_scores: bool = False
    fp8_values: bool = False
    shared_scales: tuple[str, ...] = ()
    """Of `q_scale`, `k_scale` and `v_scale`, the FP8 scales that are static and equal for all heads."""
    probability_scale: float | None = None
    """A static scale for the probabilities, for kernels that cannot choose one for each query."""
    latent_size: int = 0
    """Where the op takes a latent in place of keys and values: the channels of it that the weights project."""
    shared_keys: tuple[int, ...] = ()
    """With a latent: where a key's channels that all heads share begin and end. They are its first or its last."""
    exact: int = 0
    """Beside a codec: a query reads this many recent tokens, and the first ones, from `k_exact` and `v_exact`."""
    values_in_keys: bool = False
    """A key is its token's value followed by what `k` holds, as in absorbed attention over a latent."""
    page: int = 0
    """Where the op is given `chosen`: each number in it stands for this many tokens."""
    pooled: int = 0
    """Beside its tokens, a query sees a pooled key for each whole group of this many. `chosen` is then among those."""
    eviction: str = ""
    """Its key in `ir/eviction.py`."""

    @property
    def chooses(self) -> bool:
        """Whether the data have a say in which keys a query sees."""
        return bool(self.page or self.pooled or self.eviction)

    @property
    def ignores_positions(self) -> bool:
        """Then the order of the earlier keys is of no account."""
        reads_them = self.spans or self.exact or self.distances or not self.score.variables.isdisjoint("qk")
        return self.mask is TRUE and not reads_them

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def shared_size(self) -> int:
        return self.shared_keys[1] - self.shared_keys[0]

    @cached_property
    def shared_channels(self) -> slice:
        return slice(*self.shared_keys)

    @cached_property
    def own_channels(self) -> slice:
        """Those of a key that are projections of the latent."""
        first, stop = self.shared_keys
        return slice(0, first) if first else slice(stop, self.key_size)

    @cached_property
    def absorbed(self) -> "AttentionSpec":
        """Plain attention of absorbed queries, with the latent as the one KV head."""
        size = self.latent_size
        return replace(
            self, kv_heads=1, key_size=size + self.shared_size, value_size=size, latent_size=0, shared_keys=()
        )

    @property
    def held_key_size(self) -> int:
        """The channels of a key that are in `k`."""
        return self.key_size - self.value_size * self.values_in_keys

    @cached_property
    def exact_store(self) -> "Retention":
        return Retention(max(self.sinks, FIRST_EXACT), self.exact)

    @cached_property
    def reads_exact(self) -> Expr:
        """Whether token `q` reads token `k` unrounded."""
        return (self.exact_store.sinks > K) | (self.exact > Q - K)

    @property
    def model_heads(self) -> tuple[int, ...]:
        return self.head_ids or tuple(range(self.heads))

    @cached_property
    def head_spans(self) -> tuple[int, ...]:
        return self.spans or (FULL,) * self.heads

    @cached_property
    def standard(self) -> Standard:
        """For reports and saved files. What is computed comes from the expressions alone."""
        return Standard.among(self.mask, self.score, max(self.model_heads) + 1)

    @property
    def is_standard(self) -> bool:
        """Then every query sees its own key, with a finite score."""
        return self.standard.mask is self.mask and self.standard.score is self.score

    @cached_property
    def mask_reach(self) -> int:
        """The most recent keys that `mask` shows to a query."""
        return reach_of(self.mask, max(self.model_heads) + 1)

    @cached_property
    def reach(self) -> int:
        """The most recent keys that any head sees, which is what the cache must keep beside the sinks."""
        return min(max(self.head_spans), self.mask_reach)

    @cached_property
    def last_position(self) -> int:
        """Where a query's position stops advancing."""
        return self.sinks + self.spans[0] - 1 if self.cache_positions else FULL

    @cached_property
    def for_sinks(self) -> Variant:
        """For the keys below `sinks`."""
        return self._variant(K, TRUE)

    @cached_property
    def for_recent(self) -> Variant:
        """For the keys from `sinks` on. Under cache positions, they move down as older ones are forgotten."""
        in_span = lookup(self.spans, H) > Q - K if self.spans else TRUE
        return self._variant(K - (Q - self._position), in_span)

    @cached_property
    def for_all(self) -> Variant:
        """For any key."""
        if not self.sinks:
            return self.for_recent
        in_span = lookup(self.head_spans, H) > Q - K
        return self._variant(where(self.sinks > K, K, K - (Q - self._position)), (self.sinks > K) | in_span)

    @cached_property
    def recent_keys(self) -> KeyRange:
        """The range of `for_recent.mask`. Both ends are from `sinks` on, and within the reach."""
        oldest = apply("maximum", Q - (self.reach - 1), self.sinks) if self.reach < FULL else self.sinks
        return KeyRange(*(apply("maximum", end, oldest) for end in key_range(self.for_recent.mask, self.heads)))

    @cached_property
    def _position(self) -> Expr:
        return apply("minimum", Q, self.last_position) if self.cache_positions else Q

    def _variant(self, key_position: Expr, kept: Expr) -> Variant:
        as_the_model_sees = {H: lookup(self.head_ids, H) if self.head_ids else H, Q: self._position, K: key_position}
        mask, score = (substitute(x, as_the_model_sees) for x in (self.mask, self.score))
        return Variant((K <= Q) & kept & mask, score)


@dataclass(frozen=True)
class ChoiceSpec(Spec):
    """Of the pages that it has passed, a query takes `keep`: the `first` first, the `last` latest, and the best."""

    page: int
    """In tokens. The next three count pages."""
    keep: int
    first: int = 0
    last: int = 0
    heads: int = 1
    choosers: int = 1
    """Each head ranks for itself, or all share one choice."""
    width: int = 0
    """Of a summary."""
    function: str = ""
    """The key of a user's rank. Without one, a rank is the heads' dot products, weighted and summed if they share."""
    layer: int = 0
    """For messages about that function."""
    relu: bool = False
    """Negative dot products count as 0."""
    ranks_own: bool = False
    """A page's last token has passed it. Otherwise every query sees its own page."""
    by_best_token: bool = False
    """Each token has a summary, and a page has the rank of its best."""
    of_pooled: bool = False
    """A page is read as one pooled key."""

    @property
    def group(self) -> int:
        """The tokens that have one summary."""
        return 1 if self.by_best_token else self.page

    def passed(self, tokens: Any) -> Any:
        """How many pages the queries at these tokens choose among."""
        return (tokens + int(self.ranks_own)) // self.page


@dataclass(frozen=True)
class Retention(Spec):
    """Which tokens a store keeps, and where: `sinks` fixed slots, then a ring that holds at least `reach` others."""

    sinks: int = 0
    reach: int = FULL
    keep: int = 0
    """Unless it is 0, an eviction leaves this many tokens in the first slots, and new ones follow them."""
    every: int = 0
    """The tokens between two evictions. With 0, a row evicts after a prompt."""

    def held(self, length: int, evicted: int = 0) -> int:
        """`length` less the tokens that have been evicted. `evicted` is the length at the end of the row's prompt."""
        if not self.keep:
            return length
        latest = length - length % self.every if self.every else evicted * (evicted <= length)
        return min(latest, self.keep) + length - latest

    def slots(self, tokens: Tensor, capacity: int) -> Tensor:
        ring = max(capacity - self.sinks, 1)
        return torch.where(tokens < self.sinks, tokens, self.sinks + (tokens - self.sinks) % ring)

    def slots_on_host(self, tokens: NDArray[np.int64], capacity: int) -> NDArray[np.int64]:
        ring = max(capacity - self.sinks, 1)
        return np.where(tokens < self.sinks, tokens, self.sinks + (tokens - self.sinks) % ring)

    def runs(self, first: int, stop: int, capacity: int) -> list[tuple[int, int, int]]:
        """Tokens `first` to `stop` as runs of (token, slot, count) that are contiguous in memory."""
        runs = []
        while first < stop:
            slot = first if first < capacity else self.sinks + (first - self.sinks) % (capacity - self.sinks)
            count = min(stop - first, capacity - slot)
            runs.append((first, slot, count))
            first += count
        return runs
