"""Who has which page of the stores that share one ring."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush

from attnrewrite.backends.pages import PAGE
from attnrewrite.cache.geometry import STATES, Ring
from attnrewrite.ir.specs import StoreSpec

Copy = tuple[int, int]
"""A page, and the page that it is copied to."""


class KvGroup:
    """A page is named by its first slot. It is free, in use by jobs, or idle: held only by prefixes."""

    def __init__(self, ring: Ring, count: int) -> None:
        self.ring, self.count = ring, count
        self.free = list(range(0, count * PAGE, PAGE))
        """A heap, so that a job's pages tend to be neighbours."""
        self.users = Counter[int]()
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
        """Let a prefix hold pages that a job is using."""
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

    def needed(self, table: Sequence[int], start: int, stop: int) -> int:
        """How many pages must be available for `prepare`."""
        shared = sum(self.users[table[index]] > 1 for index in self._overwritten(table, start, stop))
        return shared + max(self.ring.pages(stop) - len(table), 0)

    def prepare(self, table: list[int], start: int, stop: int, ahead: int) -> list[Copy]:
        """Give a job pages of its own for tokens `start` to `stop`. If its table grows, it does so up to `ahead`."""
        copies = []
        for index in self._overwritten(table, start, stop):
            page = table[index]
            if self.users[page] > 1 or (page in self._holders and self.available):
                (table[index],) = self._take(1)
                copies.append((page, table[index]))
                self.release([page])
            else:
                self._evict(page)
        if len(table) < self.ring.pages(stop):
            table += self._take(min(self.ring.pages(ahead) - len(table), self.available))
        return copies

    def _overwritten(self, table: Sequence[int], start: int, stop: int) -> list[int]:
        """The places in the table where these tokens replace older ones."""
        if self.ring == STATES:
            return list(range(len(table)))
        sinks, capacity = self.ring
        if stop <= capacity:
            return []
        start = max(start, capacity)
        runs = StoreSpec(sinks).runs(start, min(stop, start + capacity - sinks), capacity)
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
