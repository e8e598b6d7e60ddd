"""One additive mask a bucket, which carries causality, windows, spans, sinks, ALiBi and padding."""

from dataclasses import replace

import torch
from torch import Tensor

from attnrewrite.backends.hpu.slots import Frame, held_tokens, may_wrap
from attnrewrite.ir.specs import FULL, AttentionSpec, StoreSpec

_HIDDEN = -1e9
"""As in Intel's tests: -inf over a whole slice of a row can break the fused softmax."""


class Mask:
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        self.spec, self.store = spec, StoreSpec(spec.sinks, spec.reach)
        self.last_position = spec.last_position
        self.geometry = replace(spec, layer=0, scale=1.0, head_ids=()).dumps()
        """Equal for layers that can share a mask."""
        # Made here, since a captured graph must not copy from the host.
        spans = spec.head_spans if len(set(spec.head_spans)) > 1 else spec.head_spans[:1]
        self.spans = torch.tensor(spans, device=device)[:, None, None]
        self.slopes = (
            torch.tensor(spec.slopes, dtype=torch.float32, device=device)[:, None, None] if spec.slopes else None
        )

    def attended(self, store: Tensor, frame: Frame) -> Tensor:
        """The slots that this bucket reads."""
        return store if may_wrap(self.store, frame.bucket) else store[:, :, : frame.bucket]

    def __call__(self, frame: Frame, slots: int, dtype: torch.dtype) -> Tensor:
        """[batch, heads or 1, width, slots]"""
        key = (self.geometry, slots, dtype)
        if key not in frame.masks:
            frame.masks[key] = self._make(frame, slots).to(dtype)
        return frame.masks[key]

    def _make(self, frame: Frame, slots: int) -> Tensor:
        spec = self.spec
        queries, keys = frame.tokens[:, None, :, None], held_tokens(self.store, frame.last, slots)[:, None, None]
        seen = (keys <= queries) & ((queries - keys < self.spans) | (keys < spec.sinks))
        # As `spec.positions_in_use`, whose cached property Dynamo cannot trace under Python 3.11.
        query_at = queries.clamp(max=self.last_position)
        key_at = torch.where(keys < spec.sinks, keys, keys - (queries - query_at)) if spec.cache_positions else keys
        if spec.native_window < FULL:
            seen = seen & (query_at - key_at < spec.native_window)
        if spec.native_chunk < FULL:
            seen = seen & (query_at // spec.native_chunk == key_at // spec.native_chunk)
        if self.slopes is None:
            return (~seen).float() * _HIDDEN
        if spec.rounded_slopes_gain is None:
            return torch.where(seen, self.slopes * (key_at - query_at), _HIDDEN)
        return torch.where(
            seen, (self.slopes.bfloat16() * key_at.bfloat16()).float() * spec.rounded_slopes_gain, _HIDDEN
        )
