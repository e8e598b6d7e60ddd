"""Attention by matmul and softmax over all the slots that a step reads."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.dense.frame import Frame, packed
from attnrewrite.expr.expressions import Expr
from attnrewrite.expr.formula import Formula
from attnrewrite.ir import latent
from attnrewrite.ir.codecs import SMALLEST_SCALE
from attnrewrite.ir.reference import bias_at
from attnrewrite.ir.specs import AttentionSpec, Retention

Scale = Tensor | float
"""Real value = FP8 value * scale."""


class Arithmetic:
    """The casts and the FP8 product of a device, and how it spells expressions."""

    device: torch.device
    fp8_max: float

    def dtype(self, model: torch.dtype) -> torch.dtype:
        """That of the two wide matmuls."""
        return model

    def formula(self, root: Expr, dtype: torch.dtype = torch.float32) -> Formula:
        return Formula(root, self.device, dtype)

    def quantize(self, x: Tensor, scale: Tensor) -> Tensor:
        raise NotImplementedError

    def widen(self, x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def fp8_matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        """Unscaled, in float32. `b` has FP8 values, though a plan may keep it in a wide dtype."""
        raise NotImplementedError

    def quantize_counting(self, x: Tensor, scale: Tensor, clipped: Tensor | None, frame: Frame) -> Tensor:
        """For packed `x`. `clipped` gains the values of real tokens that saturate."""
        if clipped is not None:
            clipped.add_(((x.float().abs() > self.fp8_max * scale) & frame.real.reshape(-1, 1)).sum())
        return self.quantize(x, scale)


def absmax_scale(x: Tensor, largest: float) -> Tensor:
    return (x.abs().amax(-1, keepdim=True).float() / largest).clamp(min=SMALLEST_SCALE)


class KeyMask(NamedTuple):
    """The expressions' variables, and which keys are seen. Each broadcasts against [batch, heads, width, slots]."""

    h: Tensor
    q: Tensor
    k: Tensor
    seen: Tensor


class DenseAttention:
    """As `reference.attention`, on keys and values [batch, kv_heads, slots, size] that the frame has read.

    They come decoded, or else in FP8 with their scales.
    """

    def __init__(self, spec: AttentionSpec, store: Retention, arithmetic: Arithmetic, dtype: torch.dtype) -> None:
        self.spec = spec
        self.store = store
        self.exact_store = spec.exact_store
        self.arithmetic = arithmetic
        self.dtype = arithmetic.dtype(dtype)
        self.score_dtype = torch.promote_types(dtype, torch.float32)
        self.sees_its_own_key = spec.is_standard
        # The constants are made here, since a compiled step must not copy from the host.
        self.heads = torch.arange(spec.heads, device=arithmetic.device)[:, None, None]
        self.sees = arithmetic.formula(spec.for_all.mask)
        self.score = arithmetic.formula(spec.for_all.score, self.score_dtype)
        self.ignores_scores = "score" not in spec.for_all.score.variables
        self.reads_exact = arithmetic.formula(spec.reads_exact)

    def __call__(
        self,
        frame: Frame,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_exact: Tensor | None = None,
        v_exact: Tensor | None = None,
        key_weight: Tensor | None = None,
        value_weight: Tensor | None = None,
        **extras: Any,
    ) -> Tensor:
        spec = self.spec
        mask = frame.once(self, lambda: self.mask(frame, k, k_exact))
        if "k_scale" in extras and not spec.fp8_scores:
            k = self.arithmetic.widen(k, extras.pop("k_scale"), self.dtype)
        if "v_scale" in extras and not spec.fp8_values:
            v = self.arithmetic.widen(v, extras.pop("v_scale"), self.dtype)
        if k_exact is not None and v_exact is not None:
            # The exact store comes first, since it has the sinks.
            k, v = (torch.cat([x.to(self.dtype) for x in both], 2) for both in ((k_exact, k), (v_exact, v)))
        if spec.values_in_keys:
            k = torch.cat([v, k], -1)
        if key_weight is None or value_weight is None:
            return self.attend(frame, mask, q, k, v, **extras).to(q.dtype)
        if frame.has_fixed_shapes and latent.is_cheaper_expanded(spec, frame.width, k.shape[2]):
            return self.attend(frame, mask, q, *latent.expand(k, key_weight, value_weight, spec), **extras).to(q.dtype)
        if "sink_query" in extras:
            extras["sink_query"] = latent.absorb(extras["sink_query"], key_weight, spec)
        mixed = self.by_matmul(frame, mask, latent.absorb(q, key_weight, spec), k, k[..., : spec.latent_size], **extras)
        return latent.restore(mixed.to(q.dtype), value_weight, spec)

    def mask(self, frame: Frame, k: Tensor, k_exact: Tensor | None = None) -> KeyMask:
        queries = frame.positions[:, None, :, None]
        keys = frame.tokens(k.shape[2], self.store)[:, None, None]
        if k_exact is None:
            return KeyMask(self.heads, queries, keys, self.sees(self.heads, queries, keys))
        # A token may be in both stores, and a query sees it in one of the two.
        exact = frame.tokens(k_exact.shape[2], self.exact_store)[:, None, None]
        chosen = torch.cat([self.reads_exact(None, queries, exact), ~self.reads_exact(None, queries, keys)], -1)
        keys = torch.cat([exact, keys], -1)
        return KeyMask(self.heads, queries, keys, self.sees(self.heads, queries, keys) & chosen)

    def attend(self, frame: Frame, mask: KeyMask, q: Tensor, k: Tensor, v: Tensor, **extras: Any) -> Tensor:
        """The packed result. A device with a kernel for attention calls it here."""
        return self.by_matmul(frame, mask, q, k, v, **extras)

    def by_matmul(self, frame: Frame, mask: KeyMask, q: Tensor, k: Tensor, v: Tensor, **extras: Any) -> Tensor:
        sink_logits, v_scale = extras.pop("sink_logits", None), extras.pop("v_scale", 1.0)
        weights, total = self.softmax(self.scores(frame, mask, q, k, **extras), sink_logits)
        weights = _stacked(weights, v.shape[1])
        if self.spec.fp8_values:
            out = self._fp8_values(weights, _stacked(total, v.shape[1]), v, v_scale)
        else:
            out = weights.to(self.dtype) @ v.to(self.dtype)
        return packed(self._by_head(out, frame))

    def scores(
        self,
        frame: Frame,
        mask: KeyMask,
        q: Tensor,
        k: Tensor,
        sink_query: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Scale = 1.0,
        clipped: Tensor | None = None,
        distance_bias: Tensor | None = None,
    ) -> Tensor:
        """[batch, heads, width, slots] after the score function, with -inf for each hidden key."""
        scores, sinks = self._products(frame, q, k, q_scale, k_scale, clipped), self.spec.sinks
        if sink_query is not None and frame.has_sinks_first:
            sink_scale = k_scale[:, :, :sinks] if isinstance(k_scale, Tensor) else k_scale
            of_sinks = self._products(frame, sink_query, k[:, :, :sinks], q_scale, sink_scale)
            scores = torch.cat([of_sinks, scores[..., sinks:]], -1)
        elif sink_query is not None:
            scores = torch.where(mask.k < sinks, self._products(frame, sink_query, k, q_scale, k_scale), scores)
        changed = self.score(mask.h, mask.q, mask.k, scores)
        if distance_bias is not None:
            changed = changed + bias_at(frame.unpacked(distance_bias), mask.q - mask.k)
        return torch.where(mask.seen, changed.expand(scores.shape) if self.ignores_scores else changed, -math.inf)

    def softmax(self, scores: Tensor, sink_logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """The probabilities, and the log of what they were divided by."""
        if sink_logits is None and self.sees_its_own_key:
            return scores.softmax(-1), scores.logsumexp(-1, keepdim=True)
        # A further column takes no value. A query that sees no key gives it all its weight, and so gives zeros.
        peak = scores.amax(-1, keepdim=True)
        column = torch.full_like(peak, -math.inf)
        if sink_logits is not None:
            column = sink_logits.to(scores.dtype)[:, None, None].expand(peak.shape)
        scores = torch.cat([scores, torch.where(peak == -math.inf, 0.0, column)], -1)
        return scores.softmax(-1)[..., :-1], scores.logsumexp(-1, keepdim=True)

    def _products(
        self, frame: Frame, q: Tensor, k: Tensor, q_scale: Tensor | None, k_scale: Scale, clipped: Tensor | None = None
    ) -> Tensor:
        if not self.spec.fp8_scores:
            products = _stacked(frame.unpacked(q.to(self.dtype)), k.shape[1]) @ k.to(self.dtype).transpose(2, 3)
            return self._by_head(products, frame).to(self.score_dtype) * self.spec.scale
        q_scale = absmax_scale(q, self.arithmetic.fp8_max) if q_scale is None else q_scale
        narrow = frame.unpacked(self.arithmetic.quantize_counting(q, q_scale, clipped, frame))
        products = self.arithmetic.fp8_matmul(_stacked(narrow, k.shape[1]), k, True) * _by_key(k_scale)
        return self._by_head(products, frame) * (frame.unpacked(q_scale.expand(*q.shape[:3], 1)) * self.spec.scale)

    def _fp8_values(self, weights: Tensor, total: Tensor, v: Tensor, v_scale: Scale) -> Tensor:
        """Rounds the weights as `reference.weights_through_fp8` does, with each value's scale riding on them."""
        factor = torch.exp2(torch.remainder(total / math.log(2), 1))
        weights = weights * _by_key(v_scale) * factor
        scale = absmax_scale(weights, self.arithmetic.fp8_max).log2().ceil().exp2()
        return self.arithmetic.fp8_matmul(self.arithmetic.quantize(weights, scale), v, False) * (scale / factor)

    def _by_head(self, x: Tensor, frame: Frame) -> Tensor:
        return x.reshape(frame.batch, self.spec.heads, frame.width, x.shape[3])


def _stacked(x: Tensor, kv_heads: int) -> Tensor:
    """A group's heads as further queries, so that no KV head is repeated."""
    batch, heads, width, size = x.shape
    return x.reshape(batch, kv_heads, heads // kv_heads * width, size)


def _by_key(scale: Scale) -> Scale:
    return scale.transpose(2, 3) if isinstance(scale, Tensor) else scale
