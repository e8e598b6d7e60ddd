"""Attention over a latent. A step's shape decides whether it absorbs the weights or expands the latent."""

from typing import Any

from torch import Tensor

from attnrewrite.backends.hpu.matmul import ByMatmul
from attnrewrite.backends.hpu.slots import Frame
from attnrewrite.ir import latent


class LatentAttention:
    def __init__(self, expanded: Any) -> None:
        self.spec = expanded.spec
        self.expanded = expanded
        # It stacks the heads as queries of the one KV head, which an SDPA kernel would read once for each.
        self.absorbed = ByMatmul(expanded.spec.absorbed, expanded.bridge, expanded.mask)

    def __call__(
        self, q: Tensor, k: Tensor, _: Tensor, frame: Frame, key_weight: Tensor, value_weight: Tensor, **extras: Tensor
    ) -> Tensor:
        spec, latents = self.spec, self.absorbed.mask.attended(k, frame)
        if latent.is_cheaper_expanded(spec, frame.tokens.shape[1], latents.shape[2]):
            out: Tensor = self.expanded(q, *latent.expand(latents, key_weight, value_weight, spec), frame, **extras)
            return out
        if "sink_query" in extras:
            extras["sink_query"] = latent.absorb(extras["sink_query"], key_weight, spec)
        values = latents[..., : spec.latent_size]
        mixed = self.absorbed(latent.absorb(q, key_weight, spec), latents, values, frame, **extras)
        return latent.restore(mixed, value_weight, spec)
