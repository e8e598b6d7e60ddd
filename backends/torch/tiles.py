"""Cuts the keys that a block of queries can see into tiles, most of which need no mask."""

from enum import Enum, auto
from typing import NamedTuple

from attnrewrite.ir.specs import AttentionSpec, StoreSpec


class Cover(Enum):
    OPEN = auto()
    """Every query sees every key."""
    CAUSAL = auto()
    """The keys are the queries themselves."""
    MASKED = auto()


class Tile(NamedTuple):
    token: int
    slot: int
    keys: int
    cover: Cover
    sink: bool = False
    """Scored with the sink query."""


def plan_tiles(spec: AttentionSpec, first: int, stop: int, capacity: int, longest: int, sink_query: bool) -> list[Tile]:
    """Tiles of at most `longest` keys for the queries from `first` to `stop`."""
    first_sink, first_key = spec.first_visible(first, max(spec.head_spans))
    shared_sink, shared_key = spec.first_visible(stop - 1, min(spec.head_spans))
    sinks_open = shared_sink == first_sink and (spec.sinks <= first + 1 or stop - first == 1)
    # Until a key has been forgotten, the sink query equals the ordinary one.
    apart = sink_query and stop - 1 > spec.last_position
    ranges = [(first_sink, min(spec.sinks, stop), Cover.OPEN if sinks_open else Cover.MASKED, apart)]
    if shared_key > first:
        ranges.append((first_key, stop, Cover.MASKED, False))
    else:
        diagonal = Cover.CAUSAL if stop - first > 1 else Cover.OPEN
        ranges += [(first_key, shared_key, Cover.MASKED, False), (shared_key, first, Cover.OPEN, False)]
        ranges.append((first, stop, diagonal, False))

    tiles = []
    for low, high, cover, sink in ranges:
        runs = StoreSpec(spec.sinks).runs(low, high, capacity)
        whole = len(runs) == 1 and high - low <= longest
        tiles += [Tile(*run, Cover.MASKED if cover is Cover.CAUSAL and not whole else cover, sink) for run in runs]
    return [
        tile._replace(token=tile.token + offset, slot=tile.slot + offset, keys=min(longest, tile.keys - offset))
        for tile in _joined(tiles, in_order=bool(spec.slopes))
        for offset in range(0, tile.keys, longest)
    ]


def _joined(tiles: list[Tile], in_order: bool) -> list[Tile]:
    """Joins open tiles that touch in memory. Without a bias their order is free, so a ring is one tile."""
    joined: list[Tile] = []
    for tile in sorted(tiles, key=lambda tile: tile.slot):
        last = joined[-1] if joined else None
        touches = last and last.slot + last.keys == tile.slot and (last.token + last.keys == tile.token or not in_order)
        if last and touches and last.cover is tile.cover is Cover.OPEN and last.sink == tile.sink:
            joined[-1] = last._replace(keys=last.keys + tile.keys)
        else:
            joined.append(tile)
    return joined
