"""The KV cache. Its state is one immutable value, replaced only when a call has succeeded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnrewrite.errors import InputError
from attnrewrite.files import PathLike
from attnrewrite.ir.specs import ring_slots
from attnrewrite.runtime.layout import Layout, Tensors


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


class Cache:
    """Keys and values for a batch of sequences. Make one with `fast.new_cache()`."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layout: Layout, batch_size: int) -> None:
        self._layout = layout
        self._overwritten = False
        """Some ring has gone round, so that older tokens cannot be brought back."""
        self._state = self._empty(batch_size)

    def _empty(self, batch: int) -> State:
        layout = self._layout
        try:
            stores = layout.spares.pop()
        except IndexError:
            stores = ()
        if not stores or len(stores[0][0]) != batch:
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
        self._overwritten = False

    def fork(self) -> "Cache":
        """An independent copy."""
        fork = object.__new__(Cache)
        fork._layout, fork._overwritten = self._layout, self._overwritten
        fork._state = replace(self._state, stores=tuple(map(_cloned, self._state.stores)))
        return fork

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
        state, rows = self._state, torch.as_tensor(beam_idx).tolist()
        index = torch.tensor(rows, device=self._layout.device)
        with torch.inference_mode(False):
            stores = tuple(tuple(tensor.index_select(0, index) for tensor in store) for store in state.stores)
        mark = state.mark and tuple(state.mark[row] for row in rows)
        self._state = replace(state, stores=stores, lengths=tuple(state.lengths[row] for row in rows), mark=mark)

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, keep what `crop` needs to undo the tokens added since the last crop."""
        self._state = replace(self._state, mark=self._state.mark or self._state.lengths)

    def crop(self, tokens: int) -> None:
        """Remove the last `-tokens` tokens. A positive count keeps that many columns, and 0 removes nothing."""
        state, tokens = self._state, int(tokens)
        removed = -tokens if tokens <= 0 else max(state.columns - tokens, 0)
        lengths = tuple(length - removed for length in state.lengths)
        if removed > state.real_columns:
            raise InputError(f"cannot crop {removed} tokens: only the last {state.real_columns} are real in every row")
        if self._overwritten and any(
            length < mark for length, mark in zip(lengths, state.mark or state.lengths, strict=True)
        ):
            raise InputError(
                f"cannot crop {removed} tokens: the window has forgotten what they replaced. Fork the cache first."
            )
        columns, real_columns = state.columns - removed, state.real_columns - removed
        self._state = State(state.stores, lengths, columns, real_columns, state.mark and lengths)

    # For the runtime.

    def _prepare(self, counts: Sequence[int], chunk: int) -> tuple[Tensors, ...]:
        """Stores into which `counts` more tokens can go, `chunk` at a time, without harm to the present state."""
        layout, state = self._layout, self._state
        lengths = [length + count for length, count in zip(state.lengths, counts, strict=True)]
        longest = max(lengths)
        layout.check_fits(longest)
        protected = max(length - mark for length, mark in zip(lengths, state.mark or state.lengths, strict=True))
        prepared = []
        for store, tensors in zip(layout.stores, state.stores, strict=True):
            slots, capacity, spec = layout.slots(store, longest), tensors[0].shape[2], store.spec
            in_place = slots <= capacity
            if longest > slots:
                self._overwritten = True
                # A chunk's first query needs keys that its last would overwrite, and so does a rollback.
                in_place = in_place and spec.sinks + spec.reach - 1 + protected <= capacity
                at_once = protected if state.mark else min(protected, chunk)
                if spec.sinks + spec.reach - 1 + at_once > slots:
                    slots = ring_slots(spec.sinks, spec.reach - 1 + at_once)
            prepared.append(tensors if in_place else layout.resized(store, tensors, slots, state.lengths))
        return tuple(prepared)

    def _commit(self, stores: tuple[Tensors, ...], counts: Sequence[int], columns: int, real_columns: int) -> None:
        state = self._state
        lengths = tuple(length + count for length, count in zip(state.lengths, counts, strict=True))
        real_columns += state.real_columns if real_columns == columns else 0
        self._state = self._narrowed(State(stores, lengths, state.columns + columns, real_columns, state.mark))

    def _narrowed(self, state: State) -> State:
        """With each ring back at its usual size."""
        if not self._overwritten:
            return state
        layout, stores = self._layout, []
        for store, tensors in zip(layout.stores, state.stores, strict=True):
            usual = min(
                ring_slots(store.spec.sinks, store.spec.reach), layout.buckets.most_slots or tensors[0].shape[2]
            )
            fits = state.mark is not None or tensors[0].shape[2] <= usual
            stores.append(tensors if fits else layout.resized(store, tensors, usual, state.lengths))
        return replace(state, stores=tuple(stores))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Several calls that succeed together or leave the cache as it was."""
        before, overwritten = self._state, self._overwritten
        layout, longest = self._layout, self._layout.limit.tokens
        # Full stores are only appended to, so the old lengths restore them. A ring needs a copy.
        saved = tuple(
            _cloned(tensors) if store.spec.reach < longest and any(before.lengths) else tensors
            for store, tensors in zip(layout.stores, before.stores, strict=True)
        )
        try:
            yield
        except BaseException:
            self._state, self._overwritten = replace(before, stores=saved), overwritten
            raise
        if before.mark is None:
            self._stop_recording()

    def _stop_recording(self) -> None:
        self._state = self._narrowed(replace(self._state, mark=None))


def _cloned(tensors: Tensors) -> Tensors:
    with torch.inference_mode(False):
        return tuple(tensor.clone() for tensor in tensors)
