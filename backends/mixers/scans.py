"""The scan in chunks: matrix products within a chunk, and the state handed from one chunk to the next.

This is the form of Dao and Gu (arXiv 2405.21060), and with `beta` that of Yang et al. (arXiv 2406.06484).
A *form* takes one chunk as tensors [rows, groups, heads of a group, tokens, size], and changes the state in place.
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

Form = Callable[..., Tensor]


class Scan(Mixing):
    values = 2

    def dense(self, state: Tensor, *operands: Any) -> Tensor:
        _, _, v, _, beta, _ = operands
        form: Form = _by_halving if v.shape[3] == 1 and beta is None else by_products
        return in_chunks(form, state, *operands)


def in_chunks(form: Form, state: Tensor, *operands: Any) -> Tensor:
    """The scan of operands [rows, tokens, ...]."""
    *by_token, rates = operands
    _, k, v, log_decay, _ = by_token
    size = chunk_size(log_decay, rates)

    form, own = one_token if v.shape[1] == 1 else form, torch.unflatten(state, 1, (k.shape[2], -1))
    results = []
    for first in range(0, v.shape[1], size):
        chunk = [None if x is None else x[:, first : first + size] for x in by_token]
        results.append(form(own, *in_groups(*chunk, rates)).flatten(1, 2).transpose(1, 2))
    return torch.cat(results, 1) if len(results) > 1 else results[0]


def chunk_size(log_decay: Tensor, rates: Tensor | None) -> int:
    return _CHUNK_BY_CHANNEL if rates is not None or log_decay.shape[3] > 1 else _CHUNK


def in_groups(*operands: Any) -> list[Tensor]:
    """The op's operands as a form takes them."""
    q, k, v, log_decay, beta, rates = operands
    logs = (log_decay if rates is None else log_decay * rates).clamp(min=_FORGOTTEN)
    tensors = [q, k, v, logs] if beta is None else [q, k, v, logs, beta[..., None]]
    return [torch.unflatten(x.transpose(1, 2), 1, (k.shape[2], x.shape[2] // k.shape[2])) for x in tensors]


def one_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None) -> Tensor:
    state *= log_decay.exp().mT
    state.addcmul_(k.mT, v if beta is None else beta * (v - k @ state))
    return q @ state


def _solve(lower: Tensor, wanted: Tensor) -> Tensor:
    """With ones in place of the diagonal."""
    solved: Tensor = torch.linalg.solve_triangular(lower, wanted, upper=False, unitriangular=True)
    return solved


def by_products(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    *,
    solve: Callable[[Tensor, Tensor], Tensor] = _solve,
) -> Tensor:
    out, kept, added = products(state, q, k, v, log_decay, beta, solve)
    state.mul_(kept).add_(added)
    return out


def products(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    solve: Callable[[Tensor, Tensor], Tensor] = _solve,
) -> tuple[Tensor, Tensor, Tensor]:
    """The results, the state's factor and what is then added to it. It writes nothing, so it has a gradient."""
    total = log_decay.cumsum(-2)

    since_start, until_end = _exp(total), _exp(total[..., -1:, :] - total)
    scores = _scorer(k, total)
    if beta is not None:
        # What a token adds depends on what the earlier ones of its chunk have added, which is a triangular system.
        wanted = beta * (v - (k * since_start) @ state)
        v = solve(beta * scores(k), wanted)
    out = (q * since_start) @ state + scores(q) @ v
    return out, since_start[..., -1:, :].mT, (k * until_end).mT @ v


def _scorer(k: Tensor, total: Tensor) -> Callable[[Tensor], Tensor]:
    """The function that gives each token's product with each key so far, as far as that has decayed by then."""
    if total.shape[-1] == 1:
        decays = _exp(total - total.mT).tril()
        return lambda x: (x @ k.mT) * decays
    decayed = _exp(total[..., None, :] - total[..., None, :, :]) * k[..., None, :, :]
    return lambda x: (decayed @ x[..., None])[..., 0].tril()


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(_FORGOTTEN, _OVERFLOWS).exp_()


def _by_halving(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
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
