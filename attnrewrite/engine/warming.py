"""Runs each kind of step once before the first job does."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from attnrewrite.backends.pages import PAGE
from attnrewrite.engine.pool import Pool, Work
from attnrewrite.runtime.parts import Parts


def warm_up(pool: Pool, parts: Parts, most_running: int, most_tokens: int) -> None:
    """Overwrites the pool."""
    program = parts.program
    counters = {name: program.attributes[name].clone() for name in program.counters()}
    pool.claim()
    for counts in _steps(min(parts.runner.chunk, most_tokens), most_running):
        ends = [end - 1 for end in accumulate(counts)]
        for keep in {(), (0,), tuple(ends), tuple(range(min(sum(counts), 3)))}:
            pool.run(_work(pool, counts, keep))
    for name, counter in counters.items():
        program.attributes[name].copy_(counter)


def _steps(chunk: int, most_running: int) -> Iterator[list[int]]:
    """The tokens of each row."""
    yield [1]
    yield [min(chunk, PAGE)]
    if most_running > 1:
        yield [1, 1]
        yield [1, chunk]


def _work(pool: Pool, counts: Sequence[int], keep: Sequence[int]) -> Work:
    """What the rows read is of no account, so they all use the first pages."""
    tables = [[range(0, ring.pages(count) * PAGE, PAGE) for count in counts] for ring in pool.counts]
    return Work([[] for _ in tables], [0] * sum(counts), [0] * len(counts), counts, keep, tables)
