"""Saved caches: safetensors files that name the model and the plan they belong to."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attnrewrite.cache.allocator import STATES, Ring
from attnrewrite.cache.cache import Cache, CacheState
from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.migration import Contents, Migration, writer_of
from attnrewrite.cache.padding import Padding
from attnrewrite.cache.pool import Move, Paged, PageTables, Pool, Tensors
from attnrewrite.cache.provenance import Provenance
from attnrewrite.errors import Error, InputError
from attnrewrite.ir.program import Store
from attnrewrite.ir.specs import FULL
from attnrewrite.support.files import FileKind, PathLike, replacing
from attnrewrite.support.limits import MOST_ROWS, check_count

FORMAT, FORMAT_VERSION = "attnrewrite-cache", 5
NOTES = "notes"
"""The key in the header for text that the writer wants back with the cache, such as a chat's talk."""
_PROBE = "imprint"
_MOST_COLUMNS = 2**62
_COARSEST = torch.finfo(torch.bfloat16).eps


def _names(stores: Sequence[Store]) -> list[list[str]]:
    return [[f"{index}.{name}" for name, _, _ in store.parts] for index, store in enumerate(stores)]


def _checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> str:
    digest = hashlib.sha256("".join(header.get(key, "") for key in ("counts", "attention", NOTES)).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tight(store: Store, capacity: int, lengths: Sequence[int]) -> PageTables:
    """In a file, the rows follow each other with no slot to spare."""
    ring = Ring(store.spec.sinks, max(capacity, 1))
    return PageTables.side_by_side(ring, [min(length, capacity) for length in lengths])


def save_with_notes(path: PathLike, cache: Cache, notes: str | None) -> None:
    layout, state = cache._layout, cache._state
    longest = max(state.lengths)
    provenance: Provenance = layout.provenance
    provenance.watch.check_every_weight()
    if longest and state.revision != layout.revision:
        raise InputError("the model's weights have changed since this cache was begun. Fill a new one, and save that.")
    tensors: dict[str, Tensor] = {}
    empty_rows = (torch.tensor(state.lengths, device="cpu") == 0).nonzero()[:, 0]
    for names, store, (own, tables) in zip(_names(layout.stores), layout.stores, state.stores, strict=False):
        tight = Move(tables, _tight(store, tables.ring.capacity, state.lengths))(own)
        tensors |= {name: tensor.cpu() for name, tensor in zip(names, tight.tensors, strict=True)}
    for index, states in enumerate(state.pool.states):
        # The state of an empty row may still hold what came before a reset.
        tensors[f"state.{index}"] = states.cpu()[state.pool.state_indices].index_fill_(0, empty_rows, 0)
    tensors[_PROBE] = provenance.probe(longest)
    counts = {
        "lengths": state.lengths,
        "capacities": [min(layout.capacity(store.spec), longest) for store in layout.stores],
        "columns": state.columns,
        "real_columns": state.real_columns,
        "overwritten": state.overwritten,
        "masked": state.padding.rows,
        "unplaced": state.padding.unplaced,
    }
    if state.image_spans:
        counts["insets"] = [[(x.first, x.stop, x.offset, x.is_two_way) for x in row] for row in state.image_spans]
    header = {
        "format": FORMAT,
        "version": str(FORMAT_VERSION),
        "name": provenance.name,
        "counts": json.dumps(counts),
        "attention": json.dumps({"layers": provenance.attention(), "precision": provenance.precision()}),
        "model": provenance.model_digest(FORMAT_VERSION),
        "buffers": provenance.buffers_digest(),
        "plan": provenance.plan_digests(FORMAT_VERSION)[0],
    }
    header |= {} if notes is None else {NOTES: notes}
    with replacing(path, FileKind("a saved cache", partial(_is_a_cache, has_notes=notes is not None))) as scratch:
        try:
            save_file(tensors, scratch, header | {"checksum": _checksum(tensors, header)})
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from None


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read the cache {path}: {error}") from None
    except SafetensorError as error:
        raise InputError(f"the cache {path} is cut off, damaged or not a safetensors file ({error})") from None


def _is_a_cache(path: Path, has_notes: bool) -> bool:
    with _opened(path) as file:
        header = file.metadata() or {}
    return header.get("format") == FORMAT and (NOTES in header) == has_notes


def notes_in(path: PathLike) -> str | None:
    """Only `load_cache` checks that they are whole."""
    with _opened(path) as file:
        notes: str | None = (file.metadata() or {}).get(NOTES)
    return notes


def load_cache(path: PathLike, layout: Layout) -> Cache:
    layout.provenance.watch.check_every_weight()
    with _opened(path) as file:
        header = file.metadata() or {}
        version = _check_header(path, header, layout.provenance)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if header.get("checksum") != _checksum(tensors, header):
        raise InputError(f"the cache {path} is damaged: its contents do not match its checksum")
    try:
        state = _read_state(path, header, tensors, layout, version)
    except Error:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"the cache {path} is damaged: its header cannot be read ({error!r:.200})") from None

    layout.check_room(room := layout.room(state.lengths), state.lengths)
    tables = {ring: PageTables.side_by_side(ring, slots, layout.is_regular) for ring, slots in room.items()}
    stores = [
        Move(saved, tables[ring], lengths=state.lengths)(tensor.to(layout.device) for tensor in own)
        for ring, (own, saved) in zip(layout.rings, state.stores, strict=True)
    ]
    # A ring may have been smaller under the buckets of the saved cache, or may be under these.
    capacities = [layout.least_capacity, *(ring.capacity for ring in state.pool.tables if ring != STATES)]
    overwritten = state.overwritten or min(capacities) < max(state.lengths)
    return Cache(replace(state, pool=Pool(layout, stores), overwritten=overwritten, revision=layout.revision))


def _check_header(path: PathLike, header: dict[str, str], provenance: Provenance) -> int:
    if header.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved cache. Write one with cache.save().")
    if header.get("version") not in [str(version) for version in range(1, FORMAT_VERSION + 1)]:
        raise InputError(
            f"{path} has format version {header.get('version')}, and this release reads 1 to {FORMAT_VERSION}"
        )
    version = int(header["version"])
    if header.get("model") != provenance.model_digest(version):
        raise InputError(
            f"the cache {path} belongs to another model ({header.get('name')}), or to other weights or another dtype"
        )
    if header.get("plan") not in provenance.plan_digests(version):
        raise InputError(
            f"the cache {path} was saved under another plan, with another window, precision or rank. Use that plan."
        )
    return version


def _read_state(
    path: PathLike, header: dict[str, str], tensors: dict[str, Tensor], layout: Layout, version: int
) -> CacheState:
    """The saved state, with its stores as they are in the file."""
    provenance: Provenance = layout.provenance
    counts = json.loads(header["counts"])
    state = _read_counts(path, counts, layout, version)
    longest = max(state.lengths)
    attention = json.loads(header["attention"]) if version > 1 else None
    if attention is not None:
        _check_attention(path, provenance.other_attention(attention["layers"]))
    layout.check_fits(longest)
    writer = writer_of(provenance.planned, version, tensors)
    own = writer.stores
    capacities = counts["capacities"] if version > 2 else [None] * len(own)
    saved = [
        Contents(*_read_store(path, store, [tensors.get(name) for name in names], state.lengths, capacity))
        for store, names, capacity in zip(own, _names(own), capacities, strict=True)
    ]
    if attention is not None:
        _check_attention(
            path, provenance.other_probe(tensors[_PROBE], writer, longest, min(_COARSEST, attention["precision"]))
        )
    if version > 3 and header["buffers"] != provenance.buffers_digest():
        raise InputError(f"the cache {path} belongs to a model with other buffers, such as a router's bias")
    try:
        contents = Migration(
            provenance.planned, writer, saved, state.lengths, state.overwritten, provenance.precision()
        ).contents()
    except InputError as error:
        raise InputError(f"the cache {path} {error}") from None
    stores = [
        Paged(own, _tight(store, capacity, state.lengths))
        for store, (own, capacity) in zip(layout.stores, contents, strict=True)
    ]
    if states := _read_mixers(path, tensors, layout, len(state.lengths)):
        stores.append(Paged(states, PageTables.side_by_side(STATES, [1] * len(state.lengths))))
    return replace(state, pool=Pool(layout, stores))


def _read_mixers(path: PathLike, tensors: dict[str, Tensor], layout: Layout, rows: int) -> Tensors:
    expected = {f"state.{index}": ((rows, *mixer.shape), mixer.dtype) for index, mixer in enumerate(layout.mixers)}
    if {name: (x.shape, x.dtype) for name, x in tensors.items() if name.startswith("state.")} != expected:
        raise InputError(f"the cache {path} does not have the shapes of this model's states")
    return tuple(tensors[name] for name in expected)


def _check_attention(path: PathLike, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"the cache {path} was saved by a model with these weights and another attention: {difference}. "
            "Use that model's config and plan, or feed the tokens again."
        )


def _read_counts(path: PathLike, counts: dict[str, Any], layout: Layout, version: int) -> CacheState:
    def count(name: str, value: Any, most: int, least: int = 0) -> int:
        return check_count(f"the cache {path} is damaged: {name}", value, most, least)

    count("its number of rows", len(counts["lengths"]), MOST_ROWS, least=1)
    lengths = tuple(count("a length", length, FULL) for length in counts["lengths"])
    columns = count("its number of columns", counts["columns"], _MOST_COLUMNS, least=max(lengths))
    real_columns = count("its number of real columns", counts["real_columns"], min(lengths))
    if version == 1:
        # It does not say whether a ring went round before a crop, nor where the padding was.
        overwritten = any(store.spec.sinks + store.spec.reach <= max(lengths) for store in layout.stores)
        padding = Padding(tuple(((0, columns - length),) for length in lengths), columns - real_columns)
    else:
        overwritten = bool(counts["overwritten"])
        rows = tuple(
            tuple((count("a column", first, columns), count("a column", stop, columns)) for first, stop in gaps)
            for gaps in counts["masked"]
        )
        padding = Padding(rows, count("a column", counts["unplaced"], columns))
        masked = [sum(stop - first for first, stop in gaps) for gaps in rows or [()] * len(lengths)]
        if masked != [columns - length for length in lengths]:
            raise InputError(f"the cache {path} is damaged: its padding does not fit its lengths")

    def span(length: int, first: Any, stop: Any, offset: Any, is_two_way: Any) -> ImageSpan:
        first, stop = (count("the place of an image", place, length) for place in (first, stop))
        return ImageSpan(first, stop, count("the offset of an image", offset, length, -stop), bool(is_two_way))

    saved = zip(counts["insets"], lengths, strict=True) if "insets" in counts else ()
    image_spans = tuple(tuple(span(length, *numbers) for numbers in row) for row, length in saved)
    return CacheState(Pool(layout, ()), lengths, columns, real_columns, overwritten, padding, image_spans)


def _read_store(
    path: PathLike, store: Store, found: list[Tensor | None], lengths: Sequence[int], capacity: int | None
) -> tuple[Tensors, int]:
    """Before version 3 there is no `capacity`, and each row has as many slots as the longest."""
    saved = tuple(tensor for tensor in found if tensor is not None and tensor.shape[1:2] == (store.heads,))
    if len(saved) < len(found):
        raise InputError(
            f"the cache {path} was saved under another plan, with another gqa.mode or latent.mode. Use that plan."
        )
    if capacity is None:
        capacity = saved[0].shape[2] if saved[0].dim() == 4 else 0
        tables = PageTables.side_by_side(_tight(store, capacity, lengths).ring, [capacity] * len(lengths), True)
    else:
        capacity = check_count(f"the cache {path} is damaged: a capacity", capacity, FULL, 0)
        tables = _tight(store, capacity, lengths)
    expected = [(tables.shape((store.heads, size)), dtype) for _, size, dtype in store.parts]
    if [(tensor.shape, tensor.dtype) for tensor in saved] != expected:
        raise InputError(f"the cache {path} does not have the shapes of this model's keys and values")
    if capacity < min(max(lengths), store.spec.sinks + store.spec.reach):
        raise InputError(f"the cache {path} holds fewer tokens than this model's attention reads")
    return Move(tables, _tight(store, capacity, lengths))(saved).tensors if tables.is_regular else saved, capacity
