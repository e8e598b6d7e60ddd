"""How many slots each store of a cache has, and moving tokens between stores of different sizes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attnrewrite.errors import ContextOverflow, InputError
from attnrewrite.ir.program import Limit, Store
from attnrewrite.ir.specs import FULL, ring_slots
from attnrewrite.passes.buckets import Buckets

Tensors = tuple[Tensor, ...]


@dataclass
class Layout:
    """What the caches of one compiled model have in common."""

    stores: tuple[Store, ...]
    buckets: Buckets
    limit: Limit
    device: torch.device
    spares: list[tuple[Tensors, ...]] = field(default_factory=list)
    """Under `max_length`, the tensors of a dropped cache wait here for the next one."""
    owner: Any = None
    """The Owner whose digests a saved cache carries."""

    @property
    def revision(self) -> int:
        """Changes whenever the model's weights are seen to."""
        return 0 if self.owner is None else int(self.owner.watch.revision)

    @cached_property
    def largest_ring(self) -> int:
        return max(ring_slots(store.spec.sinks, store.spec.reach) for store in self.stores)

    @cached_property
    def _most_in_cache(self) -> int:
        """A cache whose every window fits never fills."""
        most = self.buckets.most_slots or FULL
        return most if any(store.spec.sinks + store.spec.reach > most for store in self.stores) else FULL

    @property
    def most_tokens(self) -> int:
        return min(self._most_in_cache, self.limit.tokens)

    def check_fits(self, length: int) -> None:
        if length > (most := self._most_in_cache) and most < FULL:
            key = "max_length" if self.buckets.max_length else "lengths"
            raise ContextOverflow(
                f"{length} tokens are needed and the cache holds {most}. "
                f"Raise buckets.{key}, or add a window that fits."
            )
        if length > self.limit.tokens:
            advice = "Set buckets.max_length to the length you need" if self.limit.movable else "Use fewer tokens"
            raise ContextOverflow(
                f"{length} tokens are needed and the model allows {self.limit.tokens}: {self.limit.reason}. "
                f"{advice}, or a window with cache positions if the model can have them."
            )

    def check_memory(self, needed: int, length: int, batch: int) -> None:
        """Refuse more bytes than the device has in all, before the system kills the process for them."""
        if self._memory is not None and needed > self._memory:
            raise InputError(
                f"{batch:,} rows of {self.buckets.max_length or length:,} tokens need {needed / 2**30:,.1f} GiB with "
                f"these buckets, and {self.device} has {self._memory / 2**30:,.1f} GiB in all. "
                "Use fewer rows or tokens, smaller buckets, or a window."
            )

    @cached_property
    def _memory(self) -> int | None:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        if self.device.type == "cpu" and hasattr(os, "sysconf"):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return None

    def slots(self, store: Store, length: int) -> int:
        """The slots that `store` has between calls, when the longest row holds `length` tokens."""
        wanted = self.buckets.max_length or (self.buckets.round_up(length) if length else 0)
        return min(wanted, ring_slots(store.spec.sinks, store.spec.reach))

    def nbytes(self, length: int, batch: int) -> int:
        return batch * sum(store.slot_bytes * self.slots(store, length) for store in self.stores)

    def allocate(self, store: Store, batch: int, slots: int) -> Tensors:
        # Ordinary tensors even under inference_mode, so that a cache can be used on both sides of it.
        with torch.inference_mode(False):
            shapes = (((batch, store.heads, slots, size), dtype) for _, size, dtype in store.parts)
            return tuple(torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in shapes)

    def resized(self, store: Store, old: Tensors, slots: int, lengths: Sequence[int]) -> Tensors:
        """New tensors with `slots` slots, holding the sinks and as many of the latest tokens as both sizes allow."""
        new, spec, capacity = self.allocate(store, len(lengths), slots), store.spec, old[0].shape[2]
        for row, length in enumerate(lengths):
            kept = min(capacity, slots)
            ranges = [(0, length)] if length <= kept else [(0, spec.sinks), (length - kept + spec.sinks, length)]
            for token, source, count in (run for first, stop in ranges for run in spec.runs(first, stop, capacity)):
                for moved, target, run in spec.runs(token, token + count, slots):
                    for into, out_of in zip(new, old, strict=True):
                        into[row].narrow(1, target, run).copy_(out_of[row].narrow(1, source + moved - token, run))
        return new
