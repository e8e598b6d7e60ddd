"""Attention on Gaudi: Habana's SDPA kernels where they can compute a layer, and decoding on a pool's pages."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.dense.attention import DenseAttention, KeyMask
from attnrewrite.backends.dense.frame import Frame, packed
from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.fp8 import HpuArithmetic
from attnrewrite.backends.hpu.frame import PageFrame, PoolFrame
from attnrewrite.expr.expressions import SCORE, Expr
from attnrewrite.expr.variants import split_bias
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, dtype_of
from attnrewrite.ir.specs import AttentionSpec, Retention

_HIDDEN = -1e9
"""As in Intel's tests: -inf over a whole slice of a query's keys can break Habana's softmax."""


def why_not_sdpa(attention: Node) -> list[str]:
    """In the words of the report. Empty where `FusedSDPA` or `fp8_fused_sdpa` computes this attention."""
    spec = ops.spec_of(attention)
    given = Operands(attention)
    rest, bias = split_bias(spec.for_all.score)
    mask_is_bfloat16 = spec.fp8_scores or spec.fp8_values or dtype_of(attention) != torch.float32
    one_scale_each = len(spec.shared_scales) == 3 and spec.probability_scale is not None
    score_name = "softcap" if spec.standard.softcap else "a score function that is not a bias"
    bias_name = "ALiBi" if spec.standard.slopes else "a bias"
    obstacles = {
        score_name: rest is not SCORE,
        "sink logits": given.sink_logits is not None,
        "sinks at cache positions": given.sink_query is not None,
        "a bias that each query computes": bool(spec.distances),
        f"{bias_name}, which a bfloat16 mask would round": mask_is_bfloat16 and not _only_hides(bias),
        "FP8 in only one matmul": spec.fp8_scores != spec.fp8_values,
        "FP8 scales for each token or head": spec.fp8_scores and spec.fp8_values and not one_scale_each,
        "a rounded latent": spec.values_in_keys,  # A kernel would read it once for each head.
    }
    return [reason for reason, present in obstacles.items() if present]


def _only_hides(bias: Expr) -> bool:
    """Whether it is 0 or -inf everywhere, which leaves nothing to round."""
    if bias.op == "where":
        return all(map(_only_hides, bias.args[1:]))
    return bias.op == "number" and bias.value in (0, -math.inf)


def can_page(attention: Node) -> bool:
    """Exact tokens lie in a second list of pages. FP8 probabilities and a bias by distance go by whole rows."""
    spec = ops.spec_of(attention)
    return not (spec.exact or spec.fp8_scores or spec.fp8_values or spec.distances)


class HpuAttention(DenseAttention):
    """By matmul and softmax. On a pool each page is scored by itself, so a long row costs the short ones nothing."""

    arithmetic: HpuArithmetic

    def mask(self, frame: Frame, k: Tensor, k_exact: Tensor | None = None) -> KeyMask:
        return super().mask(frame.pages(self.store) if isinstance(frame, PoolFrame) else frame, k, k_exact)

    def by_matmul(self, frame: Frame, mask: KeyMask, q: Tensor, k: Tensor, v: Tensor, **extras: Any) -> Tensor:
        if not isinstance(frame, PoolFrame):
            return super().by_matmul(frame, mask, q, k, v, **extras)
        pages = frame.pages(self.store)
        scores = self.scores(pages, mask, q, k, extras.get("sink_query"))[:, :, 0]
        return _merged(frame, pages, scores, v.to(self.dtype), extras.get("sink_logits"))


def _merged(frame: Frame, pages: PageFrame, scores: Tensor, v: Tensor, sink_logits: Tensor | None) -> Tensor:
    """One softmax over all pages of a row, from scores [pages, heads, slots]."""
    count, heads, slots = scores.shape
    scores = torch.where(pages.real[..., None], scores, -math.inf)
    belongs = pages.owners == frame.arange(frame.batch)[:, None]
    peaks = torch.where(belongs[..., None], scores.amax(-1), -math.inf).amax(1)
    peaks = peaks if sink_logits is None else torch.maximum(peaks, sink_logits.float())
    peaks = torch.where(peaks == -math.inf, 0.0, peaks)
    weights = (scores - peaks.index_select(0, pages.rows)[..., None]).exp()
    mixed = (weights.to(v.dtype).view(count, v.shape[1], -1, slots) @ v).view(count, heads, -1).float()
    # In the product below, one row's NaN would reach all others. So it goes into that row's total instead.
    masses = torch.where(mixed.sum(-1).abs() < math.inf, weights.sum(-1), math.nan)
    totals = torch.where(belongs[..., None], masses, 0.0).sum(1)
    totals = totals if sink_logits is None else totals + (sink_logits.float() - peaks).exp()
    sums = belongs.float() @ mixed.nan_to_num(0, 0, 0).flatten(1)
    # A query that sees no key gives zeros.
    return packed(sums.view(frame.batch, heads, 1, -1) / totals[..., None, None].clamp(min=1e-30))


class Sdpa(HpuAttention):
    """Habana's kernel reads one bucket of the stores under one additive mask."""

    def __init__(self, spec: AttentionSpec, store: Retention, arithmetic: HpuArithmetic, dtype: torch.dtype) -> None:
        super().__init__(spec, store, arithmetic, dtype)
        self.bias = arithmetic.formula(split_bias(spec.for_all.score)[1])

    def attend(self, frame: Frame, mask: KeyMask, q: Tensor, k: Tensor, v: Tensor, **extras: Any) -> Tensor:
        if isinstance(frame, PoolFrame):
            return self.by_matmul(frame, mask, q, k, v)
        bias = torch.where(mask.seen, self.bias(mask.h, mask.q, mask.k), -math.inf)
        largest = bias.amax(-1, keepdim=True)
        # Softmax ignores a shift. With the largest at zero, no bias can sink the visible keys to the hidden ones.
        shifted = (bias - largest).clamp(min=_HIDDEN)
        # A query that sees no key is shown all of them, and then gives zeros.
        blind = largest == -math.inf
        return packed(torch.where(blind, 0.0, self._kernel(frame, q, k, v, torch.where(blind, 0.0, shifted), **extras)))

    def _kernel(self, frame: Frame, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, **extras: Any) -> Tensor:
        # No dropout; not `is_causal`, which aligns top-left; the default softmax; recompute. It takes no keywords.
        options = (0.0, False, self.spec.scale, "None", True)
        wide = [x.to(q.dtype) for x in (k, v, bias)]
        out: Tensor = self.arithmetic.bridge.fused_sdpa.apply(frame.unpacked(q), *wide, *options)
        return out


class SdpaFp8(Sdpa):
    def _kernel(self, frame: Frame, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, **extras: Any) -> Tensor:
        q = frame.unpacked(self.arithmetic.quantize_counting(q, extras["q_scale"], extras["clipped"], frame))
        scales = {f"d_scale_{side}": extras[f"{side}_scale"].view(1) for side in "qkvs"}
        options = {"attn_mask": bias.bfloat16(), "scale": self.spec.scale, "recompute": True, **scales}
        options["q_scale_s"] = scales["d_scale_s"].reciprocal()
        out: Tensor = self.arithmetic.bridge.fp8_fused_sdpa(q, fp8.narrow(k), fp8.narrow(v), **options)[0]
        return out


class Observer(DenseAttention):
    """`reference.observe` without a wait for the host."""

    def observe(
        self,
        frame: Frame,
        largest: Tensor,
        chunks: Sequence[Tensor],
        keys: Tensor,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
    ) -> None:
        def among_real(x: Tensor) -> Tensor:
            most = torch.where(frame.real[:, None], x.abs().amax(-1).float(), 0).amax((0, 2))
            return most[:, None].expand(-1, self.spec.heads // most.shape[0]).flatten()

        if sink_logits is None and self.sees_its_own_key:
            # A row's first token then reaches 1, and nothing can pass that.
            probabilities = frame.real.any().float().expand(self.spec.heads)
        else:
            scores = self.scores(frame, self.mask(frame, keys), chunks[0], keys, sink_query)
            probabilities = among_real(self.softmax(scores, sink_logits)[0])
        seen = [*(among_real(frame.unpacked(chunk)) for chunk in chunks), probabilities]
        largest.copy_(torch.maximum(largest, torch.stack(seen)))
