"""Attention through Habana's SDPA kernels, which read one bucket of the stores under one mask."""

import torch
from torch import Tensor

from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.fp8 import Scale
from attnrewrite.backends.hpu.masks import Mask
from attnrewrite.backends.hpu.slots import Frame, packed
from attnrewrite.ir.specs import AttentionSpec


class Attention:
    def __init__(self, spec: AttentionSpec, bridge: Bridge, mask: Mask) -> None:
        self.spec = spec
        self.bridge = bridge
        self.mask = mask

    def _attended(self, scale: Scale, frame: Frame) -> Scale:
        return self.mask.attended(scale, frame) if isinstance(scale, Tensor) else scale

    def _wide(self, store: Tensor, scale: Scale, dtype: torch.dtype, frame: Frame) -> Tensor:
        return fp8.widen(self.mask.attended(store, frame), self._attended(scale, frame), dtype)

    def _narrow(self, store: Tensor, frame: Frame) -> Tensor:
        return fp8.narrow(self.mask.attended(store, frame))


class Sdpa(Attention):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, frame: Frame, k_scale: Scale = None, v_scale: Scale = None
    ) -> Tensor:
        k, v = self._wide(k, k_scale, q.dtype, frame), self._wide(v, v_scale, q.dtype, frame)
        mask, blind = self.mask.additive(frame, k.shape[2], q.dtype)
        # No dropout; not `is_causal`, which aligns top-left; the default softmax; recompute. It takes no keywords.
        options = (0.0, False, self.spec.scale, "None", True)
        out = self.bridge.fused_sdpa.apply(frame.unpacked(q), k, v, mask, *options)
        return packed(torch.where(blind, 0.0, out))


class SdpaFp8(Attention):
    def __init__(
        self,
        spec: AttentionSpec,
        bridge: Bridge,
        mask: Mask,
        device: torch.device,
        q_scale: float,
        k_scale: float,
        v_scale: float,
    ) -> None:
        super().__init__(spec, bridge, mask)
        assert spec.probability_scale is not None
        self.q_scale = q_scale
        scales = {
            "d_scale_q": q_scale,
            "d_scale_k": k_scale,
            "d_scale_v": v_scale,
            "q_scale_s": 1 / spec.probability_scale,
            "d_scale_s": spec.probability_scale,
        }
        # Tensors, since the overload for numbers also needs a scale for the output, and then rounds that to FP8.
        self.scales = {name: torch.tensor([x], dtype=torch.float32, device=device) for name, x in scales.items()}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, frame: Frame, clipped: Tensor) -> Tensor:
        queries = frame.unpacked(fp8.quantize_counting(q, self.q_scale, clipped, self.bridge.fp8_max, frame))
        k, v = self._narrow(k, frame), self._narrow(v, frame)
        mask, blind = self.mask.additive(frame, k.shape[2], torch.bfloat16)
        out, _, _ = self.bridge.fp8_fused_sdpa(
            queries, k, v, attn_mask=mask, scale=self.spec.scale, recompute=True, **self.scales
        )
        return packed(torch.where(blind, 0.0, out)).to(q.dtype)
