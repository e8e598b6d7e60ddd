"""Runs every shape once ahead of time, for a cache or for the engine."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, islice
from operator import itemgetter

import torch

from attnrewrite.backends.base import Shape
from attnrewrite.cache.pool import Pool
from attnrewrite.errors import InputError
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL, PAGE
from attnrewrite.runtime.runner import Runner, Sizing
from attnrewrite.support.limits import MOST_ROWS, MOST_TOKENS, check_count

_USUAL_LENGTH = 4096
_MOST_BUCKETS = 4096
_DECODE_STEPS = 3
"""A backend that replays graphs captures a step once it has repeated."""


@torch.no_grad()
def warm_up(runner: Runner, batch: int, length: int | None) -> None:
    batch = check_count("batch_size", batch, MOST_ROWS)
    length = default_length(runner) if length is None else check_count("length", length, MOST_TOKENS, least=0)
    runner.layout.check_fits(length)
    if _has_too_many_buckets(runner, length):
        raise InputError(
            f"{length:,} tokens span more than {_MOST_BUCKETS:,} buckets. Use a shorter length or larger buckets."
        )
    widest = max(narrowest_widths(runner, length), default=0)
    logits = batch * widest * runner.vocabulary * runner.logits_dtype.itemsize
    runner.layout.check_memory(runner.layout.nbytes(length, batch) + logits, length, batch)
    # What the stores hold is of no account, so one cache serves all lengths without being filled.
    cache, done = runner.new_cache(batch), set()
    for room, steps in groupby(_steps(runner, batch, length), itemgetter(0)):
        pool = cache._prepare([room] * batch)
        for _, end, counts in steps:
            reach = runner.bucket(end, max(counts) > 1) if runner.backend.compiles_store_shapes else end
            if (shape := (reach, *counts, *pool.room.values())) not in done:
                done.add(shape)
                warm_up_step(runner, pool, [end - max(counts)] * batch, counts)


def warm_up_step(runner: Runner, pool: Pool, starts: Sequence[int], counts: Sequence[int]) -> None:
    """Runs a step as often as it takes: a wide one with the logits of its rows' ends, of one token and of many."""
    tokens = torch.zeros(sum(counts), dtype=torch.long, device=runner.device)
    if evictor := runner.layout.evictor:  # No step passes an eviction.
        starts = list(map(evictor.last_common, starts))
    lasts = tuple(dict.fromkeys(total - 1 for total in accumulate(counts)))
    many = range(min(len(tokens), len(counts) * PAGE))
    for keep in dict.fromkeys([lasts, (0,), many]) if max(counts) > 1 else [lasts] * _DECODE_STEPS:
        runner.step(pool, tokens, starts, counts, keep)


def engine_steps(runner: Runner, most_running: int, most_tokens: int) -> Iterator[tuple[int, list[int]]]:
    """The length of every row after a step, and the tokens of each in it. A row with drafts is a narrow chunk."""
    chunk = min(runner.chunk, most_tokens)
    width = min(chunk, PAGE)
    yield chunk, [chunk]
    yield from ((width, counts) for counts in ([1], [width], [1, 1], [1, width]) if len(counts) <= most_running)
    # That is enough for a CPU, where one compilation serves any number of tokens and any length.
    if runner.backend.pads or runner.device.type != "cpu":
        longest = min(default_length(runner), most_tokens)
        ends = {min(runner.bucket(end, is_coarse=True), longest) for end in bucket_ends(runner, longest)}
        if runner.backend.pads:  # It decodes from a list of pages, whose length is a power of two.
            ends |= {PAGE << power for power in range((longest // PAGE).bit_length())}
        for end in sorted(ends | {longest}):
            yield from ((end, [width]) for width in narrowest_widths(runner, end) if width > 1)
            yield from ((end, counts) for counts in runner.backend.decode_sizes(most_running))


def count_compilations(sizing: Sizing, program: Program, length: int) -> int | None:
    """Those of a warm-up to `length` tokens, on a backend that compiles each shape."""
    if not sizing.backend.compiles_store_shapes or _has_too_many_buckets(sizing, length):
        return None
    layout, shapes = sizing.layout, set()
    for room, steps in groupby(_steps(sizing, 1, length), itemgetter(0)):
        slots = tuple(layout.slots(spec, room) for spec in layout.kinds)
        shapes |= {(end, max(counts), slots) for _, end, counts in steps}
    padded = partial(sizing.backend.padded_width, chunk=sizing.chunk)
    met = (Shape(padded(width), sizing.bucket(end, width > 1), slots) for end, width, slots in shapes)
    return sizing.backend.count_compilations(program, met)


def _has_too_many_buckets(sizing: Sizing, length: int) -> bool:
    return any(islice(bucket_ends(sizing, length), _MOST_BUCKETS, None))


def _steps(sizing: Sizing, batch: int, length: int) -> Iterator[tuple[int, int, list[int]]]:
    """The length that the stores have room for, that of every row after the step, and the tokens of each in it."""
    ends, widths = list(bucket_ends(sizing, length)), list(narrowest_widths(sizing, length))
    for index, end in enumerate(ends):
        steps = [(end, [width] * batch) for width in widths]
        # With nothing before it, a chunk expands a latent.
        steps += [(width, [width] * batch) for width in widths if sizing.bucket(width) == sizing.bucket(end)]
        # The end of a long row among short ones can be a step of a single token.
        steps.append((end, [1] + [0] * (batch - 1)))
        if sizing.backend.compiles_store_shapes and not sizing.layout.buckets.max_length:
            # A long prompt's first chunks fall in earlier buckets, with stores already sized for its end.
            steps += [(earlier, [sizing.chunk] * batch) for earlier in ends[:index]]
        yield from ((end, stop, counts) for stop, counts in steps if max(counts) <= stop)


def default_length(sizing: Sizing) -> int:
    layout = sizing.layout
    most = layout.buckets.most_slots
    endless = all(store.spec.sinks + store.spec.reach <= (most or FULL - 1) for store in layout.stores)
    return min(layout.largest_ring + sizing.chunk if endless else most or _USUAL_LENGTH, layout.limit.tokens)


def narrowest_widths(sizing: Sizing, length: int) -> Iterator[int]:
    """The first width of each class."""

    def class_of(width: int) -> int:
        return sizing.backend.width_class(sizing.backend.padded_width(width, sizing.chunk))

    widths, width = range(min(sizing.chunk, length) + 1), 1
    while width < len(widths):
        yield width
        width = bisect_right(widths, class_of(width), lo=width, key=class_of)


def bucket_ends(sizing: Sizing, length: int) -> Iterator[int]:
    """The longest row of each bucket. The last bucket takes all that remains, since its rings go round."""
    end, last = 0, sizing.bucket(length)
    while (end := sizing.bucket(end + 1)) < last:
        yield end
    yield length
