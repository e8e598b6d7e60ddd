"""Saved caches: safetensors files that name the model and the plan they belong to."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnrewrite.cache.allocator import STATES, Ring
from attnrewrite.cache.cache import Cache, CacheState
from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.migration import Migration, writer_of
from attnrewrite.cache.padding import Padding
from attnrewrite.cache.pool import Move, Paged, PageTables, Pool, tables_for
from attnrewrite.cache.probe import take_probe
from attnrewrite.cache.provenance import Provenance
from attnrewrite.errors import Error, InputError
from attnrewrite.ir.program import Store
from attnrewrite.ir.specs import FULL, Retention
from attnrewrite.support.files import FileKind, PathLike
from attnrewrite.support.limits import MOST_ROWS, check_count
from attnrewrite.support.tensor_files import Header, TensorFormat

NOTES = "notes"
"""The key in the header for text that the writer wants back with the cache, such as a chat's talk."""
FORMAT = TensorFormat("cache", 5, ("counts", "attention", NOTES), "cache.save()")
_PROBE = "imprint"
"""Released files have this name for the probe, and "insets" for image spans."""
_MOST_COLUMNS = 2**62
_COARSEST = torch.finfo(torch.bfloat16).eps


def _names(stores: Sequence[Store]) -> list[list[str]]:
    return [[f"{index}.{name}" for name, _, _ in store.parts] for index, store in enumerate(stores)]


def _held(kept: Ring | Retention, state: CacheState) -> list[int]:
    return list(map(kept.held, state.lengths, state.evicted or repeat(0)))


def save_with_notes(path: PathLike, cache: Cache, notes: str | None) -> None:
    layout, state = cache._layout, cache._state
    longest = max(state.lengths)
    provenance: Provenance = layout.provenance
    provenance.watch.check_every_weight()
    if longest and state.revision != layout.revision:
        raise InputError("the model's weights have changed since this cache was begun. Fill a new one, and save that.")
    tensors: dict[str, Tensor] = {}
    empty_rows = (torch.tensor(state.lengths, device="cpu") == 0).nonzero()[:, 0]
    for names, (own, tables) in zip(_names(layout.stores), state.stores, strict=False):
        tight = Move(tables, PageTables.tight(*tables.ring[:2], _held(tables.ring, state)))(own)
        tensors |= {name: tensor.cpu() for name, tensor in zip(names, tight.tensors, strict=True)}
    for index, states in enumerate(state.pool.states):
        # The state of an empty row may still hold what came before a reset.
        tensors[f"state.{index}"] = states.cpu()[state.pool.state_indices].index_fill_(0, empty_rows, 0)
    tensors[_PROBE] = take_probe(provenance.planned.program, provenance.known_ids, longest)
    counts = {
        "lengths": state.lengths,
        "capacities": [min(layout.capacity(store.spec), longest) for store in layout.stores],
        "columns": state.columns,
        "real_columns": state.real_columns,
        "overwritten": state.overwritten,
        "masked": state.padding.rows,
        "unplaced": state.padding.unplaced,
    }
    if state.evicted:
        counts["evicted"] = state.evicted
    if state.image_spans:
        counts["insets"] = [[(x.first, x.stop, x.offset, x.is_two_way) for x in row] for row in state.image_spans]
    header = {
        "name": provenance.name,
        "counts": json.dumps(counts),
        "attention": json.dumps({"layers": provenance.attention(), "precision": provenance.precision()}),
        "model": provenance.model_digest(FORMAT.version),
        "buffers": provenance.buffers_digest(),
        "plan": provenance.plan_digests(FORMAT.version)[0],
    }
    header |= {} if notes is None else {NOTES: notes}
    FORMAT.write(path, header, tensors, FileKind("a saved cache", partial(_is_a_cache, has_notes=notes is not None)))


def _is_a_cache(path: Path, has_notes: bool) -> bool:
    with FORMAT.opened(path) as (header, _):
        return header.get("format") == FORMAT.name and (NOTES in header) == has_notes


def notes_in(path: PathLike) -> str | None:
    """Only `load_cache` checks that they are whole."""
    with FORMAT.opened(path) as (header, _):
        return header.get(NOTES)


def load_cache(path: PathLike, layout: Layout) -> Cache:
    layout.provenance.watch.check_every_weight()
    header, tensors = FORMAT.read(path)
    try:
        state = _read_state(header, tensors, layout)
    except InputError as error:  # The readers below say what is wrong with the file, and leave its name to us.
        raise InputError(f"the cache {path} {error}") from None
    except Error:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"the cache {path} is damaged: its header cannot be read ({error!r:.200})") from None

    tables = tables_for(layout, layout.room(state.lengths, state.evicted), state.lengths)
    stores = [
        Move(saved, tables[ring], lengths=_held(ring, state))(tensor.to(layout.device) for tensor in own)
        for ring, (own, saved) in zip(layout.rings, state.stores, strict=True)
    ]
    # A ring may have been smaller under the buckets of the saved cache, or may be under these.
    capacities = [layout.least_capacity, *(ring.capacity for ring in state.pool.tables if ring != STATES)]
    overwritten = state.overwritten or min(capacities) < max(state.lengths)
    return Cache(replace(state, pool=Pool(layout, stores), overwritten=overwritten, revision=layout.revision))


def _read_state(header: Header, tensors: dict[str, Tensor], layout: Layout) -> CacheState:
    """The saved state, with its rows as they lie in the file."""
    provenance: Provenance = layout.provenance
    version = int(header["version"])
    if header.get("model") != provenance.model_digest(version):
        raise InputError(f"belongs to another model ({header.get('name')}), or to other weights or another dtype")
    if header.get("plan") not in provenance.plan_digests(version):
        raise InputError("was saved under another plan, with another window, precision or rank. Use that plan.")
    counts = json.loads(header["counts"])
    state = _read_counts(counts, layout, version)
    longest = max(state.lengths)
    attention = json.loads(header["attention"]) if version > 1 else None
    if attention is not None:
        _check_attention(provenance.other_attention(attention["layers"]))
    layout.check_fits(longest)
    writer = writer_of(provenance.planned, version, tensors)
    capacities = counts["capacities"] if version > 2 else [None] * len(writer.stores)
    saved = [
        _read_store(store, [tensors.get(name) for name in names], _held(store.spec, state), capacity)
        for store, names, capacity in zip(writer.stores, _names(writer.stores), capacities, strict=True)
    ]
    if attention is not None:
        precision = min(_COARSEST, attention["precision"])
        _check_attention(provenance.other_probe(tensors[_PROBE], writer, longest, precision))
    if version > 3 and header["buffers"] != provenance.buffers_digest():
        raise InputError("belongs to a model with other buffers, such as a router's bias")
    migration = Migration(provenance.planned, writer, saved, state.lengths, state.overwritten, provenance.precision())
    return replace(state, pool=Pool(layout, migration.stores() + _read_mixers(tensors, layout, len(state.lengths))))


def _read_mixers(tensors: dict[str, Tensor], layout: Layout, rows: int) -> list[Paged]:
    expected = {f"state.{index}": ((rows, *mixer.shape), mixer.dtype) for index, mixer in enumerate(layout.mixers)}
    if {name: (x.shape, x.dtype) for name, x in tensors.items() if name.startswith("state.")} != expected:
        raise InputError("does not have the shapes of this model's states")
    states = tuple(tensors[name] for name in expected)
    return [Paged(states, PageTables.side_by_side(STATES, [1] * rows))] if states else []


def _check_attention(difference: str | None) -> None:
    if difference:
        raise InputError(
            f"was saved by a model with these weights and another attention: {difference}. "
            "Use that model's config and plan, or feed the tokens again."
        )


def _count(name: str, value: Any, most: int, least: int = 0) -> int:
    return check_count(f"is damaged: {name}", value, most, least)


def _read_counts(counts: dict[str, Any], layout: Layout, version: int) -> CacheState:
    _count("its number of rows", len(counts["lengths"]), MOST_ROWS, least=1)
    lengths = tuple(_count("a length", length, FULL) for length in counts["lengths"])
    columns = _count("its number of columns", counts["columns"], _MOST_COLUMNS, least=max(lengths))
    real_columns = _count("its number of real columns", counts["real_columns"], min(lengths))
    if version == 1:
        # It does not say whether a ring went round before a crop, nor where the padding was.
        overwritten = any(store.spec.sinks + store.spec.reach <= max(lengths) for store in layout.stores)
        padding = Padding(tuple(((0, columns - length),) for length in lengths), columns - real_columns)
    else:
        overwritten = bool(counts["overwritten"])
        rows = tuple(
            tuple((_count("a column", first, columns), _count("a column", stop, columns)) for first, stop in gaps)
            for gaps in counts["masked"]
        )
        padding = Padding(rows, _count("a column", counts["unplaced"], columns))
        masked = [sum(stop - first for first, stop in gaps) for gaps in rows or [()] * len(lengths)]
        if masked != [columns - length for length in lengths]:
            raise InputError("is damaged: its padding does not fit its lengths")

    def span(length: int, first: Any, stop: Any, offset: Any, is_two_way: Any) -> ImageSpan:
        first, stop = (_count("the place of an image", place, length) for place in (first, stop))
        return ImageSpan(first, stop, _count("the offset of an image", offset, length, -stop), bool(is_two_way))

    saved = zip(counts["insets"], lengths, strict=True) if "insets" in counts else ()
    image_spans = tuple(tuple(span(length, *numbers) for numbers in row) for row, length in saved)
    evictions = zip(counts["evicted"], lengths, strict=True) if "evicted" in counts else ()
    evicted = tuple(_count("the length at an eviction", at, length) for at, length in evictions)
    return CacheState(
        Pool(layout, ()), lengths, columns, real_columns, overwritten, padding, image_spans, evicted=evicted
    )


def _read_store(store: Store, found: list[Tensor | None], lengths: Sequence[int], capacity: int | None) -> Paged:
    """Before version 3 there is no `capacity`, and each row has as many slots as the longest."""
    saved = tuple(tensor for tensor in found if tensor is not None and tensor.shape[1:2] == (store.heads,))
    if len(saved) < len(found):
        raise InputError("was saved under another plan, with another gqa.mode or latent.mode. Use that plan.")
    is_regular = capacity is None
    if capacity is None:
        capacity = saved[0].shape[2] if saved[0].dim() == 4 else 0
    tight = PageTables.tight(store.spec.sinks, _count("a capacity", capacity, FULL), lengths)
    tables = PageTables.side_by_side(tight.ring, [capacity] * len(lengths), is_regular) if is_regular else tight
    expected = [(tables.shape((store.heads, size)), dtype) for _, size, dtype in store.parts]
    if [(tensor.shape, tensor.dtype) for tensor in saved] != expected:
        raise InputError("does not have the shapes of this model's keys and values")
    if capacity < min(max(lengths), store.spec.sinks + store.spec.reach):
        raise InputError("holds fewer tokens than this model's attention reads")
    return Move(tables, tight)(saved) if is_regular else Paged(saved, tight)
