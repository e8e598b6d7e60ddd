"""Runs every shape once ahead of time."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

import torch

from attnrewrite.errors import InputError
from attnrewrite.ir.specs import FULL
from attnrewrite.limits import MOST_ROWS, MOST_TOKENS, check_count
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.state import State

_USUAL_LENGTH = 4096
_MOST_BUCKETS = 4096
_DECODE_STEPS = 3
"""A backend that replays graphs captures a step once it has repeated."""


@torch.no_grad()
def warm_up(runner: Runner, batch: int, length: int | None) -> None:
    backend, chunk = runner.backend, runner.chunk
    batch = check_count("batch_size", batch, MOST_ROWS)
    length = default_length(runner) if length is None else check_count("length", length, MOST_TOKENS, least=0)
    runner.layout.check_fits(length)
    ends = list(islice(bucket_ends(runner, length), _MOST_BUCKETS + 1))
    if len(ends) > _MOST_BUCKETS:
        raise InputError(
            f"{length:,} tokens span more than {_MOST_BUCKETS:,} buckets. Use a shorter length or larger buckets."
        )
    widths = list(narrowest_widths(runner, length))
    logits = batch * max(widths, default=0) * runner.vocabulary * runner.logits_dtype.itemsize
    runner.layout.check_memory(runner.layout.nbytes(length, batch) + logits, length, batch)
    # What the stores hold is of no account, so one cache serves all lengths without being filled.
    cache, done = runner.new_cache(batch), set()

    def run(end: int, counts: list[int], state: State) -> None:
        width, stores = max(counts), state.tensors
        shape = (end, *counts, *(store.shape for store in stores))
        if width > end or shape in done:
            return
        done.add(shape)
        tokens = torch.zeros(sum(counts), dtype=torch.long, device=runner.device)
        every = range(len(tokens))
        for keep in (every[::width], every, every[:1]) if width > 1 else [every] * _DECODE_STEPS:
            runner.step(tokens, [end - width] * batch, counts, keep, stores, state.pages(runner.layout))

    for index, end in enumerate(ends):
        state = cache._prepare([end] * batch)
        for width in widths:
            run(end, [width] * batch, state)
            if runner.bucket(width) == runner.bucket(end):
                run(width, [width] * batch, state)  # With nothing before it, a chunk expands a latent.
        # The end of a long row among short ones can be a step of a single token.
        run(end, [1] + [0] * (batch - 1), state)
        if backend.compiles_store_shapes:
            # A long prompt's first chunks fall in earlier buckets, with stores already sized for its end.
            for earlier in ends[:index]:
                run(earlier, [chunk] * batch, state)


def default_length(runner: Runner) -> int:
    layout = runner.layout
    most = layout.buckets.most_slots
    endless = all(store.spec.sinks + store.spec.reach <= (most or FULL - 1) for store in layout.stores)
    return min(layout.largest_ring + runner.chunk if endless else most or _USUAL_LENGTH, layout.limit.tokens)


def narrowest_widths(runner: Runner, length: int) -> Iterator[int]:
    """The first width of each class."""

    def class_of(width: int) -> int:
        return runner.backend.width_class(runner.backend.padded_width(width, runner.chunk))

    widths, width = range(min(runner.chunk, length) + 1), 1
    while width < len(widths):
        yield width
        width = bisect_right(widths, class_of(width), lo=width, key=class_of)


def bucket_ends(runner: Runner, length: int) -> Iterator[int]:
    """The longest row of each bucket. The last bucket takes all that remains, since its rings go round."""
    end, last = 0, runner.bucket(length)
    while (end := runner.bucket(end + 1)) < last:
        yield end
    yield length
