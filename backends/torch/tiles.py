"""Cuts the keys that a block of queries can see into tiles, most of which need no mask."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import torch

from attnrewrite.expr.formula import Formula
from attnrewrite.ir.specs import AttentionSpec, Retention

_HOST = torch.device("cpu")
_GRAIN = 128
"""Between the ends that the mask's analysis gives, keys are skipped or left unmasked this many at a time."""
_LONGEST_UNEXAMINED = 4 * _GRAIN
_PAIRS_AT_ONCE = 2**20
_LONGEST_MASKED = 1024


class Cover(Enum):
    OPEN = auto()
    """Every query sees every key."""
    CAUSAL = auto()
    """The keys are the queries themselves, and only causality hides any."""
    MASKED = auto()
    AHEAD = auto()
    """In a two-way block: the queries from `since` on see the keys after their own."""


class Tile(NamedTuple):
    token: int
    slot: int
    keys: int
    cover: Cover
    sink: bool = False
    """Scored with the sink query."""
    is_new: bool = False
    """Not in the store yet. Then `slot` counts the row's tokens in the chunk."""
    since: int = 0
    is_exact: bool = False
    """In the exact store, beside a store of codes."""


class Holding(NamedTuple):
    """What a store has of a row."""

    capacity: int
    stored: int
    """Tokens from this one on are in the chunk alone."""


class Tiler:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.heads = torch.arange(spec.heads, device=_HOST)[:, None, None]
        self.first_seen, self.first_open = (Formula(end, _HOST) for end in spec.recent_keys)
        self.mask = Formula(spec.for_all.mask, _HOST)
        self.masks_at_once = spec.heads if "h" in spec.for_all.mask.variables else 1
        self.in_order = "k" in spec.for_all.score.variables or bool(spec.distances)

    def __call__(self, first: int, stop: int, stores: Sequence[Holding], longest: int, sink_query: bool) -> list[Tile]:
        """Tiles of at most `longest` keys for the queries from `first` to `stop`. A second store is the exact one."""
        spec, queries = self.spec, torch.arange(first, stop, device=_HOST)[:, None]
        first_key = int(self.first_seen(self.heads, queries).min())
        shared_key = max(int(self.first_open(self.heads, queries).max()), first_key)
        if shared_key > first:
            recent = self._edge(queries, first_key, stop)
        else:
            diagonal = Cover.CAUSAL if stop - first > 1 else Cover.OPEN
            recent = self._edge(queries, first_key, shared_key)
            recent += [(shared_key, first, Cover.OPEN), (first, stop, diagonal)]
        # Until a key has been forgotten, the sink query equals the ordinary one.
        apart = sink_query and stop - 1 > spec.last_position
        ranges = [(*found, apart) for found in self._examined(queries, 0, min(spec.sinks, stop))]
        ranges += [(*found, False) for found in recent]

        tiles = []
        for low, high, whole_cover, sink in ranges:
            for since, until, is_exact, is_shared in self._by_store(first, stop):
                runs = self._runs(max(low, since), min(high, until), stores, is_exact)
                is_cut = [run.keys for run in runs] != [high - low] or high - low > longest
                cover = Cover.MASKED if is_shared or (whole_cover is Cover.CAUSAL and is_cut) else whole_cover
                tiles += [run._replace(cover=cover, sink=sink) for run in runs]
        return [
            piece
            for tile in _joined(tiles, self.in_order)
            for piece in _cut(tile, min(longest, _LONGEST_MASKED) if tile.cover is Cover.MASKED else longest)
        ]

    def ahead(self, blocks: Sequence[range], first: int, stop: int, stores: Sequence[Holding]) -> list[Tile]:
        """The later keys that the queries from `first` to `stop` see in these two-way blocks."""
        tiles = [
            run._replace(cover=Cover.AHEAD, since=block.start)
            for block in blocks
            if block.start < stop
            for run in self._runs(max(block.start, first) + 1, block.stop, stores, bool(self.spec.exact))
        ]
        return [piece for tile in tiles for piece in _cut(tile, _LONGEST_MASKED)]

    def _by_store(self, first: int, stop: int) -> list[tuple[int, int, bool, bool]]:
        """Ranges of keys, whether they are read from the exact store, and whether only by some of the queries."""
        if not self.spec.exact:
            return [(0, stop, False, False)]
        firsts = self.spec.exact_store.sinks
        old, recent = (max(end - self.spec.exact, firsts) for end in (first + 1, stop))
        shared = [(old, recent, is_exact, True) for is_exact in (False, True)]
        return [(0, firsts, True, False), (firsts, old, False, False), *shared, (recent, stop, True, False)]

    def _runs(self, low: int, high: int, stores: Sequence[Holding], is_exact: bool) -> list[Tile]:
        """Each part of these keys that is contiguous in memory."""
        capacity, stored = stores[is_exact]
        layout = self.spec.exact_store if is_exact else Retention(self.spec.sinks)
        runs = [Tile(*run, Cover.OPEN, is_exact=is_exact) for run in layout.runs(low, min(high, stored), capacity)]
        if (new := max(low, stored)) < high:
            runs.append(Tile(new, new - stored, high - new, Cover.OPEN, is_new=True, is_exact=is_exact))
        return runs

    def _edge(self, queries: torch.Tensor, low: int, high: int) -> list[tuple[int, int, Cover]]:
        """A window's edge is no wider than the block of queries, and has nothing to skip."""
        if high - low <= max(len(queries), _LONGEST_UNEXAMINED):
            return [(low, high, Cover.MASKED)]
        return self._examined(queries, low, high)

    def _examined(self, queries: torch.Tensor, low: int, high: int) -> list[tuple[int, int, Cover]]:
        """The runs of keys that some query sees, found by computing the mask. All equal layers share the answer."""
        covers: list[Cover | None] = []
        at_once = max(_PAIRS_AT_ONCE // (self.masks_at_once * len(queries) * _GRAIN), 1) * _GRAIN
        for start in range(low, high, at_once):
            count = min(at_once, high - start)
            grain = min(_GRAIN, count)
            keys = (start + torch.arange(-(-count // grain) * grain, device=_HOST)).clamp(max=high - 1)
            seen = self.mask(self.heads, queries, keys)
            seen = seen.expand(*seen.shape[:-1], len(keys)).reshape(-1, len(keys)).view(torch.uint8)
            every, some = seen.amin(0).view(-1, grain).amin(1).tolist(), seen.amax(0).view(-1, grain).amax(1).tolist()
            covers += [Cover.OPEN if a else Cover.MASKED if b else None for a, b in zip(every, some, strict=True)]
        runs = []
        for cover, equal in groupby(covers):
            end = min(low + len(list(equal)) * _GRAIN, high)
            runs += [(low, end, cover)] if cover else []
            low = end
        return runs


def _cut(tile: Tile, longest: int) -> list[Tile]:
    return [
        tile._replace(token=tile.token + offset, slot=tile.slot + offset, keys=min(longest, tile.keys - offset))
        for offset in range(0, tile.keys, longest)
    ]


def _joined(tiles: list[Tile], in_order: bool) -> list[Tile]:
    """Joins open tiles that touch in memory. If the score ignores the key's position, a whole ring is one tile."""
    joined: list[Tile] = []
    for tile in sorted(tiles, key=lambda tile: (tile.is_exact, tile.is_new, tile.slot)):
        last = joined[-1] if joined else None
        touches = last and last.slot + last.keys == tile.slot and (last.token + last.keys == tile.token or not in_order)
        is_alike = last and (last.sink, last.is_new, last.is_exact) == (tile.sink, tile.is_new, tile.is_exact)
        if last and touches and is_alike and last.cover is tile.cover is Cover.OPEN:
            joined[-1] = last._replace(keys=last.keys + tile.keys)
        else:
            joined.append(tile)
    return joined
