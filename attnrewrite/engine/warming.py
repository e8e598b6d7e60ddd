"""Runs each kind of step once before the first job does."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from attnrewrite.backends.pages import PAGE
from attnrewrite.engine.pool import Pool, Work
from attnrewrite.runtime.parts import Parts
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.warmup import DECODE_STEPS, bucket_ends, default_length, narrowest_widths

Shape = tuple[int, list[int]]
"""The length of every row after a step, and the tokens of each in it."""


def warm_up(pool: Pool, parts: Parts, most_running: int, most_tokens: int) -> None:
    """Overwrites the pool."""
    runner = parts.runner
    pool.claim()
    shapes = list(_kinds(min(runner.chunk, most_tokens), most_running))
    if runner.backend.pads or runner.device.type != "cpu":
        shapes += _sizes(runner, most_running, min(default_length(runner), most_tokens))
    with parts.program.counters_restored():
        for end, counts in shapes:
            if all(sum(map(bool, counts)) * ring.pages(end) <= pages for ring, pages in pool.counts.items()):
                lasts = tuple(dict.fromkeys(total - 1 for total in accumulate(counts)))
                for keep in dict.fromkeys([lasts] if max(counts) == 1 else [lasts, (0,), (0, 1)]):
                    pool.run(_work(pool, end, counts, keep))


def _kinds(chunk: int, most_running: int) -> Iterator[Shape]:
    """Enough for a CPU, where one compilation serves any number of tokens and any length."""
    yield chunk, [chunk]
    width = min(chunk, PAGE)
    yield from ((width, counts) for counts in ([1], [width], [1, 1], [1, width]) if len(counts) <= most_running)


def _sizes(runner: Runner, most_running: int, length: int) -> Iterator[Shape]:
    """For an accelerator: in each bucket, a chunk of each class of width, and decodes of each size."""
    for end in bucket_ends(runner, length):
        yield from ((end, [width]) for width in narrowest_widths(runner, end) if width > 1)
        yield from ((end, counts) for counts in runner.backend.decode_sizes(most_running) for _ in range(DECODE_STEPS))


def _work(pool: Pool, end: int, counts: Sequence[int], keep: Sequence[int]) -> Work:
    """Empty rows come last, and name the first row's pages."""
    sizes = [ring.pages(end) * PAGE for ring in pool.counts]
    rows = [row if count else 0 for row, count in enumerate(counts)]
    tables = [[list(range(row * size, (row + 1) * size, PAGE)) for row in rows] for size in sizes]
    return Work([[] for _ in tables], [0] * sum(counts), [end - count for count in counts], counts, keep, tables)
