"""Hands out pages, and counts who shares each. It touches no tensor."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from attnrewrite.ir.specs import FULL, PAGE, Retention

Copy = tuple[int, int]
"""A page, and the page that it is copied to."""


class Ring(NamedTuple):
    """How a row's tokens go round its slots."""

    sinks: int = 0
    capacity: int = FULL
    keep: int = 0
    every: int = 0
    """These two are as in `Retention`. A row that evicts never goes round."""

    def held(self, length: int, evicted: int = 0) -> int:
        return Retention(keep=self.keep, every=self.every).held(length, evicted) if self.keep else length

    @property
    def lasting(self) -> int:
        """Up to this length, a page that a row has filled stays as it is."""
        return 0 if self.keep else self.capacity

    def peak(self, start: int, stop: int, evicted: int) -> int:
        """Enough slots, short of the capacity, for a row to grow from `start` to `stop`."""
        return stop if self.every else self.held(start, evicted) + stop - start

    @property
    def page_size(self) -> int:
        return PAGE if self.capacity else 1

    def pages(self, length: int) -> int:
        """The pages of a row with `length` tokens."""
        return -(-min(length, self.capacity or 1) // PAGE)


STATES = Ring(capacity=0)
"""Mixers' states are like a ring that has always gone round. A row has one page of one slot: its state index."""


class KvGroup:
    """The pages of all stores with one ring, in which a row has one page table.

    A page is named by its first slot. It is free, in use by rows, or idle: held only by prefixes.
    """

    def __init__(self, ring: Ring, count: int, used: Iterable[int] = ()) -> None:
        """`used` names a page once for each row that has it already."""
        self.ring, self.count = ring, count
        self.users = Counter(used)
        self.free = [page for page in range(0, count * ring.page_size, ring.page_size) if page not in self.users]
        """A heap, so that a row's pages tend to be neighbours."""
        self.idle = OrderedDict[int, None]()
        """The least recently used comes first."""
        self.prefixes: dict[bytes, Sequence[int]] = {}
        self._holders: dict[int, set[bytes]] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1
            self.idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # The end of a prefix is of no use without its start, so it must be the first to go.
        for page in reversed(pages):
            self.users[page] -= 1
            if self.users[page]:
                continue
            del self.users[page]
            if page in self._holders:
                self.idle[page] = None
            else:
                heappush(self.free, page)

    def remember(self, digest: bytes, pages: Sequence[int]) -> None:
        """Let a prefix hold pages that a row is using."""
        self.forget(digest)
        self.prefixes[digest] = pages
        for page in pages:
            self._holders.setdefault(page, set()).add(digest)

    def forget(self, digest: bytes) -> None:
        for page in self.prefixes.pop(digest, ()):
            self._holders[page].remove(digest)
            if not self._holders[page]:
                del self._holders[page]
                if page in self.idle:
                    del self.idle[page]
                    heappush(self.free, page)

    def needed(self, table: Sequence[int], start: int, stop: int, evicted: int = 0) -> int:
        """How many pages must be available for `prepare`."""
        shared = sum(self.users[table[index]] > 1 for index in self._written(table, start, stop, evicted))
        return shared + max(self.ring.pages(self.ring.peak(start, stop, evicted)) - len(table), 0)

    def prepare(self, table: list[int], start: int, stop: int, ahead: int, evicted: int = 0) -> list[Copy]:
        """Give a row pages of its own for tokens `start` to `stop`. If its table grows, it does so up to `ahead`."""
        copies = []
        for index in self._written(table, start, stop, evicted):
            page = table[index]
            if self.users[page] > 1 or (page in self._holders and self.available):
                (table[index],) = self._take(1)
                copies.append((page, table[index]))
                self.release([page])
            elif page in self._holders:
                self._evict(page)
        stop, ahead = (self.ring.peak(start, end, evicted) for end in (stop, ahead))
        if len(table) < self.ring.pages(stop):
            table += self._take(min(self.ring.pages(ahead) - len(table), self.available))
        return copies

    def trim(self, table: list[int], length: int) -> None:
        """Frees the pages that a row no longer needs once it has evicted at this length."""
        kept = self.ring.pages(self.ring.held(length, length))
        self.release(table[kept:])
        del table[kept:]

    def _written(self, table: Sequence[int], start: int, stop: int, evicted: int) -> Sequence[int]:
        """The places in the table that these tokens go to, or that an eviction among them changes."""
        sinks, capacity, keep, every = self.ring
        if self.ring == STATES or (every and start // every < stop // every):
            return range(len(table))
        if keep:
            kept = range(min(self.ring.pages(keep), len(table)) if not every and start < evicted <= stop else 0)
            held = self.ring.held(start, evicted)
            return sorted({*kept, *range(held // PAGE, min(self.ring.pages(held + stop - start), len(table)))})
        if stop <= capacity:
            return range(start // PAGE, min(-(-stop // PAGE), len(table)))
        runs = Retention(sinks).runs(start, min(stop, max(start, capacity) + capacity - sinks), capacity)
        places = {place for _, slot, count in runs for place in range(slot // PAGE, self.ring.pages(slot + count))}
        return sorted(place for place in places if place < len(table))

    def _take(self, count: int) -> list[int]:
        while len(self.free) < count:
            self._evict(next(iter(self.idle)))
        pages = [heappop(self.free) for _ in range(count)]
        self.use(pages)
        return pages

    def _evict(self, page: int) -> None:
        for digest in list(self._holders.get(page, ())):
            self.forget(digest)
