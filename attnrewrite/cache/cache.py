"""The KV cache. Its state is one immutable value, and a call that fails goes back to the one before."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnrewrite.cache.checkpoint import Checkpoint
from attnrewrite.cache.image_spans import remembered
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.seats import Held, Seats, Tensors, cloned
from attnrewrite.cache.state import State
from attnrewrite.cache.tape import LONGEST_CROP, Tape
from attnrewrite.errors import InputError
from attnrewrite.ir.specs import FULL, StoreSpec, ring_slots
from attnrewrite.support.devices import to_device
from attnrewrite.support.files import PathLike
from attnrewrite.support.limits import MOST_ROWS, check_count

Result = TypeVar("Result")


class Cache:
    """Keys and values for a batch of sequences, and a hybrid's states. Make one with `fast.new_cache()`."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layout: Layout, batch_size: int, state: State | None = None) -> None:
        self._layout = layout
        self._checkpoints: list[weakref.ref[Checkpoint]] = []
        self._state = state or self._empty(batch_size)

    def _empty(self, batch: int) -> State:
        layout, lengths = self._layout, (0,) * batch
        try:
            stores = layout.spares.pop()
        except IndexError:
            stores = ()
        if not stores or len(stores[0].seats.slots) != batch:
            layout.check_memory(layout.nbytes(0, batch), 0, batch)
            seats = {spec: layout.seats(spec, lengths) for spec in layout.kinds}
            stores = tuple(layout.empty(store, seats[store.spec]) for store in layout.stores)
        return State(stores, lengths, mixers=layout.empty_states(batch))

    def __del__(self) -> None:
        if self._layout.buckets.max_length and hasattr(self, "_latest") and self._latest.mark is None:
            self._layout.spares[:] = [self._latest.stores]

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
        return sum(tensor.nbytes for tensor in self._state.tensors)

    def reset(self) -> None:
        """Forget everything."""
        state, batch = self._state, self.batch_size
        keeps_memory = self._layout.buckets.max_length and state.mark is None
        self._state = State(state.stores, (0,) * batch, mixers=state.mixers) if keeps_memory else self._empty(batch)

    def fork(self) -> "Cache":
        """An independent copy."""
        state = self._state
        self._layout.check_memory(2 * self.nbytes, max(state.lengths), 2 * self.batch_size)
        stores = tuple(map(Held.cloned, state.stores))
        return Cache(self._layout, self.batch_size, replace(state, stores=stores, mixers=cloned(state.mixers)))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `fast.load_cache`. A failure leaves an existing file whole."""
        from attnrewrite.cache.storage import save_cache

        save_cache(path, self._layout, self._state)

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: Any) -> "Cache":
        return self.fork()

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, nbytes={self.nbytes})"

    # What transformers' generate expects of a cache.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._state.columns

    def reorder_cache(self, beam_idx: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of row `beam_idx[i]`."""
        state = self._state
        check_count("the number of rows in beam_idx", len(beam_idx), MOST_ROWS)
        rows = [_whole("a row in beam_idx", row, 0, self.batch_size - 1) for row in _plain(beam_idx)]
        lengths = tuple(state.lengths[row] for row in rows)
        self._check_memory([sum(store.seats.slots[row] for row in rows) for store in state.stores], lengths)
        stores = tuple(store.reordered(rows) for store in state.stores)
        mark = state.mark and tuple(state.mark[row] for row in rows)
        with torch.inference_mode(False):
            mixers = tuple(own.index_select(0, to_device(rows, own.device)) for own in state.mixers)
        padding, image_spans = (
            state.padding.reordered(rows),
            state.image_spans and tuple(state.image_spans[row] for row in rows),
        )
        self._state = replace(
            state,
            stores=stores,
            lengths=lengths,
            mark=mark,
            padding=padding,
            mixers=mixers,
            tape=None,
            image_spans=image_spans,
        )

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, keep what `crop` needs to undo the tokens added since the last crop."""
        self._state = replace(self._state, mark=self._state.mark or self._state.lengths)

    def crop(self, tokens: int) -> None:
        """Remove the last `-tokens` tokens. A positive count keeps that many columns, and 0 removes nothing."""
        state = self._state
        tokens = _whole("the count given to crop", tokens, -FULL, FULL)
        removed = -tokens if tokens <= 0 else max(state.columns - tokens, 0)
        lengths = tuple(length - removed for length in state.lengths)
        if removed > state.real_columns:
            raise InputError(f"cannot crop {removed} tokens: only the last {state.real_columns} are real in every row")
        if state.overwritten and any(
            length < mark for length, mark in zip(lengths, state.mark or state.lengths, strict=True)
        ):
            raise InputError(
                f"cannot crop {removed} tokens: the window has forgotten what they replaced. Fork the cache first."
            )
        if any(x.first < length < x.stop for row, length in zip(state.image_spans, lengths, strict=False) for x in row):
            raise InputError(f"cannot crop {removed} tokens: that would leave part of an image. Crop all of it.")
        state = replace(
            state, mixers=self._states_at(lengths), tape=None, image_spans=remembered(state.image_spans, lengths)
        )
        columns, real_columns = state.columns - removed, state.real_columns - removed
        self._state = replace(
            state, lengths=lengths, columns=columns, real_columns=real_columns, mark=state.mark and lengths
        )

    def _states_at(self, lengths: tuple[int, ...]) -> Tensors:
        state = self._state
        if not state.mixers or lengths == state.lengths or not any(lengths):
            return state.mixers
        if state.tape is None or (earlier := state.tape.states_at(lengths)) is None:
            raise InputError(
                f"cannot crop {state.lengths[0] - lengths[0]} tokens: the state of {self._layout.mixers[0].module} has "
                "taken them in. Fork the cache first, or call activate_past_recording(), after which each crop can "
                f"remove up to {LONGEST_CROP} of the tokens that came since the last."
            )
        return earlier

    # For the runtime.

    @property
    def _state(self) -> State:
        if self._latest.repairs:
            self._repair()
        return self._latest

    @_state.setter
    def _state(self, state: State) -> None:
        self._latest = state

    def _all_or_nothing(self, call: Callable[[], Result]) -> Result:
        """Undoes all that `call` did to the cache if it raises. Not a `with` block, whose exit can be interrupted."""
        checkpoint = Checkpoint(self)
        try:
            return call()
        except BaseException:
            checkpoint.restore()
            raise

    def _prepare(self, counts: Sequence[int]) -> State:
        """Make room for `counts` more tokens, which can then be written with no harm to any checkpoint."""
        layout, starts = self._layout, self.lengths
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        layout.check_fits(max(ends))
        wanted = {spec: self._seats(spec, ends) for spec in layout.kinds}
        self._reseat([wanted[store.spec] for store in layout.stores], ends)
        state = self._state
        for checkpoint in self._live_checkpoints():
            checkpoint.protect(state.stores, starts, ends)
            if state.mixers and any(counts):
                checkpoint.protect_states(state.mixers)
        if state.mark and state.mixers:
            state = replace(state, tape=Tape(len(state.mixers)) if state.tape is None else state.tape.copy())
        return replace(state, overwritten=state.overwritten or max(ends) > min(map(layout.capacity, layout.kinds)))

    def _seats(self, spec: StoreSpec, ends: Sequence[int]) -> Seats:
        """What rows of these lengths need. A crop gives no memory back, since the next tokens would want it again."""
        layout, state = self._layout, self._state
        own, capacity = state.stores[layout.kinds[spec][0]].seats, layout.capacity(spec)
        if state.mark:
            capacity = own.capacity
            # A crop back to the mark needs the window as it was there.
            reach = spec.reach - 1 + max(end - mark for end, mark in zip(ends, state.mark, strict=True))
            if max(ends) > layout.capacity(spec) and spec.sinks + reach > capacity:
                capacity = ring_slots(spec.sinks, reach)
        if capacity == own.capacity and all(
            min(end, capacity) <= has for end, has in zip(ends, own.slots, strict=True)
        ):
            return own
        return layout.seats(spec, list(map(max, ends, own.slots)), capacity)

    def _reseat(self, wanted: Sequence[Seats], lengths: Sequence[int]) -> None:
        """One store at a time moves and is let go, so the cache is never there twice."""
        if moving := [index for index, store in enumerate(self._state.stores) if store.seats != wanted[index]]:
            self._check_memory([sum(seats.slots) for seats in wanted], lengths)
        for index in moving:
            self._move(index, wanted[index])

    def _move(self, index: int, seats: Seats) -> None:
        state = self._latest
        old = state.stores[index]
        new = old.moved(seats, self._layout.stores[index].spec, state.lengths)
        for checkpoint in self._live_checkpoints():
            checkpoint.follow(index, old, new)
        self._latest = replace(state, stores=(*state.stores[:index], new, *state.stores[index + 1 :]))

    def _repair(self) -> None:
        for index, (seats, saved) in enumerate(self._latest.repairs):
            held = self._latest.stores[index]
            for rows, slot, tensors in saved:
                held.write(rows, slot, tensors)
            if held.seats != seats:
                self._move(index, seats)
        self._latest = replace(self._latest, repairs=())

    def _live_checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for reference in self._checkpoints if (checkpoint := reference())]

    def _check_memory(self, slots: Sequence[int], lengths: Sequence[int]) -> None:
        needed = sum(store.slot_bytes * count for store, count in zip(self._layout.stores, slots, strict=True))
        self._layout.check_memory(needed + len(lengths) * self._layout.state_bytes, max(lengths), len(lengths))

    def _commit(self, state: State, counts: Sequence[int], columns: int, real: Tensor | None) -> None:
        """Take on a prepared `state` once its stores are written. `real` is None if no column was masked."""
        real_columns = state.real_columns + columns if real is None else int(real.all(0).flip(0).cumprod(0).sum())
        self._state = replace(
            state,
            lengths=tuple(length + count for length, count in zip(state.lengths, counts, strict=True)),
            columns=state.columns + columns,
            real_columns=real_columns,
            padding=state.padding.extended(real, state.columns),
            revision=state.revision if any(state.lengths) else self._layout.revision,
        )

    def _check_past(self, mask: Tensor, columns: int) -> None:
        """What a mask holds before its last `columns` is about the tokens that were fed before."""
        state = self._state
        if known := min(mask.shape[1] - columns, state.columns):
            state.padding.check(mask[:, -columns - known : -columns], state.columns)

    def _stop_recording(self) -> None:
        """Rings go back to their usual size."""
        self._state = replace(self._state, mark=None, tape=None)
        self._prepare([0] * self.batch_size)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def _whole(name: str, value: Any, least: int, most: int) -> int:
    """transformers gives some counts as tensors of one element."""
    return check_count(name, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value, most, least)
