"""Plain, slow definitions of the two ops that carry a state of fixed size from token to token.

Rows are packed as in `reference.py`. Without `state`, `start` and `count` there is one row, and it begins here. With
them, row b goes on from `state[b]` and leaves its new state there. A row whose `start` is 0 does not read its state.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnrewrite.ir.reference import at_least_float


def causal_conv(
    x: Tensor,
    weight: Tensor,
    dilation: int,
    state: Tensor | None = None,
    start: Tensor | None = None,
    count: Tensor | None = None,
) -> Tensor:
    """Each channel of [1, N, channels] convolved with its own taps [channels, taps], of which the last is the token's.

    A row's state is its latest inputs, [(taps - 1) * dilation, channels].
    """
    out, taps = torch.zeros_like(x), at_least_float(weight).T
    blank = x.new_zeros((len(taps) - 1) * dilation, x.shape[2])
    for tokens, own in _rows(x.shape[1], blank, state, start, count):
        for token in tokens:
            seen = torch.cat([own, x[:, token]])
            out[0, token] = (seen[::dilation] * taps).sum(0)
            own.copy_(seen[1:])
    return out


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    rates: Tensor | None = None,
    state: Tensor | None = None,
    start: Tensor | None = None,
    count: Tensor | None = None,
) -> Tensor:
    """A linear recurrence in float32. Each token decays a state S [heads, key, value], adds k ⊗ v, and reads qᵀS.

    `v` and the result are [1, N, heads, value]. `q` and `k` are [1, N, groups, key], and neighbouring heads share a
    group. `log_decay` is [1, N, heads, 1], or has an entry for each key channel. `rates` [heads, key] multiplies it,
    for a product that is too large to keep. With `beta` [1, N, heads], what is added is k ⊗ beta (v - kᵀS).
    """
    out, (_, length, heads, value_size) = torch.zeros_like(v), v.shape
    blank = v.new_zeros(heads, k.shape[3], value_size)
    for tokens, own in _rows(length, blank, state, start, count):
        for token in tokens:
            query, key = (x[0, token, :, :, None].repeat_interleave(heads // x.shape[2], 0) for x in (q, k))
            own *= (log_decay[0, token] * (1 if rates is None else rates)).exp()[..., None]
            value = v[0, token]
            if beta is not None:
                value = beta[0, token, :, None] * (value - (key * own).sum(1))
            own += key * value[:, None]
            out[0, token] = (query * own).sum(1)
    return out


def _rows(
    length: int, blank: Tensor, state: Tensor | None, start: Tensor | None, count: Tensor | None
) -> Iterator[tuple[range, Tensor]]:
    """The real tokens of each row that has some, and its state."""
    if state is None or start is None or count is None:
        yield range(length), blank
        return
    width = length // len(count)
    for row, (first, real) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
        if real:
            yield range(row * width, row * width + real), state[row] if first else state[row].zero_()
