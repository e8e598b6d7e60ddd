"""A cache of 8-bit or 4-bit integers.

Keys and values are first rotated by a Hadamard matrix, which spreads a few large channels over all of them (QuaRot,
arXiv 2404.00456). Queries and results are rotated to match, so the rotation changes nothing but the rounding. The
first and the most recent tokens can also be kept unrounded, in a small ring of their own (KIVI, arXiv 2402.02750).
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.analysis.outliers import rounding_gains
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, dtype_of, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FIRST_EXACT, AttentionSpec
from attnrewrite.passes.base import Pass, Phase, Planning, Section
from attnrewrite.plan import keys

_BITS = {"int8": 8, "int4": 4}
_USUALLY_EXACT = {"int8": 0, "int4": 32}
_WIDEST_ROTATION = 128
_MOST_GAIN = 3
"""A layer may round this many times more coarsely than a plain one does in the plan's format."""


@dataclass(frozen=True)
class Kv(Section, section="kv", phase=Phase.PACKING):
    format: str | None = None
    exact: int | None = None

    excludes = ("fp8",)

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
        return [Pack(bits, _USUALLY_EXACT[self.format] if self.exact is None else self.exact, (*widened.items(),))]


def _enough_bits(bits: int, gain: float) -> int:
    """0 for none: the layer is not rounded."""
    return 8 if gain <= _MOST_GAIN * 2 ** (8 - bits) else 0


@dataclass(frozen=True)
class Pack(Pass, name="kv", phase=Phase.PACKING):
    bits: int
    recent: int
    """How many of the latest tokens a query reads unrounded."""
    widened: tuple[tuple[int, int], ...] = ()
    """Each layer that needs more bits, and those. 0 leaves it unrounded."""

    rounds = True
    makes = (ops.code_range, ops.pack)

    @property
    def exact_tokens(self) -> int:
        return self.recent and FIRST_EXACT + self.recent

    def report(self, layer: Layer) -> str:
        return f"{self.recent} exact" if self.recent and (layer.spec.layer, 0) not in self.widened else ""

    def fingerprint(self) -> Any:
        return [self.bits, self.recent]

    def apply(self, program: Program) -> None:
        rotation = _Rotation()
        for node in program.attentions():
            if ops.spec_of(node).reach > self.recent:  # Otherwise no query would read a code.
                self._rewrite(Editor(program, node), node, rotation)

    def _rewrite(self, editor: Editor, node: Node, rotation: "_Rotation") -> None:
        spec, given = ops.spec_of(node), Operands(node)
        extras: dict[str, Any] = {name: x for name, x in node.kwargs.items() if not name.endswith("_weight")}
        wide = _parts_of_latent(editor, given.k, spec) if spec.latent_size else {"k": given.k, "v": given.v}
        # Only as codes can a latent be stored in two parts.
        bits = dict(self.widened).get(spec.layer, self.bits) or (8 if spec.latent_size else 0)
        recent, packed = self.recent if bits else 0, []
        for side, x in wide.items():
            self._check_size(shape_of(x)[-1], spec)
            rotated = rotation.of_stored(editor, x)
            if bits:
                extras[f"{side}_scale"] = editor.emit(ops.code_range, rotated, bits)
            packed.append(editor.emit(ops.pack, rotated, extras[f"{side}_scale"], bits) if bits else rotated)
            if recent:
                extras[f"{side}_exact"] = rotated

        def rotated_query(q: Node) -> Node:
            if not spec.latent_size:
                return rotation.of_query(editor, q)
            own, shared = (_channels(editor, q, part) for part in (spec.own_channels, spec.shared_channels))
            parts = _by_head(editor, own, given.key_weight), shared
            return editor.emit(aten.cat.default, [rotation.of_query(editor, part) for part in parts], -1)

        if "sink_query" in extras:
            extras["sink_query"] = rotated_query(extras["sink_query"])
        inner = replace(spec.absorbed, values_in_keys=True) if spec.latent_size else spec
        inner = replace(inner, bits=bits, exact=recent)
        out = editor.emit(ops.attention, rotated_query(given.q), *packed, inner.dumps(), **extras)
        out = rotation.of_result(editor, out)
        editor.replace(_by_head(editor, out, editor.transpose(given.value_weight)) if spec.latent_size else out)

    def _check_size(self, size: int, spec: AttentionSpec) -> None:
        if size == 0:
            raise PlanError(f'the keys of layer {spec.layer} share no channels. Set latent.mode = "expand" for [kv].')
        if size * self.bits % 8:
            raise PlanError(
                f'int4 packs channels in pairs, and layer {spec.layer} has heads of {size}. Use kv.format = "int8".'
            )


class _Rotation:
    """Rotates blocks of channels. Its matrices hold only powers of two, so they are exact in any dtype."""

    def __init__(self) -> None:
        self.matrices: dict[Any, Node] = {}

    def of_stored(self, editor: Editor, x: Node) -> Node:
        return self._times(editor, x, undoes=False, transposed=False)

    def of_query(self, editor: Editor, x: Node) -> Node:
        return self._times(editor, x, undoes=True, transposed=False)

    def of_result(self, editor: Editor, x: Node) -> Node:
        return self._times(editor, x, undoes=True, transposed=True)

    def _times(self, editor: Editor, x: Node, undoes: bool, transposed: bool) -> Node:
        *others, size = shape_of(x)
        block = math.gcd(size, _WIDEST_ROTATION)
        if (key := (block, dtype_of(x), undoes, transposed)) not in self.matrices:
            shrinks_by = 2 ** (block.bit_length() // 2)
            matrix = _hadamard(block) * (shrinks_by / block if undoes else 1 / shrinks_by)
            matrix = matrix.T.contiguous() if transposed else matrix
            self.matrices[key] = editor.constant("rotation", matrix.to(dtype_of(x)))
        blocks = x if block == size else editor.reshape(x, [*others, size // block, block])
        return editor.reshape(editor.emit(aten.matmul.default, blocks, self.matrices[key]), shape_of(x))


def _hadamard(size: int) -> torch.Tensor:
    """With the signs of the Rudin-Shapiro sequence on its rows, so that a constant vector is spread out too."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")
    matrix = reduce(torch.kron, [pair] * (size.bit_length() - 1), pair[:1, :1])
    return matrix * torch.tensor([(-1) ** (row & row >> 1).bit_count() for row in range(size)], device="cpu")[:, None]


def _parts_of_latent(editor: Editor, latent: Node, spec: AttentionSpec) -> dict[str, Node]:
    """The channels that all keys share are often far larger than the rest, so each part gets a range of its own."""
    size = spec.latent_size
    shared = slice(size, size + spec.shared_size)
    return {"k": _channels(editor, latent, shared), "v": _channels(editor, latent, slice(0, size))}


def _channels(editor: Editor, x: Node, part: slice) -> Node:
    return editor.emit(aten.slice.Tensor, x, -1, part.start, part.stop)


def _by_head(editor: Editor, x: Node, weight: Node) -> Node:
    """[1, heads, N, in] times [kv_heads, in, out]."""
    (_, heads, tokens, size), (kv_heads, _, outputs) = shape_of(x), shape_of(weight)
    grouped = editor.reshape(x, [kv_heads, heads // kv_heads, tokens, size])
    product = editor.emit(aten.matmul.default, grouped, editor.emit(aten.unsqueeze.default, weight, 1))
    return editor.reshape(product, [1, heads, tokens, outputs])
