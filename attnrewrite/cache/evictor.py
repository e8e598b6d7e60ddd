"""Runs evictions between steps, on one row of a pool at a time.

A row's tokens fill the first slots of an evicting store in no order, and a second store has their positions and scores.
So an eviction moves only the survivors that lie past the budget, into the slots of those that are forgotten.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.pages import Numbers, Slots, movable
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.eviction import EVICTIONS, Eviction, Seen
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.support.devices import to_device, without_autocast

if TYPE_CHECKING:
    from attnrewrite.cache.pool import Pool

Protect = Callable[[int, Numbers], None]
"""Is told a store's number and some of the row's own slots in it, before they change."""


@dataclass(frozen=True)
class _Evicting:
    """One attention op, and the numbers of its stores."""

    spec: AttentionSpec
    eviction: Eviction
    vectors: int
    notes: int
    """Of the positions and the scores."""
    queries: int | None
    sides: dict[str, tuple[Codec | None, list[int | Node]]]
    """For the keys and the values: each part's place in the store, or else the constant that it is."""
    sink_logits: Node | None


class Evictor:
    def __init__(self, program: Program) -> None:
        self._program = program
        appends = list(map(Operands, program.calls(ops.append)))
        places = {x: (index, part) for index, append in enumerate(appends) for part, x in enumerate(append.stores)}
        self._layers: list[_Evicting] = []
        for node in program.attentions():
            spec, given = ops.spec_of(node), Operands(node)
            if spec.eviction:
                stored = {side: ops.stored(getattr(given, side)) for side in "kv"}
                sides = {
                    side: (codec, [places[x][1] if x in places else x for x in parts])
                    for side, (codec, parts) in stored.items()
                }
                stores = places[stored["k"].parts[0]][0], places[given.key_positions][0]
                queries = next((index for index, append in enumerate(appends) if append.chunks == [given.q]), None)
                self._layers.append(
                    _Evicting(spec, EVICTIONS[spec.eviction], *stores, queries, sides, given.sink_logits)
                )
        self.periods = sorted({layer.eviction.every for layer in self._layers} - {0})
        self.follows_prompts = any(not layer.eviction.every for layer in self._layers)

    def keeping_the_newest(self) -> "Evictor":
        """For a run whose tokens are not the user's, and which the user's function should not see."""
        other = copy.copy(self)
        other._layers = [
            replace(x, eviction=replace(x.eviction, score=lambda seen: seen.positions)) for x in self._layers
        ]
        return other

    def last_common(self, length: int) -> int:
        """The latest length up to this one at which all layers have evicted."""
        return length - length % math.lcm(*self.periods)

    @torch.no_grad()
    def run(
        self, pool: "Pool", row: int, length: int, evicted: int, after_prompt: bool, protect: Protect | None
    ) -> None:
        """The evictions that are due at this length, or else those that follow a prompt.

        `evicted` is the length at which the row last did the latter. If this raises, some layers have changed.
        """
        own = _RowInPool(pool, row, length, Evaluator(self._program, 1))
        with without_autocast(pool.layout.device):
            for layer in self._layers:
                every, retention = layer.eviction.every, layer.eviction.retention
                if after_prompt != bool(every) and length % (every or 1) == 0:
                    own.evict(
                        layer, retention.held(length - 1) + 1 if every else retention.held(length, evicted), protect
                    )


@dataclass
class _RowInPool:
    """Slots are worked out once for a KV group, and on the host, where such small arrays cost far less."""

    pool: "Pool"
    row: int
    length: int
    constants: Evaluator
    _held: dict[Any, Numbers] = field(default_factory=dict)
    _latest: dict[Any, Slots] = field(default_factory=dict)

    def evict(self, layer: _Evicting, held: int, protect: Protect | None) -> None:
        eviction, device, own = layer.eviction, self.pool.layout.device, np.arange(held)
        (vectors, tables), (positions, scores) = self.pool.stores[layer.vectors], self.pool.stores[layer.notes].tensors
        if (key := (tables.ring, positions.shape)) not in self._held:
            heads = np.arange(positions.shape[1])[:, None] * positions.shape[2]
            self._held[key] = heads + tables.place(np.full_like(own, self.row), own)
        places = self._held[key]
        numbers = positions.take(to_device(places, device)).cpu().numpy()
        # A slot's own number rides in the low bits, since sorting is far quicker than argsort.
        packed = np.sort(numbers.astype(np.int64) << 32 | own)
        numbers, order = packed >> 32, packed & 0xFFFFFFFF
        places = places[0].take(order) + (places[:, :1] - places[0, 0])
        in_order = to_device(places, device)

        sink_logits = None if layer.sink_logits is None else self.constants(layer.sink_logits).to(device)
        read = partial(self._read, layer, in_order)
        seen = Seen(layer.spec, self.length, to_device(numbers, device), scores.take(in_order), read, sink_logits)
        given = eviction.scores_of(seen).cpu().numpy()
        stays, is_within = eviction.kept(given, numbers, self.length), order < eviction.keep
        are_holes, must_move = is_within & ~stays, ~is_within & stays
        if protect:  # Later tokens will take the slots past the budget.
            protect(layer.notes, own)
            protect(layer.vectors, np.unique(order[are_holes | ~is_within]))
        holes, survivors = to_device(np.stack([places[are_holes], places[must_move]]), device)
        for tensor in (*vectors, positions):
            flat = movable(tensor).flatten(0, 2)
            flat.index_copy_(0, holes, flat.index_select(0, survivors))
        # The slots past the budget may be a prefix's too, so a survivor's score goes straight to its new one.
        places[must_move] = places[are_holes]
        scores.put_(to_device(places[stays], device), torch.from_numpy(given[stays]).to(device))

    def _read(self, layer: _Evicting, places: Tensor, name: str) -> Tensor:
        if name == "q":
            return self._queries(layer)
        (codec, parts), vectors = layer.sides[name], self.pool.stores[layer.vectors].tensors
        tensors = [
            _taken(vectors[x], places) if isinstance(x, int) else self.constants(x)[0].to(places.device) for x in parts
        ]
        return codec.decode(*tensors) if codec else tensors[0]

    def _queries(self, layer: _Evicting) -> Tensor:
        if layer.queries is None or not (count := layer.eviction.queries):
            return torch.zeros(layer.spec.heads, 0, layer.spec.key_size, device=self.pool.layout.device)
        (queries,), tables = self.pool.stores[layer.queries]
        if (key := (tables.ring, count)) not in self._latest:
            tokens = np.arange(max(self.length - count, 0), self.length)
            self._latest[key] = tables.slots_of(np.full_like(tokens, self.row), tokens)
        return self._latest[key].read(queries)[0]


def _taken(store: Tensor, places: Tensor) -> Tensor:
    return movable(store).flatten(0, 2).index_select(0, places.flatten()).view(store.dtype).view(*places.shape, -1)
