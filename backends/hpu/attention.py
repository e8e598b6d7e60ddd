"""Attention through Habana's fused kernels, which read one bucket of the stores under one mask."""

import torch
from torch import Tensor

from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.fp8 import Scale
from attnrewrite.backends.hpu.masks import Mask
from attnrewrite.backends.hpu.slots import Frame, packed
from attnrewrite.ir.specs import AttentionSpec


class Attention:
    def __init__(self, spec: AttentionSpec, bridge: Bridge, device: torch.device) -> None:
        self.spec, self.bridge, self.mask = spec, bridge, Mask(spec, device)

    def _attended(self, scale: Scale, frame: Frame) -> Scale:
        return self.mask.attended(scale, frame) if isinstance(scale, Tensor) else scale

    def _wide(self, store: Tensor, scale: Scale, dtype: torch.dtype, frame: Frame) -> Tensor:
        return fp8.widen(self.mask.attended(store, frame), self._attended(scale, frame), dtype)

    def _narrow(self, store: Tensor, frame: Frame) -> Tensor:
        return fp8.narrow(self.mask.attended(store, frame))


class Fused(Attention):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, frame: Frame, k_scale: Scale = None, v_scale: Scale = None
    ) -> Tensor:
        k, v = self._wide(k, k_scale, q.dtype, frame), self._wide(v, v_scale, q.dtype, frame)
        mask = self.mask(frame, k.shape[2], q.dtype)
        # No dropout; not `is_causal`, which aligns top-left; the default softmax; recompute. It takes no keywords.
        options = (0.0, False, self.spec.scale, "None", True)
        return packed(self.bridge.fused_sdpa.apply(frame.unpacked(q), k, v, mask, *options))


class FusedFp8(Attention):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        frame: Frame,
        q_scale: float,
        k_scale: float,
        v_scale: float,
        probability_scale: float,
        clipped: Tensor,
    ) -> Tensor:
        k, v = self._narrow(k, frame), self._narrow(v, frame)
        out, _, _ = self.bridge.fp8_fused_sdpa(
            frame.unpacked(fp8.quantize_counting(q, q_scale, clipped, self.bridge.fp8_max, frame)),
            k,
            v,
            attn_mask=self.mask(frame, k.shape[2], torch.bfloat16),
            scale=self.spec.scale,
            d_scale_q=q_scale,
            d_scale_k=k_scale,
            d_scale_v=v_scale,
            q_scale_s=1 / probability_scale,
            d_scale_s=probability_scale,
            recompute=True,
        )
        return packed(out).to(q.dtype)
