"""Our ops beside attention, in forms that have a gradient and know where documents begin."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from attnrewrite.backends.mixers.scans import chunk_size, in_groups, products
from attnrewrite.ir import codecs, packed
from attnrewrite.ir.reference import at_least_float
from attnrewrite.training.call import UncachedCall, straight_through


def dropout(call: UncachedCall, x: Tensor, rate: float, number: int) -> Tensor:
    return torch.nn.functional.dropout(x, rate, call.drops)


def causal_conv(call: UncachedCall, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    out, positions = x.new_zeros(()), call.documents.positions[:, None]
    for back, taps in enumerate(at_least_float(weight).flip(1).unbind(1)):
        earlier = pad(x, (0, 0, back * dilation, 0))[:, : x.shape[1]]
        out = out + earlier.masked_fill(positions < back * dilation, 0) * taps
    return out.to(x.dtype)


def scan(
    call: UncachedCall,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    rates: Tensor | None = None,
) -> Tensor:
    """Only the state before each chunk is kept for the backward pass."""
    size, results = chunk_size(log_decay, rates), []
    chunks = [(x == 0, min(size, length - x)) for length in call.documents.lengths for x in range(0, length, size)]
    sizes = [count for _, count in chunks]
    pieces = ([None] * len(sizes) if x is None else x.split(sizes, 1) for x in (q, k, v, log_decay, beta))
    state = blank = v.new_zeros(1, k.shape[2], v.shape[2] // k.shape[2], k.shape[3], v.shape[3])
    for (begins, _), *operands in zip(chunks, *pieces, strict=True):
        out, state = recomputed(_scan_chunk, blank if begins else state, *operands, rates)
        results.append(out)
    return torch.cat(results, 1)


def _scan_chunk(state: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    out, kept, added = products(state, *in_groups(*operands))  # type: ignore[arg-type]
    return out.flatten(1, 2).transpose(1, 2), state * kept + added


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Indexing the weight would make a gradient of all the experts for each."""
    order = experts.argsort(stable=True)
    counts = (experts + 1).bincount(minlength=len(weight) + 1).tolist()
    unrouted, *rows = x.index_select(0, order).split(counts)
    results = [linear(own, matrix) for own, matrix in zip(rows, weight.unbind(), strict=True)]
    return pad(torch.cat(results), (0, 0, len(unrouted), 0)).index_select(0, order.argsort())


def packed_linear(*operands: Any) -> Tensor:
    """The weight is unpacked again in the backward pass, so that only its codes are kept."""
    return recomputed(packed.packed_linear, *operands)  # type: ignore[no-any-return]


def packed_routed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bits: int, experts: Tensor, zeros: Tensor | None = None
) -> Tensor:
    def product(x: Tensor) -> Tensor:
        return routed_linear(x, packed.unpack_in_slabs(codes, scales, bits, x.dtype, zeros), experts)

    return recomputed(product, x)  # type: ignore[no-any-return]


def round_to_fp8(x: Tensor) -> Tensor:
    return straight_through(x, packed.round_to_fp8(x.detach()))


def decode(parts: list[Tensor], codec: str, encoded: Tensor) -> Tensor:
    with torch.no_grad():
        decoded = codecs.decode(parts, codec)
    return straight_through(encoded, decoded)


def recomputed(function: Any, *operands: Any) -> Any:
    """For a function that draws no random numbers."""
    if not torch.is_grad_enabled():
        return function(*operands)
    return checkpoint(function, *operands, use_reentrant=False, preserve_rng_state=False)
