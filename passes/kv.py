"""A cache of 8-bit or 4-bit integers, of rotated keys and values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.analysis.outliers import rounding_gains
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Integers
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import shape_of
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Planning, Section
from attnrewrite.passes.codecs import BlockRotation, ThroughCodec, store_through, through_codec
from attnrewrite.plan import keys

_BITS = {"int8": 8, "int4": 4}
_USUALLY_EXACT = {"int8": 0, "int4": 32}
_MOST_GAIN = 3
"""A layer may round this many times more coarsely than a plain one does in the plan's format."""


@dataclass(frozen=True)
class Kv(Section, section="kv", phase=Phase.PACKING):
    format: str | None = None
    exact: int | None = None

    excludes = ("fp8",)
    needs_attention = True

    def __post_init__(self) -> None:
        if self.format is None:
            raise PlanError(f"kv.format is missing; choose one of {', '.join(_BITS)}")
        if str(self.format).lower() == "fp8":
            raise PlanError("kv.format is for integers. For an FP8 cache, set fp8.kv = true.")
        self._check("format", keys.choice, _BITS)
        self._check("exact", keys.tokens, 0)

    def choose_passes(self, planning: Planning) -> list[Pass]:
        assert self.format is not None
        bits, gains = _BITS[self.format], rounding_gains(planning.found)
        widened = {layer: _enough_bits(bits, gain) for layer, gain in enumerate(gains) if gain and gain > _MOST_GAIN}
        if None in gains:
            planning.needs_weights = True
            planning.notes.append(
                f"The keys or values have a bias or a norm. If that is large, {self.format} is too coarse for its "
                "layer, which then takes more memory. Only the weights can tell, so pass --weights."
            )
        if widened:
            planning.notes.append(
                f"Keys or values with a large bias or channel are too coarse in {self.format}. So the cache keeps "
                + ", ".join(f"layer {at} {'in int8' if own else 'unrounded'}" for at, own in widened.items())
                + "."
            )
        return [
            IntegerCache(bits, _USUALLY_EXACT[self.format] if self.exact is None else self.exact, (*widened.items(),))
        ]


def _enough_bits(bits: int, gain: float) -> int:
    """0 for none: the layer is not rounded."""
    return 8 if gain <= _MOST_GAIN * 2 ** (8 - bits) else 0


@dataclass(frozen=True)
class IntegerCache(ThroughCodec, name="kv"):
    bits: int
    recent: int
    widened: tuple[tuple[int, int], ...] = ()
    """Each layer that needs more bits, and those. 0 leaves it unrounded."""

    def report(self, layer: Layer) -> str:
        return "" if (layer.spec.layer, 0) in self.widened else super().report(layer)

    def fingerprint(self) -> Any:
        return [self.bits, self.recent]

    def apply(self, program: Program) -> None:
        rotation = BlockRotation(True)
        for node in program.attentions():
            spec = ops.spec_of(node)
            # Only through a codec can a latent be stored in two parts.
            bits = dict(self.widened).get(spec.layer, self.bits) or (8 if spec.latent_size else 0)
            through = partial(self._through, bits, spec.layer)
            if spec.reach > self.recent:  # Otherwise no query would read a code.
                store_through(Editor(program, node), through, self.recent if bits else 0, rotation)

    def _through(self, bits: int, layer: int, editor: Editor, x: Node) -> Node:
        if (size := shape_of(x)[-1]) * self.bits % 8:
            raise PlanError(
                f'int4 packs channels in pairs, and layer {layer} has heads of {size}. Use kv.format = "int8".'
            )
        return through_codec(Integers(bits), editor, x) if bits else x
