"""The KV cache: a handle on page tables in a pool of its own. A call that fails goes back to a checkpoint."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import gt, le
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from attnrewrite.backends.base import Replay
from attnrewrite.backends.pages import Numbers
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.cache.image_spans import ImageSpan, ImageSpans, chunk_end, remembered
from attnrewrite.cache.layout import Layout, Room
from attnrewrite.cache.padding import Padding
from attnrewrite.cache.pool import Paged, Pool
from attnrewrite.cache.undo import LONGEST_CROP, Undo, recorded
from attnrewrite.errors import InputError
from attnrewrite.ir.specs import FULL, next_eviction
from attnrewrite.support.files import PathLike
from attnrewrite.support.limits import MOST_ROWS, check_count

Result = TypeVar("Result")


@dataclass(frozen=True)
class CacheState:
    """Every change is one assignment of another such value, so an interrupt finds the old one or the new."""

    pool: Pool = field(compare=False)
    lengths: tuple[int, ...]
    """Real tokens that each row has been given."""
    columns: int = 0
    """Columns given, padding included. transformers counts these."""
    real_columns: int = 0
    """How many of the last columns were real in every row."""
    overwritten: bool = False
    """Some ring has gone round, so that only an `Undo` can bring older tokens back."""
    padding: Padding = field(default_factory=Padding)
    image_spans: tuple[tuple[ImageSpan, ...], ...] = ()
    """Each row's images that have moved its later positions, or are two-way blocks. Empty if no row has any."""
    revision: int = 0
    """That of the model's weights when the first token came."""
    recording: tuple[Undo, ...] = ()
    """While drafts are being checked, the ways back that `crop` has, the longest first."""
    evicted: tuple[int, ...] = ()
    """Each row's length at the latest `Cache.evict`, if that has had anything to do."""
    going_back: tuple[Undo, Room] | None = None
    """What the pool still needs to be as this state says. If that is interrupted, the next reader takes it up."""

    @property
    def stores(self) -> list[Paged]:
        return self.pool.stores


class Cache:
    """Keys and values for a batch of sequences, and a hybrid's states. Make one with `fast.new_cache()`."""

    is_compileable = False
    is_croppable = True

    def __init__(self, state: CacheState) -> None:
        self._layout = state.pool.layout
        self._checkpoints: list[weakref.ref[CacheCheckpoint]] = []
        self._latest = state

    def __del__(self) -> None:
        if hasattr(self, "_latest") and self._layout.buckets.max_length:
            self._layout.spares[:] = [self._latest.pool.stores]

    @property
    def batch_size(self) -> int:
        return len(self._state.lengths)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The real tokens that each row has seen, forgotten ones included."""
        return self._state.lengths

    @property
    def nbytes(self) -> int:
        """Bytes really allocated, scales included."""
        return sum(tensor.nbytes for tensor in self._state.pool.tensors)

    def reset(self) -> None:
        """Forget everything."""
        rows, is_static = self.batch_size, self._layout.buckets.max_length
        self._latest = CacheState(self._state.pool, (0,) * rows) if is_static else empty(self._layout, rows)

    def fork(self) -> "Cache":
        """An independent copy."""
        state = self._state
        self._layout.check_memory(2 * self.nbytes, max(state.lengths), 2 * self.batch_size)
        return Cache(replace(state, pool=state.pool.cloned()))

    def evict(self) -> None:
        """Run each `Evict` that has `every="prompt"`, and free the memory. Under other plans it does nothing."""
        if (evictor := self._layout.evictor) and evictor.follows_prompts:
            self._all_or_nothing(self._evict_after_prompt)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `fast.load_cache`. A failure leaves an existing file whole."""
        from attnrewrite.cache.storage import save_with_notes

        save_with_notes(path, self, None)

    def __deepcopy__(self, memo: Any = None) -> "Cache":
        return self.fork()

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, nbytes={self.nbytes})"

    # What transformers' generate expects of a cache.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._state.columns

    def reorder_cache(self, beam_idx: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of row `beam_idx[i]`."""
        state = self._state
        check_count("the number of rows in beam_idx", len(beam_idx), MOST_ROWS)
        given = beam_idx.tolist() if isinstance(beam_idx, Tensor) else beam_idx
        rows = [_whole("a row in beam_idx", row, 0, self.batch_size - 1) for row in given]
        lengths = tuple(state.lengths[row] for row in rows)
        # A checkpoint needs the pages that no row would have any more.
        shared = None if self._sharing_checkpoints() else state.pool.sharing(rows)
        self._latest = replace(
            state,
            pool=shared or state.pool.selected(rows, lengths),
            lengths=lengths,
            padding=state.padding.reordered(rows),
            image_spans=state.image_spans and tuple(state.image_spans[row] for row in rows),
            evicted=state.evicted and tuple(state.evicted[row] for row in rows),
            recording=state.recording and (Undo(lengths),),
        )

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, keep what `crop` needs to undo the tokens added since the last crop, up to `LONGEST_CROP`."""
        self._latest = replace(self._state, recording=self._state.recording or (Undo(self.lengths),))

    def crop(self, tokens: int) -> None:
        """Remove the last `-tokens` tokens. A positive count keeps that many columns, and 0 removes nothing."""
        state = self._state
        tokens = _whole("the count given to crop", tokens, -FULL, FULL)
        removed = -tokens if tokens <= 0 else max(state.columns - tokens, 0)
        lengths = tuple(length - removed for length in state.lengths)
        if removed > state.real_columns:
            raise InputError(f"cannot crop {removed} tokens: only the last {state.real_columns} are real in every row")
        if any(x.first < length < x.stop for row, length in zip(state.image_spans, lengths, strict=False) for x in row):
            raise InputError(f"cannot crop {removed} tokens: that would leave part of an image. Crop all of it.")
        if any(0 < length < at for length, at in zip(lengths, state.evicted, strict=False)):
            raise InputError(
                f"cannot crop {removed} tokens: the cache has evicted since some of them came. Fork it first."
            )
        undo = self._way_back(lengths) if removed else None
        if undo is not None:
            self._leave_checkpoints_after(lengths)
        self._latest = replace(
            self._state,
            lengths=lengths,
            columns=state.columns - removed,
            real_columns=state.real_columns - removed,
            image_spans=remembered(state.image_spans, lengths),
            recording=state.recording and (Undo(lengths),),
            evicted=tuple(map(min, state.evicted, lengths)),
            going_back=None if undo is None else (undo, state.pool.room),
        )

    def _way_back(self, lengths: Sequence[int]) -> Undo | None:
        """None if shorter lengths are all that it takes. A row that begins does not read its states."""
        state, mixers = self._state, self._layout.mixers
        if not state.overwritten and not (mixers and any(lengths)):
            return None
        for undo in reversed(state.recording):
            if all(map(le, undo.lengths, lengths)):
                return undo
        cause = f"{'an eviction or a ring' if self._layout.evictor else 'the window'} has forgotten what they replaced"
        raise InputError(
            f"cannot crop {state.lengths[0] - lengths[0]} tokens: "
            f"{cause if state.overwritten else f'the state of {mixers[0].module} has taken them in'}. "
            "Fork the cache first, or call activate_past_recording(), after which each crop can "
            f"remove up to {LONGEST_CROP} of the tokens that came since the last."
        )

    # For the runtime.

    @property
    def _state(self) -> CacheState:
        if (state := self._latest).going_back:
            undo, room = state.going_back
            state.pool.resize(room)
            undo.truncate(state.pool, state.lengths)
            self._latest = replace(state, going_back=None)
        return self._latest

    def _all_or_nothing(self, call: Callable[[], Result]) -> Result:
        """Undoes all that `call` did to the cache if it raises. Not a `with` block, whose exit can be interrupted."""
        checkpoint = CacheCheckpoint(self)
        try:
            return call()
        except BaseException:
            checkpoint.restore()
            raise

    def _prepare(self, counts: Sequence[int]) -> Pool:
        """Make room for `counts` more tokens, which can then be written with no harm to any checkpoint or other row."""
        starts = self.lengths
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        self._layout.check_fits(max(ends))
        self._leave_checkpoints_after(starts)
        pool = self._state.pool
        pool.prepare(starts, ends, self._state.evicted)
        for checkpoint in self._sharing_checkpoints():
            checkpoint.undo = checkpoint.undo.protecting(pool, ends)
        return pool

    def _steps(
        self, counts: Sequence[int], chunk: int, image_spans: ImageSpans
    ) -> Iterator[tuple[Numbers, Numbers, dict[int, Replay] | None]]:
        """Cuts a prepared call into steps, and records those that a crop may undo: their starts, counts and replays."""
        layout, state = self._layout, self._state
        starts, ends = np.array(state.lengths), np.add(state.lengths, counts)
        is_recording = state.recording and (layout.mixers or ends.max() > layout.least_capacity)
        while (starts < ends).any():
            stops, is_near = np.minimum(starts + chunk, ends), (ends - starts).max() <= LONGEST_CROP
            if is_recording:  # A token that its own step replaces never reaches the ring, and could not come back.
                most = starts + layout.least_turn if is_near else np.maximum(ends - LONGEST_CROP, starts)
                stops = stops.clip(max=most)
            if layout.evictor:
                stops = stops.clip(max=[next_eviction(layout.evictor.periods, x) for x in starts.tolist()])
            if image_spans:
                stops = np.array(list(map(chunk_end, image_spans, starts, stops)))
            now, replays = stops - starts, dict[int, Replay]()
            if is_recording and is_near:
                rows = StateRows(starts.tolist(), now.tolist(), (now.cumsum() - now).tolist(), (), layout.device)
                self._latest = replace(state, recording=recorded(self._latest.recording, state.pool, rows, replays))
            elif is_recording:
                self._latest = replace(state, recording=(Undo(stops.tolist()),))
            yield starts, now, replays if is_recording and is_near else None
            for row in np.flatnonzero(now).tolist() if layout.evictor else ():
                self._evict(row, int(stops[row]), after_prompt=False)
            starts = stops

    def _evict_after_prompt(self) -> None:
        self._leave_checkpoints_after(lengths := self.lengths)
        for row in np.flatnonzero(lengths).tolist():
            self._evict(row, lengths[row], after_prompt=True)
        room = self._layout.room(lengths, lengths)
        self._latest.pool.resize({ring: slots for ring, slots in room.items() if ring.keep and not ring.every})
        self._latest = replace(self._latest, evicted=lengths)

    def _evict(self, row: int, length: int, after_prompt: bool) -> None:
        pool = self._latest.pool

        def evicted(state: CacheState) -> int:
            return state.evicted[row] if state.evicted else 0

        def protect(store: int, slots: Numbers) -> None:
            for checkpoint in self._sharing_checkpoints():
                checkpoint.undo = checkpoint.undo.before_any_eviction(pool, store, row, evicted(checkpoint.state))
            if not after_prompt:
                recording = (x.before_eviction(pool, store, row, length, slots) for x in self._latest.recording)
                self._latest = replace(self._latest, recording=tuple(recording))

        assert self._layout.evictor
        self._layout.evictor.run(pool, row, length, evicted(self._latest), after_prompt, protect)

    def _commit(self, counts: Sequence[int], columns: int, real: Tensor | None, image_spans: ImageSpans) -> None:
        """Count the tokens once they are written. `real` is None if no column was masked."""
        state = self._state
        lengths = tuple(length + count for length, count in zip(state.lengths, counts, strict=True))
        real_columns = state.real_columns + columns if real is None else int(real.all(0).flip(0).cumprod(0).sum())
        self._latest = CacheState(
            state.pool,
            lengths,
            state.columns + columns,
            real_columns,
            overwritten=state.overwritten or max(lengths) > self._layout.least_capacity,
            padding=state.padding.extended(real, state.columns),
            image_spans=remembered(image_spans, lengths),
            revision=state.revision if any(state.lengths) else self._layout.revision,
            recording=state.recording,
            evicted=state.evicted,
        )

    def _check_past(self, mask: Tensor, columns: int) -> None:
        """What a mask holds before its last `columns` is about the tokens that were fed before."""
        state = self._state
        if known := min(mask.shape[1] - columns, state.columns):
            state.padding.check(mask[:, -columns - known : -columns], state.columns)

    def _stop_recording(self) -> None:
        self._latest = replace(self._state, recording=())

    def _sharing_checkpoints(self) -> list["CacheCheckpoint"]:
        return [x for reference in self._checkpoints if (x := reference()) and x.state.pool is self._latest.pool]

    def _leave_checkpoints_after(self, lengths: Sequence[int]) -> None:
        """Before a write from `lengths` on. A checkpoint that a crop or a reset has gone back past keeps the pool."""
        if any(any(map(gt, x.state.lengths, lengths)) for x in self._sharing_checkpoints()):
            self._latest = replace(self._state, pool=self._state.pool.cloned())


class CacheCheckpoint:
    """A state that a cache can go back to, which voids any later checkpoint. It costs what is overwritten meanwhile."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.state = state = cache._state
        self.room = state.pool.room
        shortest = state.recording[0].lengths if state.recording else state.lengths
        self.undo = Undo(state.lengths, shortest if state.overwritten else (0,) * len(shortest))
        # Weak references, so that a checkpoint ends with the call that holds it, wherever that is interrupted.
        cache._checkpoints = [*(alive for alive in cache._checkpoints if alive()), weakref.ref(self)]

    def restore(self) -> None:
        self.cache._latest = replace(self.state, going_back=(self.undo, self.room))
        _ = self.cache._state  # Now, so that the memory is given back.


def empty(layout: Layout, batch: int) -> CacheState:
    lengths = (0,) * batch
    return CacheState(Pool.for_rows(layout, lengths), lengths)


def _whole(name: str, value: Any, least: int, most: int) -> int:
    """transformers gives some counts as tensors of one element."""
    return check_count(name, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value, most, least)
