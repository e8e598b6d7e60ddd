"""Finds the pages that earlier jobs have computed for the same first tokens.

A prefix is a whole number of pages long, and is known by a digest of its salt, its tokens and its images. Until a ring
has gone round, each prefix holds its last page, and the shorter ones hold the rest. After that it needs a snapshot: all
the ring's pages as they were at that very length. A store that evicts always does.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

from attnrewrite.cache.allocator import KvGroup
from attnrewrite.engine.jobs import Job
from attnrewrite.ir.specs import PAGE

_MOST_SEEN = 2**14


def extended(digest: bytes, job: Job, length: int) -> bytes:
    """The digest of the job's first `length` tokens, from that of one page fewer."""
    images = (span.key for span in job.image_spans if span.first < length and span.stop > length - PAGE)
    return sha256(b"".join([digest, array("q", job.tokens[length - PAGE : length]).tobytes(), *images])).digest()


class Prefixes:
    def __init__(self, groups: Sequence[KvGroup]) -> None:
        self.groups = groups
        self._era = 0
        self._passing: dict[bytes, list[KvGroup]] = {}
        """Snapshots that their jobs will replace with later ones, unless another job has wanted them by then."""
        self._seen = OrderedDict[bytes, None]()

    def root(self, salt: str) -> bytes:
        """The digest of no tokens."""
        # Hashed twice, so that no salt can spell out another's digest and a page of tokens.
        return sha256(sha256(f"{self._era} {salt}".encode(errors="surrogatepass")).digest()).digest()

    def clear(self) -> None:
        """Also, no later job will match what the running ones go on to compute."""
        self._era += 1
        for group in self.groups:
            for digest in list(group.prefixes):
                group.forget(digest)

    def longest(self, digests: Sequence[bytes]) -> int:
        """The most pages that every KV group can supply. `digests[n]` is that of the first n pages."""
        unbroken = [len(list(takewhile(group.prefixes.__contains__, digests[1:]))) for group in self.groups]

        def is_held(pages: int) -> bool:
            return all(
                pages <= held if pages * PAGE <= group.ring.lasting else digests[pages] in group.prefixes
                for group, held in zip(self.groups, unbroken, strict=True)
            )

        return next(filter(is_held, reversed(range(len(digests)))))

    def tables(self, digests: Sequence[bytes]) -> list[list[int]]:
        """Each KV group's pages for the last of these prefixes."""
        self._passing.pop(digests[-1], None)
        length = (len(digests) - 1) * PAGE
        holders = (digests[1:] if length <= group.ring.lasting else digests[-1:] for group in self.groups)
        return [
            [page for digest in own for page in group.prefixes[digest]]
            for group, own in zip(self.groups, holders, strict=True)
        ]

    def branch(self, digests: Sequence[bytes]) -> int:
        """Note a prompt, and return the most pages that it shares with a recent one. More are likely to share those."""
        shared = next((pages for pages in reversed(range(len(digests))) if digests[pages] in self._seen), 0)
        for digest in reversed(digests[:_MOST_SEEN]):
            self._seen[digest] = None
            self._seen.move_to_end(digest)
        while len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        return shared

    def keep_page(self, digest: bytes, length: int, tables: Sequence[Sequence[int]], computed: int) -> None:
        """Keep the page that ends at `length`, wherever the job's `computed` tokens have not yet gone round."""
        for group, table in zip(self.groups, tables, strict=True):
            if computed <= group.ring.lasting:
                group.remember(digest, (table[length // PAGE - 1],))

    def keep_snapshot(self, digest: bytes, length: int, tables: Sequence[Sequence[int]], passing: bool) -> None:
        """Keep the rings that a job of exactly `length` tokens has gone round. Nothing is copied until it writes."""
        rings = {group: table for group, table in zip(self.groups, tables, strict=True) if length > group.ring.lasting}
        self._passing.pop(digest, None)
        if passing and not any(digest in group.prefixes for group in rings):
            self._passing[digest] = list(rings)
        for group, table in rings.items():
            group.remember(digest, tuple(table))

    def settle(self, digest: bytes, replaced: bool) -> None:
        """A job's passing snapshot has been replaced, or it was the job's last and stays."""
        for group in self._passing.pop(digest, ()):
            if replaced:
                group.forget(digest)
