"""How many slots each store of a cache has, and the limits on that."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from attnrewrite.cache.allocator import STATES, Ring
from attnrewrite.errors import ContextOverflow, InputError
from attnrewrite.ir.program import Limit, Mixer, Store
from attnrewrite.ir.specs import FULL, PAGE, Retention, ring_slots
from attnrewrite.passes.buckets import Buckets

if TYPE_CHECKING:
    from attnrewrite.cache.evictor import Evictor

Room = Mapping[Ring, tuple[int, ...]]
"""The slots of each row of a cache, in each KV group."""


@dataclass
class Layout:
    """What the caches of one compiled model have in common."""

    stores: tuple[Store, ...]
    mixers: tuple[Mixer, ...]
    buckets: Buckets
    limit: Limit
    device: torch.device
    is_regular: bool = False
    """The backend pads, so every row has as many slots as the longest."""
    spares: list[Any] = field(default_factory=list)
    """Under `max_length`, the tensors of a dropped cache stay here for the next one."""
    provenance: Any = None
    """The Provenance whose digests a saved cache carries."""
    evictor: "Evictor | None" = None
    """If any store evicts."""

    @property
    def state_bytes(self) -> int:
        """Of one row, in all mixers."""
        return sum(mixer.nbytes for mixer in self.mixers)

    @cached_property
    def rings(self) -> list[Ring]:
        """That of each store, and in a hybrid that of the states."""
        specs = (store.spec for store in self.stores)
        return [Ring(x.sinks, self.capacity(x), x.keep, x.every) for x in specs] + [STATES] * bool(self.mixers)

    @cached_property
    def slot_bytes(self) -> list[int]:
        """In the order of `rings`."""
        return [store.slot_bytes for store in self.stores] + [self.state_bytes] * bool(self.mixers)

    @property
    def revision(self) -> int:
        """Changes whenever the model's weights are seen to."""
        return 0 if self.provenance is None else int(self.provenance.watch.revision)

    @cached_property
    def kinds(self) -> dict[Retention, list[int]]:
        """The numbers of the stores that have each spec. Their rows lie alike, and share a page table."""
        specs = [store.spec for store in self.stores]
        return {spec: [index for index, own in enumerate(specs) if own == spec] for spec in dict.fromkeys(specs)}

    @cached_property
    def largest_ring(self) -> int:
        return max((ring_slots(spec.sinks, spec.reach) for spec in self.kinds), default=1)

    @cached_property
    def least_capacity(self) -> int:
        """A longer row has gone round some ring, or has evicted by itself."""
        return min((spec.every - 1 if spec.every else self.capacity(spec) for spec in self.kinds), default=FULL)

    @cached_property
    def least_turn(self) -> int:
        """The most tokens that take no ring round more than once."""
        return min((x.capacity - x.sinks for x in self.rings if x.capacity > x.sinks), default=FULL)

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
        self.check_limit(length)

    def check_limit(self, length: int) -> None:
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

    def capacity(self, spec: Retention) -> int:
        """The most slots that a row has in these stores."""
        return min(ring_slots(spec.sinks, spec.reach), self.buckets.most_slots or FULL)

    def slots(self, spec: Retention, length: int) -> int:
        """Those of a row that holds `length` tokens."""
        return min(self._bucket(length), self.capacity(spec))

    def room(self, lengths: Sequence[int], evicted: Sequence[int] = ()) -> Room:
        """What rows of these lengths need."""
        buckets = [self._bucket(max(lengths))] * len(lengths) if self.is_regular else list(map(self._bucket, lengths))
        room = {ring: tuple(min(x, ring.capacity) if ring != STATES else 1 for x in buckets) for ring in {*self.rings}}
        for ring in room if any(evicted) else ():
            if ring.keep and not ring.every:  # What has been kept is not rounded up to a bucket.
                rows = zip(lengths, evicted, room[ring], strict=True)
                room[ring] = tuple(
                    min(ring.pages(min(at, ring.keep)) * PAGE + self._bucket(n - at), most) for n, at, most in rows
                )
        return room

    def check_room(self, room: Room, lengths: Sequence[int]) -> None:
        needed = sum(size * sum(room[ring]) for ring, size in zip(self.rings, self.slot_bytes, strict=True))
        self.check_memory(needed, max(lengths), len(lengths))

    def nbytes(self, length: int, batch: int) -> int:
        in_stores = sum(store.slot_bytes * self.slots(store.spec, length) for store in self.stores)
        return batch * (in_stores + self.state_bytes)

    def _bucket(self, length: int) -> int:
        return self.buckets.max_length or (self.buckets.round_up(length) if length else 0)
