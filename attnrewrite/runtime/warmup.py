"""Runs every shape once ahead of time."""

import torch

from attnrewrite.ir.specs import FULL
from attnrewrite.runtime.runner import Runner

_USUAL_LENGTH = 4096
_DECODE_STEPS = 3
"""A backend that replays graphs captures a step once it has repeated."""


@torch.no_grad()
def warm_up(runner: Runner, batch: int, length: int | None) -> None:
    layout, backend = runner.layout, runner.backend
    if length is None:
        unbounded = _USUAL_LENGTH if layout.largest_ring == FULL else layout.largest_ring + runner.chunk
        length = min(layout.buckets.most_slots or unbounded, layout.limit.tokens)
    layout.check_fits(length)
    widths = {
        backend.width_class(backend.padded_width(width, runner.chunk)): width for width in range(runner.chunk, 0, -1)
    }

    # What the stores hold is of no account, so one cache serves all lengths without being filled.
    cache, end, bucket = runner.new_cache(batch), 0, 0
    while end < length and bucket < layout.largest_ring:
        bucket = runner.bucket(end + 1)
        end = min(bucket, length)
        stores = [tensor for store in cache._prepare([end] * batch, 1) for tensor in store]
        for width in sorted(width for width in widths.values() if width <= end):
            tokens = torch.zeros(batch, width, dtype=torch.long, device=runner.device)
            for kept in {1, width} if width > 1 else [1] * _DECODE_STEPS:
                runner.step(
                    tokens, [end - width] * batch, [width] * batch, torch.arange(kept).expand(batch, -1), stores
                )
