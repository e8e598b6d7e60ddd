"""What decides the contents of a cache: the weights, what attention computes, and each pass's fingerprint.

The backend, buckets and fusion do not. Everything is spelled out here, so that saved files survive a change to the
fields of a spec.
"""

import hashlib
import json
import math
from typing import Any, Protocol

import torch
from torch import Tensor

from attnrewrite.analysis.layers import Layer
from attnrewrite.cache.probe import first_difference, take_probe
from attnrewrite.expr.expressions import digest
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.passes.fingerprints import plain_value
from attnrewrite.plan.planner import Planned
from attnrewrite.support.devices import product_dtype
from attnrewrite.support.identity import full_digest, model_name, sampled_digest
from attnrewrite.support.torch_private import saved_buffers

_ATTENTION = {
    "heads": "number of heads",
    "kv_heads": "number of KV heads",
    "native_window": "window",
    "native_chunk": "chunked mask",
    "softcap": "cap on the scores",
    "slopes": "ALiBi",
    "expressions": "mask or bias",
    "choice": "choice of keys",
}
"""What a few tokens need not show."""
_PLACED_FINGERPRINTS = ("window", "fp8", "parallel")
"""The file format gives these passes a place each. The fingerprints of all others follow, with their names."""


class WeightWatch(Protocol):
    @property
    def revision(self) -> int: ...

    def check_every_weight(self) -> None: ...


class Provenance:
    def __init__(self, planned: Planned, watch: WeightWatch, known_ids: int) -> None:
        self.planned = planned
        self.watch = watch
        self.known_ids = known_ids
        self.name = model_name(planned.model)
        self._weights = (-1, "")

    def model_digest(self, version: int) -> str:
        """Of the weights, as of the latest `watch.check_every_weight`."""
        if version == 1:
            return sampled_digest(self.planned.model)
        if self._weights[0] != (revision := self.watch.revision):
            self._weights = revision, full_digest(self.planned.model.parameters())
        return self._weights[1]

    def buffers_digest(self) -> str:
        """A buffer such as a router's bias may change too few tokens for the probe to show it."""
        return full_digest(saved_buffers(self.planned.model))

    def plan_digests(self, version: int) -> list[str]:
        """Those that a file of this version may hold. Version 1 held a length where later ones hold a probe."""
        found = [(current.name, current.fingerprint()) for current in self.planned.passes]
        window, fp8, shard = (dict(found).get(name, []) for name in _PLACED_FINGERPRINTS)
        others = [pair for pair in found if pair[0] not in _PLACED_FINGERPRINTS and pair[1] is not None]
        plans = [[window, fp8, shard]]
        if version == 1:  # It also fixed the length for a table that grows with use, which changes no key.
            fixed = self.planned.fixed_length
            plans = [[window, fp8, length, shard] for length in (fixed, fixed or self.planned.wanted_length)]
        return [hashlib.sha256(json.dumps(plan + others, default=plain_value).encode()).hexdigest() for plan in plans]

    def attention(self) -> list[dict[str, Any]]:
        return [
            {
                "heads": spec.heads,
                "kv_heads": spec.kv_heads,
                "native_window": spec.standard.window,
                "native_chunk": spec.standard.block,
                "softcap": spec.standard.softcap,
                "slopes": spec.standard.slopes,
                "rounded_slopes_gain": spec.standard.rounded_slopes_gain,
                "expressions": None if spec.is_standard else digest(spec.mask, spec.score),
                "choice": _choice(layer),
            }
            for layer in self.planned.layers
            for spec in [layer.spec]
        ]

    def precision(self) -> float:
        """The rounding of the coarsest arithmetic in use."""
        dtypes = {self.planned.dtype} | {weight.dtype for weight in self.planned.model.parameters()}
        dtypes = {product_dtype(dtype, self.planned.program.device) for dtype in dtypes}
        # Packed weights are multiplied in half precision.
        wide = (dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16 for dtype in dtypes)
        return max(torch.finfo(dtype).eps for dtype in wide)

    def other_attention(self, saved: list[dict[str, Any]]) -> str | None:
        """In words, how the layers that `attention` described differ from ours."""
        own = self.attention()
        if len(saved) != len(own):
            return "it has another number of layers"
        for index, (theirs, ours) in enumerate(zip(map(_with_gain, saved), map(_with_gain, own), strict=True)):
            for field, words in _ATTENTION.items():
                if not _close(theirs.get(field), ours[field]):
                    return f"layer {index} has another {words}"
        return None

    def other_probe(self, saved: Tensor, writer: Program, length: int, precision: float) -> str | None:
        """`writer` is our program as it was planned when the file was saved."""
        own = take_probe(writer, self.known_ids, length)
        if (saved.shape, saved.dtype) != (own.shape, own.dtype):
            return "it has other layers"
        if found := first_difference(saved, own, length, max(precision, self.precision())):
            attentions = writer.attentions()
            if found[0] >= len(attentions):
                return f"{writer.mixers[found[0] - len(attentions)].module} computes something else"
            layer = ops.spec_of(attentions[found[0]]).layer
            return f"layer {layer} gets other {found[1]}, as with another RoPE, scale, position table or adapter"
        return None


def _choice(layer: Layer) -> tuple[int, ...] | None:
    own = (layer.choice.page, layer.choice.keep, layer.choice.first, layer.choice.last) if layer.choice else (0,) * 4
    return (layer.spec.pooled, *own) if layer.spec.chooses else None


def _with_gain(layer: dict[str, Any]) -> dict[str, Any]:
    """Releases differ in which rounded slopes they took for plain ones."""
    gain = layer.get("rounded_slopes_gain")
    return layer | {"slopes": tuple(slope * gain for slope in layer["slopes"])} if gain else layer


def _close(saved: Any, own: Any) -> bool:
    if isinstance(own, tuple):
        return saved is not None and len(saved) == len(own) and all(map(_close, saved, own))
    if isinstance(own, float) and isinstance(saved, float):
        return math.isclose(saved, own, rel_tol=1e-5)
    return bool(saved == own)
