"""Attention with a gradient through FlexAttention, which has a backward pass on a card only."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnrewrite.expr.expressions import SCORE, Expr
from attnrewrite.expr.formula import IN_TORCH, Formula
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.training.call import UncachedCall

_POINTWISE = {**IN_TORCH, "lookup": lambda table, index: table[index]}
_LEAST_HEAD, _LARGEST_HEAD = 16, 256


def can_flex(spec: AttentionSpec, call: UncachedCall) -> bool:
    """It has no dropout and does not round its weights, and a mask that the data choose skips no blocks there."""
    fits = max(spec.key_size * (1 + spec.cache_positions), spec.value_size) <= _LARGEST_HEAD
    return fits and not (spec.chooses or spec.distances or spec.fp8_values or (call.drops and spec.dropout))


def flex_attend(
    spec: AttentionSpec,
    call: UncachedCall,
    q: Tensor,
    sink_query: Tensor | None,
    k: Tensor,
    v: Tensor,
    sink_logits: Tensor | None,
) -> Tensor:
    """For vectors [heads, tokens, size]. The exact copies of the keys may follow them."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    positions = call.documents.positions
    of_keys = positions.repeat(k.shape[1] // len(positions))
    if sink_query is not None:  # Each key meets one of the two queries, and zeros meet the other.
        is_sink = (of_keys < spec.sinks)[:, None]
        q, k = torch.cat([q, sink_query], -1), torch.cat([k * ~is_sink, k * is_sink], -1)
    formula = _formula(spec.for_all.score, q.device).reading(call.tables)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return formula(h, positions[query], of_keys[key], score)

    padded = (pad(x, (0, max(_LEAST_HEAD - x.shape[2], 0)))[None].to(call.autocast or x.dtype) for x in (q, k, v))
    out, extras = _compiled(flex_attention, q.device)(
        *padded,
        score_mod=None if spec.score is SCORE else score_mod,
        block_mask=_block_mask(spec, call, of_keys),
        scale=spec.scale,
        enable_gqa=len(k) < len(q),
        return_aux=AuxRequest(lse=sink_logits is not None),
    )
    result: Tensor = out[0, ..., : v.shape[2]]
    if sink_logits is None:
        return result
    return result * torch.sigmoid(extras.lse[0].clamp(min=-math.exp(80)) - sink_logits[:, None])[..., None]


def _block_mask(spec: AttentionSpec, call: UncachedCall, of_keys: Tensor) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    positions, starts = call.documents.positions, call.documents.starts
    heads = spec.heads if "h" in spec.for_all.mask.variables else None
    if (kind := (spec.for_all.mask, heads, spec.reads_exact if spec.exact else None)) not in call.block_masks:
        mask, reads_exact = _formula(spec.for_all.mask, starts.device), _formula(spec.reads_exact, starts.device)
        key_starts, has_copies = starts.repeat(len(of_keys) // len(starts)), bool(spec.exact)
        is_copy = torch.arange(len(of_keys), device=starts.device) >= len(starts)

        def mask_mod(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            q, k = positions[query], of_keys[key]
            seen = mask(h, q, k) & (starts[query] == key_starts[key])
            return seen & (reads_exact(h, q, k) == is_copy[key]) if has_copies else seen

        make = _compiled(create_block_mask, starts.device)
        call.block_masks[kind] = make(mask_mod, None, heads, len(starts), len(of_keys), starts.device)
    return call.block_masks[kind]


@cache
def _formula(root: Expr, device: torch.device) -> Formula:
    return Formula(root, device, functions=_POINTWISE)


@cache
def _compiled(function: Any, device: torch.device) -> Any:
    """Uncompiled, both hold tokens x tokens. With `fullgraph`, torch raises where it would fall back to that."""
    return torch.compile(function, fullgraph=True) if device.type == "cuda" else function
