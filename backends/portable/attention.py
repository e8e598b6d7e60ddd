"""Attention over the cache as it was before the step, followed by the step's own chunk."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.portable.frame import Frame, Ring, Stored
from attnrewrite.expr.formula import Formula
from attnrewrite.ir import reference
from attnrewrite.ir.specs import AttentionSpec


class _Mask(NamedTuple):
    """The expressions' variables, and which keys are seen. Each broadcasts against [batch, heads, width, keys]."""

    h: Tensor
    q: Tensor
    k: Tensor
    seen: Tensor


class Attention:
    """As `reference.attention`. `sees` and `score` compute the two expressions of `spec.for_all`."""

    def __init__(self, spec: AttentionSpec, sees: Formula, score: Formula) -> None:
        self.spec = spec
        self.sees = sees
        self.score = score

    def __call__(
        self,
        q: Tensor,
        k: Stored,
        v: Stored,
        frame: Frame,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Stored | Tensor | None = None,
        v_scale: Stored | Tensor | None = None,
    ) -> Tensor:
        spec = self.spec
        dtype = torch.promote_types(q.dtype, torch.float32)
        keys = _real(k, k_scale, frame).to(dtype)
        values = _real(v, v_scale, frame).to(dtype)
        mask = frame.once((k.ring, self.sees, spec.heads), lambda: self._mask(k.ring, k.past.shape[2], frame))

        def products(query: Tensor) -> Tensor:
            query = reference.through_fp8(query, q_scale) if spec.fp8_scores else query
            return _grouped_matmul(frame.unpacked(query.to(dtype) * spec.scale), keys.transpose(2, 3), frame)

        scores = products(q)
        if sink_query is not None:
            scores = torch.where(mask.k < spec.sinks, products(sink_query), scores)
        changed = self.score(mask.h, mask.q, mask.k, scores)
        if "score" not in spec.for_all.score.variables:
            changed = changed.expand(scores.shape)
        scores = torch.where(mask.seen, changed, -math.inf)
        if sink_logits is not None:
            scores = torch.cat([scores, sink_logits.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1)
        if sink_logits is not None:
            weights = weights[..., :-1]
        if spec.fp8_values and v_scale is not None:
            # An empty slot has a scale of 0.
            scales = _joined(v_scale, frame).clamp(min=reference.SMALLEST_SCALE).repeat_interleave(spec.group, 1).mT
            weights = reference.weights_through_fp8(weights * scales, scores.logsumexp(-1, keepdim=True)) / scales
        out = _grouped_matmul(weights.to(dtype), values, frame)
        # A query that sees no key has NaN for weights, and gives zeros.
        out = torch.where(scores.amax(-1, keepdim=True) == -math.inf, 0.0, out)
        return out.transpose(0, 1).reshape(1, spec.heads, -1, spec.value_size).to(q.dtype)

    def _mask(self, ring: Ring, slots: int, frame: Frame) -> _Mask:
        # A padding column's key lies past every real query's position, so causality hides it.
        in_chunk = frame.start + torch.arange(frame.width)
        keys = torch.cat([ring.tokens(frame.start, slots), in_chunk], 1)[:, None, None]
        h = torch.arange(self.spec.heads)[:, None, None]
        q = frame.positions[:, None, :, None]
        k = keys.clamp(min=0)  # An empty slot has the token -1, for which no expression is meant.
        return _Mask(h, q, k, self.sees(h, q, k) & (keys >= 0))


def _grouped_matmul(x: Tensor, shared: Tensor, frame: Frame) -> Tensor:
    """[batch, heads, width, a] times [batch, kv_heads, a, b], without repeating the KV heads."""
    heads = x.shape[1]
    kv_heads = shared.shape[1]
    product = x.reshape(frame.batch, kv_heads, heads // kv_heads * frame.width, x.shape[3]) @ shared
    return product.reshape(frame.batch, heads, frame.width, shared.shape[3])


def _real(stored: Stored, scale: Stored | Tensor | None, frame: Frame) -> Tensor:
    return _joined(stored, frame) if scale is None else _joined(stored, frame) * _joined(scale, frame)


def _joined(x: Stored | Tensor, frame: Frame) -> Tensor:
    if not isinstance(x, Stored):
        return x
    return torch.cat([reference.at_least_float(x.past), frame.unpacked(reference.at_least_float(x.chunk))], 2)
