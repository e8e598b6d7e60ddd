"""Attention by matmul and softmax, for what Habana's SDPA kernels cannot express."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.attention import Attention
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.fp8 import Scale
from attnrewrite.backends.hpu.masks import Mask
from attnrewrite.backends.hpu.slots import Frame, packed
from attnrewrite.ir.specs import AttentionSpec


class _Softmax(Attention):
    """A group's heads are stacked as extra queries, so that no KV head is repeated."""

    def _weights(
        self,
        q: Tensor,
        k: Tensor,
        frame: Frame,
        sink_query: Tensor | None,
        sink_logits: Tensor | None,
        q_scale: Scale = None,
        k_scale: Scale = None,
        clipped: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """float32 probabilities [batch, heads, width, slots], and the log of what they were divided by."""
        spec = self.spec
        k, k_scale = self.mask.attended(k, frame), self._attended(k_scale, frame)
        scores = self._scores(q, k, frame, q_scale, k_scale, clipped)
        if sink_query is not None:
            sink_scale = k_scale[:, :, : spec.sinks] if isinstance(k_scale, Tensor) else k_scale
            of_sinks = self._scores(sink_query, k[:, :, : spec.sinks], frame, q_scale, sink_scale, None)
            scores = torch.cat([of_sinks, scores[..., spec.sinks :]], -1)
        scores = self.mask.applied(scores, frame)
        if sink_logits is not None:
            scores = torch.cat([scores, sink_logits.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
        # A query that sees no key gives zeros.
        blind = scores.amax(-1, keepdim=True) == -math.inf
        scores = torch.where(blind, 0.0, scores)
        return torch.where(blind, 0.0, scores.softmax(-1)[..., : k.shape[2]]), scores.logsumexp(-1, keepdim=True)

    def _scores(
        self, q: Tensor, k: Tensor, frame: Frame, q_scale: Scale, k_scale: Scale, clipped: Tensor | None
    ) -> Tensor:
        if not self.spec.fp8_scores:
            scores = self._stacked(frame.unpacked(q)) @ fp8.widen(k, k_scale, q.dtype).mT
            return self._by_head(scores).float() * self.spec.scale
        largest = self.bridge.fp8_max
        q_scale = fp8.absmax_scale(q, largest) if q_scale is None else q_scale
        narrow = (
            fp8.quantize(q, q_scale) if clipped is None else fp8.quantize_counting(q, q_scale, clipped, largest, frame)
        )
        scores = fp8.matmul(self._stacked(frame.unpacked(narrow)), fp8.narrow(k), True) * _by_key(k_scale)
        if isinstance(q_scale, Tensor):
            q_scale = frame.unpacked(q_scale.expand(*q.shape[:3], 1))
        return self._by_head(scores) * (q_scale * self.spec.scale)

    def _stacked(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.spec.kv_heads, -1, x.shape[3])

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.spec.heads, -1, x.shape[3])


class ByMatmul(_Softmax):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        frame: Frame,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        clipped: Tensor | None = None,
    ) -> Tensor:
        weights, total = self._weights(q, k, frame, sink_query, sink_logits, q_scale, k_scale, clipped)
        weights = self._stacked(weights)
        if self.spec.fp8_values:
            out = self._fp8_values(weights, self._stacked(total), v, v_scale, frame)
        else:
            out = weights.to(q.dtype) @ self._wide(v, v_scale, q.dtype, frame)
        return packed(self._by_head(out)).to(q.dtype)

    def _fp8_values(self, weights: Tensor, total: Tensor, v: Tensor, v_scale: Scale, frame: Frame) -> Tensor:
        """Rounds the weights as `reference.weights_through_fp8` does, with each value's scale riding on them."""
        factor = torch.exp2(torch.remainder(total / math.log(2), 1))
        weights = weights * _by_key(self._attended(v_scale, frame)) * factor
        scale = fp8.absmax_scale(weights, self.bridge.fp8_max).log2().ceil().exp2()
        return fp8.matmul(fp8.quantize(weights, scale), self._narrow(v, frame), False) * (scale / factor)


class Observer(_Softmax):
    """`reference.observe` without a wait for the host."""

    def __init__(self, spec: AttentionSpec, bridge: Bridge, mask: Mask) -> None:
        super().__init__(spec, bridge, mask)
        self.first_token_sees_itself = spec.is_familiar

    def __call__(
        self,
        largest: Tensor,
        chunks: Sequence[Tensor],
        keys: Tensor,
        frame: Frame,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
    ) -> None:
        def among_real(x: Tensor) -> Tensor:
            most = torch.where(frame.real[:, None], x.abs().amax(-1).float(), 0).amax((0, 2))
            return most[:, None].expand(-1, self.spec.heads // most.shape[0]).flatten()

        if sink_logits is None and self.first_token_sees_itself:
            # A row's first token then reaches 1, and nothing can pass that.
            probabilities = frame.real.any().float().expand(self.spec.heads)
        else:
            probabilities = among_real(self._weights(chunks[0], keys, frame, sink_query, sink_logits)[0])
        seen = [*(among_real(frame.unpacked(chunk)) for chunk in chunks), probabilities]
        largest.copy_(torch.maximum(largest, torch.stack(seen)))


def _by_key(scale: Scale) -> Tensor | float:
    assert scale is not None
    return scale.mT if isinstance(scale, Tensor) else scale
