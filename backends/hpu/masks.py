"""A layer's mask and score function over the slots of one bucket, computed from their expressions."""

import math

import torch
from torch import Tensor

from attnrewrite.backends.hpu.slots import Frame, held_tokens, may_wrap
from attnrewrite.expr.expressions import Expr
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.variants import split_bias
from attnrewrite.ir.specs import AttentionSpec, StoreSpec

_HIDDEN = -1e9
"""As in Intel's tests: -inf over a whole slice of a query's keys can break Habana's softmax."""


class Mask:
    """Its tensors are [batch, heads or 1, width, slots]. Attentions that share one compute it once in a region."""

    def __init__(self, spec: AttentionSpec, device: torch.device, name: int) -> None:
        self.name = name
        self.store = StoreSpec(spec.sinks, spec.reach)
        # The constants are made here, since a compiled step must not copy from the host.
        self.heads = torch.arange(spec.heads, device=device)[:, None, None]
        self.sees = Formula(spec.for_all.mask, device)
        self.score = Formula(spec.for_all.score, device)
        self.bias = Formula(split_bias(spec.for_all.score)[1], device)

    def attended(self, store: Tensor, frame: Frame) -> Tensor:
        """The slots that this bucket reads."""
        return store if may_wrap(self.store, frame.bucket) else store[:, :, : frame.bucket]

    def applied(self, scores: Tensor, frame: Frame) -> Tensor:
        """float32 `scores` after the score function, with -inf for each hidden key."""
        slots = scores.shape[3]
        changed = self.score(*self._places(frame, slots), scores).expand(scores.shape)
        return torch.where(self._seen(frame, slots), changed, -math.inf)

    def additive(self, frame: Frame, slots: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """For a score function that only adds a bias: a finite mask to add, and which queries see no key.

        Such a query is shown every key, so the caller must replace its result with zeros.
        """
        key = (self.name, slots, dtype)
        if key not in frame.masks:
            bias = torch.where(self._seen(frame, slots), self.bias(*self._places(frame, slots)), -math.inf)
            largest = bias.amax(-1, keepdim=True)
            blind = largest == -math.inf
            # Softmax ignores a shift. With the largest at zero, no bias can sink the visible keys to the hidden ones.
            shifted = (bias - largest).clamp(min=_HIDDEN)
            frame.masks[key] = torch.where(blind, 0.0, shifted).to(dtype), blind
        return frame.masks[key]  # type: ignore[no-any-return]

    def _seen(self, frame: Frame, slots: int) -> Tensor:
        key = (self.name, slots)
        if key not in frame.masks:
            seen = self.sees(*self._places(frame, slots))
            batch, width = frame.tokens.shape
            frame.masks[key] = seen.expand(torch.broadcast_shapes(seen.shape, (batch, 1, width, slots)))
        return frame.masks[key]  # type: ignore[no-any-return]

    def _places(self, frame: Frame, slots: int) -> tuple[Tensor, Tensor, Tensor]:
        """The expressions' `h`, `q` and `k`."""
        keys = held_tokens(self.store, frame.last, slots)
        return self.heads, frame.tokens[:, None, :, None], keys[:, None, None]


class Masks:
    """Gives layers that are alike one Mask."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.known: dict[tuple[Expr, Expr, int, int, int], Mask] = {}

    def __call__(self, spec: AttentionSpec) -> Mask:
        key = (*spec.for_all, spec.heads, spec.sinks, spec.reach)
        if key not in self.known:
            self.known[key] = Mask(spec, self.device, len(self.known))
        return self.known[key]
