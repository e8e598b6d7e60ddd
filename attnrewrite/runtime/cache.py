"""The KV cache. Its state is one immutable value, replaced only when a call has succeeded."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnrewrite.errors import InputError
from attnrewrite.files import PathLike
from attnrewrite.ir.specs import FULL, StoreSpec, ring_slots
from attnrewrite.limits import MOST_ROWS, check_count
from attnrewrite.runtime.layout import Layout, Tensors
from attnrewrite.runtime.padding import Padding

Result = TypeVar("Result")


@dataclass(frozen=True)
class State:
    stores: tuple[Tensors, ...]
    lengths: tuple[int, ...]
    """Real tokens that each row has been given."""
    columns: int = 0
    """Columns given, padding included. transformers counts these."""
    real_columns: int = 0
    """How many of the last columns were real in every row."""
    mark: tuple[int, ...] | None = None
    """While drafts are being checked, the lengths back to which `crop` must be able to go."""
    overwritten: bool = False
    """Some ring has gone round, so that older tokens cannot be brought back."""
    padding: Padding = field(default_factory=Padding)
    revision: int = 0
    """That of the model's weights when the first token came."""

    def survives(self, spec: StoreSpec, capacity: int, starts: Sequence[int], ends: Sequence[int]) -> bool:
        """Whether a store keeps all that this state needs, once each row's tokens `start` to `end` are written."""
        for length, mark, start, end in zip(self.lengths, self.mark or self.lengths, starts, ends, strict=True):
            spares_the_window = self.overwritten and spec.sinks + spec.reach - 1 + end - mark <= capacity
            if length and end > start and (start < length or (end > capacity and not spares_the_window)):
                return False
        return True


class Cache:
    """Keys and values for a batch of sequences. Make one with `fast.new_cache()`."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layout: Layout, batch_size: int, state: State | None = None) -> None:
        self._layout = layout
        self._checkpoints: list[weakref.ref[Checkpoint]] = []
        self._state = state or self._empty(batch_size)

    def _empty(self, batch: int) -> State:
        layout = self._layout
        try:
            stores = layout.spares.pop()
        except IndexError:
            stores = ()
        if not stores or len(stores[0][0]) != batch:
            layout.check_memory(layout.nbytes(0, batch), 0, batch)
            stores = tuple(layout.allocate(store, batch, layout.slots(store, 0)) for store in layout.stores)
        return State(stores, (0,) * batch)

    def __del__(self) -> None:
        if self._layout.buckets.max_length and hasattr(self, "_state") and self._state.mark is None:
            self._layout.spares[:] = [self._state.stores]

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
        return sum(tensor.nbytes for store in self._state.stores for tensor in store)

    def reset(self) -> None:
        """Forget everything."""
        keeps_memory = self._layout.buckets.max_length and self._state.mark is None
        self._state = (
            State(self._state.stores, (0,) * self.batch_size) if keeps_memory else self._empty(self.batch_size)
        )

    def fork(self) -> "Cache":
        """An independent copy."""
        state = self._state
        self._layout.check_memory(2 * self.nbytes, max(state.lengths), 2 * self.batch_size)
        return Cache(self._layout, self.batch_size, replace(state, stores=tuple(map(_cloned, state.stores))))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `fast.load_cache`. A failure leaves an existing file whole."""
        from attnrewrite.runtime.storage import save_cache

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
        self._layout.check_memory(self.nbytes // self.batch_size * len(rows), max(state.lengths), len(rows))
        index = torch.tensor(rows, device=self._layout.device)
        with torch.inference_mode(False):
            stores = tuple(tuple(tensor.index_select(0, index) for tensor in store) for store in state.stores)
        mark = state.mark and tuple(state.mark[row] for row in rows)
        lengths = tuple(state.lengths[row] for row in rows)
        self._state = replace(state, stores=stores, lengths=lengths, mark=mark, padding=state.padding.reordered(rows))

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
        columns, real_columns = state.columns - removed, state.real_columns - removed
        self._state = replace(
            state, lengths=lengths, columns=columns, real_columns=real_columns, mark=state.mark and lengths
        )

    # For the runtime.

    def _all_or_nothing(self, call: Callable[[], Result]) -> Result:
        """Undoes all that `call` did to the cache if it raises. Not a `with` block, whose exit can be interrupted."""
        checkpoint = Checkpoint(self)
        try:
            return call()
        except BaseException:
            checkpoint.restore()
            raise

    def _prepare(self, counts: Sequence[int], chunk: int) -> State:
        """The state with stores into which `counts` more tokens can go, `chunk` at a time, harming no checkpoint."""
        layout, state = self._layout, self._state
        lengths = [length + count for length, count in zip(state.lengths, counts, strict=True)]
        longest = max(lengths)
        layout.check_fits(longest)
        protected = max(length - mark for length, mark in zip(lengths, state.mark or state.lengths, strict=True))
        resized: dict[int, int] = {}
        overwritten = state.overwritten
        for index, (store, tensors) in enumerate(zip(layout.stores, state.stores, strict=True)):
            slots, capacity, spec = layout.slots(store, longest), tensors[0].shape[2], store.spec
            in_place = slots <= capacity
            if longest > slots:
                overwritten = True
                # A chunk's first query needs keys that its last would overwrite, and so does a rollback.
                in_place = in_place and spec.sinks + spec.reach - 1 + protected <= capacity
                at_once = protected if state.mark else min(protected, chunk)
                if spec.sinks + spec.reach - 1 + at_once > slots:
                    slots = ring_slots(spec.sinks, spec.reach - 1 + at_once)
            if not in_place:
                resized[index] = slots
        needed = sum(layout.stores[index].slot_bytes * slots for index, slots in resized.items())
        layout.check_memory(needed * len(lengths), longest, len(lengths))
        prepared = list(state.stores)
        for index, slots in resized.items():
            prepared[index] = layout.resized(layout.stores[index], prepared[index], slots, state.lengths)
        for reference in self._checkpoints:
            if checkpoint := reference():
                checkpoint.protect(prepared, state.lengths, lengths)
        return replace(state, stores=tuple(prepared), overwritten=overwritten)

    def _commit(self, state: State, counts: Sequence[int], columns: int, real: Tensor | None) -> None:
        """Take on a prepared `state` once its stores are written. `real` is None if no column was masked."""
        real_columns = state.real_columns + columns if real is None else int(real.all(0).flip(0).cumprod(0).sum())
        grown = replace(
            state,
            lengths=tuple(length + count for length, count in zip(state.lengths, counts, strict=True)),
            columns=state.columns + columns,
            real_columns=real_columns,
            padding=state.padding.extended(real, state.columns),
            revision=state.revision if any(state.lengths) else self._layout.revision,
        )
        self._state = self._narrowed(grown)

    def _check_past(self, mask: Tensor, columns: int) -> None:
        """What a mask holds before its last `columns` is about the tokens that were fed before."""
        state = self._state
        if known := min(mask.shape[1] - columns, state.columns):
            state.padding.check(mask[:, -columns - known : -columns], state.columns)

    def _narrowed(self, state: State) -> State:
        """With each ring back at its usual size."""
        if not state.overwritten:
            return state
        layout, stores = self._layout, []
        for store, tensors in zip(layout.stores, state.stores, strict=True):
            usual = min(
                ring_slots(store.spec.sinks, store.spec.reach), layout.buckets.most_slots or tensors[0].shape[2]
            )
            fits = state.mark is not None or tensors[0].shape[2] <= usual
            stores.append(tensors if fits else layout.resized(store, tensors, usual, state.lengths))
        return replace(state, stores=tuple(stores))

    def _stop_recording(self) -> None:
        self._state = self._narrowed(replace(self._state, mark=None))


class Checkpoint:
    """A state that a cache can go back to. It shares the cache's stores, and copies one only before a harmful write."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.state = cache._state
        # Weak references, so that a checkpoint ends with the call that holds it, wherever that is interrupted.
        cache._checkpoints = [*(alive for alive in cache._checkpoints if alive()), weakref.ref(self)]

    def protect(self, written: Sequence[Tensors], starts: Sequence[int], ends: Sequence[int]) -> None:
        state = self.state
        stores = tuple(
            own if own is not target or state.survives(store.spec, own[0].shape[2], starts, ends) else _cloned(own)
            for store, own, target in zip(self.cache._layout.stores, state.stores, written, strict=True)
        )
        self.state = replace(state, stores=stores)

    def restore(self) -> None:
        self.cache._state = self.state


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def _whole(name: str, value: Any, least: int, most: int) -> int:
    """transformers gives some counts as tensors of one element."""
    return check_count(name, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value, most, least)


def _cloned(tensors: Tensors) -> Tensors:
    with torch.inference_mode(False):
        return tuple(tensor.clone() for tensor in tensors)
