"""The mixers on padded rows. Each takes the op's operands, changes no input, and gives the result and the new state."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.dense.frame import Frame, vectors_at
from attnrewrite.backends.mixers import scans
from attnrewrite.ir import ops
from attnrewrite.ir.reference import at_least_float


def causal_conv(frame: Frame, state: Tensor, x: Tensor, weight: Tensor, dilation: int) -> tuple[Tensor, Tensor]:
    reach, taps = state.shape[1], at_least_float(weight).transpose(0, 1)
    seen = torch.cat([_carried(frame, state), _in_rows(frame, x)], 1)
    out = seen[:, reach:] * taps[-1]
    for first in range(0, reach, dilation):
        out = out + seen[:, first : first - reach] * taps[first // dilation]
    latest = frame.arange(frame.batch)[:, None] * seen.shape[1] + frame.count + frame.arange(reach)
    return out.to(x.dtype).reshape(x.shape), vectors_at(seen, latest)


def scan(frame: Frame, state: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    *by_token, rates = operands
    # A token of zeros neither decays the state nor adds to it.
    rows = [None if x is None else _in_rows(frame, x) for x in by_token]
    state = _carried(frame, state)
    if frame.has_fixed_shapes:
        out = scans.in_chunks(partial(scans.by_products, solve=_solve_by_blocks), state, *rows, rates)
    else:
        out, state = _token_by_token(state, scans.in_groups(*rows, rates))
    return out.reshape(by_token[2].shape), state


MIXERS = {ops.causal_conv: causal_conv, ops.scan: scan}


def _carried(frame: Frame, state: Tensor) -> Tensor:
    """A copy, with zeros for a row that begins here."""
    return torch.where(frame.start.reshape(frame.batch, *[1] * (state.dim() - 1)) == 0, 0.0, state)


def _in_rows(frame: Frame, x: Tensor) -> Tensor:
    """[1, batch * width, ...] as [batch, width, ...], with zeros for padding."""
    real = frame.real.reshape(frame.batch, frame.width, *[1] * (x.dim() - 2))
    return torch.where(real, x.reshape(frame.batch, frame.width, *x.shape[2:]), 0.0)


def _solve_by_blocks(lower: Tensor, wanted: Tensor) -> Tensor:
    """Gaudi has no triangular solver. Each round joins the inverses of neighbouring blocks on the diagonal.

    A series of powers would take as many products, and cancel ruinously where a key repeats.
    """
    index, size = torch.arange(lower.shape[-1], device=lower.device), 1
    inverse = (index[:, None] == index).to(lower.dtype)
    while size < len(index):
        block = index // size
        corners = torch.where((block[:, None] == block + 1) & (block % 2 == 0), lower, 0.0)
        inverse, size = inverse - inverse @ corners @ inverse, 2 * size
    return inverse @ wanted


def _token_by_token(state: Tensor, grouped: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A loop inside the graph, which ONNX calls `Scan`, since a trace cannot unroll any number of tokens."""

    groups, shape = grouped[2].shape[1:3], state.shape[2:]

    def advance(before: Tensor, *token: Tensor) -> list[Tensor]:
        after = before.clone().unflatten(1, (*groups, *shape))
        out = scans.one_token(after, *token)
        return [after.flatten(1), out]

    tokens = [x.permute(3, 0, 1, 2, 4)[..., None, :] for x in grouped]
    # Flat, since the loop compares strides, and an axis of one entry may have any.
    last, out = torch.ops.higher_order.scan(advance, [state.flatten(1)], tokens, ())
    return out.transpose(0, 1), last.reshape(state.shape)
