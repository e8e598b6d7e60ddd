"""Opens a saved cache of expanded heads under a plan that caches the latent.

Such keys and values are projections of a latent, so least squares finds one that gives them again, up to their own
rounding. Where the weights leave several, any will do.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.ir import latent, ops
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.program import Program, Store

_SLOTS_AT_ONCE = 512
_LEAST_ERROR = 1e-4
_ROUNDINGS = 4


@dataclass(frozen=True)
class Expanded:
    """A store of latents, and the attention op that says how they expand."""

    program: Program
    attention: Node
    of_latents: Store

    @staticmethod
    def of(program: Program, store: Store) -> "Expanded":
        attention = next(node for node in program.attentions() if ops.spec_of(node).layer == store.layer)
        return Expanded(program, attention, store)

    @property
    def store(self) -> Store:
        """As it is under `latent.mode = "expand"`."""
        spec = ops.spec_of(self.attention)
        ((_, _, dtype),) = self.of_latents.parts
        parts = (("k", spec.key_size, dtype), ("v", spec.value_size, dtype))
        return replace(self.of_latents, heads=spec.kv_heads, parts=parts)

    def latents(self, k: Tensor, v: Tensor, precision: float) -> Tensor | None:
        """[rows, 1, slots, size], or None if no latents expand to within `precision` of `k` and `v`."""
        spec, given, evaluate = ops.spec_of(self.attention), Operands(self.attention), Evaluator(self.program, 1)
        key_weight, value_weight = evaluate(given.key_weight).double(), evaluate(given.value_weight).double()
        # Along a direction that the weights shrink to their rounding, the file holds nothing but noise.
        inverse = torch.linalg.pinv(
            torch.cat([key_weight, value_weight], 1).flatten(0, 1), rtol=torch.finfo(k.dtype).eps
        )
        pieces = []
        for keys, values in zip(k.split(_SLOTS_AT_ONCE, 2), v.split(_SLOTS_AT_ONCE, 2), strict=True):
            outputs = torch.cat([keys[..., spec.own_channels], values], -1).transpose(1, 2).flatten(2)
            solved = (outputs.double() @ inverse.T).to(k.dtype)
            pieces.append(torch.cat([solved[:, None], keys[:, :1, :, spec.shared_channels]], -1))
            if not keys.numel():
                continue
            again = torch.cat(latent.expand(pieces[-1].double(), key_weight, value_weight, spec), -1)
            saved = torch.cat([keys, values], -1).double()
            if not (again - saved).norm() <= max(_ROUNDINGS * precision, _LEAST_ERROR) * saved.norm():
                return None
        return torch.cat(pieces, 2)
