"""The scan in chunks: matrix products within a chunk, and the state handed from one chunk to the next.

This is the form of Dao and Gu (arXiv 2405.21060), and with `beta` that of Yang et al. (arXiv 2406.06484).
The functions here take tensors [rows, groups, heads of a group, tokens, size], and change the state in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.mixers.mixing import Mixing

_CHUNK = 64
_CHUNK_BY_CHANNEL = 16
"""Such a chunk has a decay for each pair of tokens and each channel."""
_FORGOTTEN = -40.0
"""A log decay that leaves nothing in float32. Lower ones would cost precision in a sum, and time as denormals."""
_OVERFLOWS = 80.0


class Scan(Mixing):
    def blank(self, *operands: Any) -> Tensor:
        v: Tensor = operands[2]
        return v.new_empty(v.shape)

    def dense(self, state: Tensor, *operands: Any) -> Tensor:
        q, k, v, log_decay, beta, rates = operands
        groups, out = k.shape[2], self.blank(*operands)
        by_channel = rates is not None or log_decay.shape[3] > 1
        size = _CHUNK_BY_CHANNEL if by_channel else _CHUNK
        form: Callable[..., Tensor] = _by_products
        if v.shape[1] == 1:
            form = _one_token
        elif v.shape[3] == 1 and beta is None:
            form = _by_halving
        for first in range(0, v.shape[1], size):

            def part(x: Tensor, first: int = first) -> Tensor:
                return torch.unflatten(x[:, first : first + size].transpose(1, 2), 1, (groups, -1))

            logs = part(log_decay) if rates is None else part(log_decay) * rates.unflatten(0, (groups, -1, 1))
            strengths = None if beta is None else part(beta[..., None])
            own = torch.unflatten(state, 1, (groups, -1))
            part(out).copy_(form(own, part(q), part(k), part(v), logs.clamp(min=_FORGOTTEN), strengths))
        return out


def _one_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
    state *= log_decay.exp().mT
    state.addcmul_(k.mT, v if beta is None else beta * (v - k @ state))
    return q @ state


def _by_products(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
    total = log_decay.cumsum(-2)
    since_start, until_end = _exp(total), _exp(total[..., -1:, :] - total)
    scores = _scorer(k, total)
    if beta is not None:
        # What a token adds depends on what the earlier ones of its chunk have added, which is a triangular system.
        wanted = beta * (v - (k * since_start) @ state)
        v = torch.linalg.solve_triangular(beta * scores(k), wanted, upper=False, unitriangular=True)
    out = (q * since_start) @ state + scores(q) @ v
    state.mul_(since_start[..., -1:, :].mT).add_((k * until_end).mT @ v)
    return out


def _scorer(k: Tensor, total: Tensor) -> Callable[[Tensor], Tensor]:
    """The function that gives each token's product with each key so far, as far as that has decayed by then."""
    if total.shape[-1] == 1:
        decays = _exp(total - total.mT).tril_()
        return lambda x: (x @ k.mT) * decays
    decayed = _exp(total[..., None, :] - total[..., None, :, :]).mul_(k[..., None, :, :])
    return lambda x: (decayed @ x[..., None])[..., 0].tril()


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(_FORGOTTEN, _OVERFLOWS).exp_()


def _by_halving(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: None) -> Tensor:
    """Values of size 1 leave nothing for a matrix product to do, so this computes the state after every token."""
    decays, states = log_decay.exp(), k * v
    states[..., :1, :].addcmul_(decays[..., :1, :], state.mT)
    _accumulate(decays.movedim(-2, 0), states.movedim(-2, 0))
    state.copy_(states[..., -1:, :].mT)
    return (states * q).sum(-1, keepdim=True)


def _accumulate(decays: Tensor, sums: Tensor) -> None:
    """Adds to each of `sums` the finished one before it, decayed. Joining neighbours halves the problem."""
    if len(sums) > 1:
        sums[1::2].addcmul_(decays[1::2], sums[:-1:2])
        _accumulate((decays[1::2] * decays[:-1:2]).clamp_(min=1e-18), sums[1::2])
        sums[2::2].addcmul_(decays[2::2], sums[1:-1:2])
