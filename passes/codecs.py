"""Puts a codec between a layer's keys and values and its attention. The cache then stores what the codec encodes.

Vectors may first be rotated by a Hadamard matrix, which spreads a few large channels over all of them (QuaRot, arXiv
2404.00456). Queries and results are rotated to match, so the rotation changes nothing but the rounding. The first and
the most recent tokens can also be kept unrounded, in a small ring of their own (KIVI, arXiv 2402.02750).
"""

import hashlib
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import PlanError
from attnrewrite.ir import codecs, ops
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.eviction import EVICTIONS, key_of_eviction
from attnrewrite.ir.nodes import Operands, aten, dtype_of, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.rotation import block_of, hadamard
from attnrewrite.ir.specs import FIRST_EXACT, AttentionSpec
from attnrewrite.passes.base import Pass, Phase, Planning
from attnrewrite.plan import keys

_PART_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16, torch.float32)


Through = Callable[[Editor, Node], Node]
"""Adds the nodes that encode some vectors and decode them again."""


class ThroughCodec(Pass, phase=Phase.PACKING):
    recent: int
    """How many of the latest tokens a query reads unrounded."""

    rounds = True
    makes = (ops.encode, ops.decode)

    @property
    def exact_tokens(self) -> int:
        return self.recent and FIRST_EXACT + self.recent

    def report(self, layer: Layer) -> str:
        return f"{self.recent} exact" if self.recent else ""


@dataclass(frozen=True)
class Encode(ThroughCodec, name="codec"):
    """Stores the keys and values of every layer through a user's codec."""

    codec: Codec
    recent: int = 0
    rotate: bool = False
    _trials: dict[int, str] = field(default_factory=dict, init=False, repr=False, compare=False)
    """For each size of vector, a digest of what the codec computed. That shows any change to its code or tables."""

    def __post_init__(self) -> None:
        if not isinstance(self.codec, Codec):
            raise PlanError(f"Encode was given {self.codec!r}. Give it an instance of a subclass of Codec.")
        object.__setattr__(self, "recent", keys.tokens("the recent of Encode", self.recent, 0))

    def for_model(self, planning: Planning) -> "Encode":
        return replace(self)  # With no trials from another model.

    def fingerprint(self) -> Any:
        return [self.recent, self.rotate, sorted(self._trials.items())]

    def apply(self, program: Program) -> None:
        rotation = BlockRotation(self.rotate)
        for node in program.attentions():
            if ops.spec_of(node).reach > self.recent:  # Otherwise no query would read a rounded token.
                store_through(Editor(program, node), self._through, self.recent, rotation)

    def _through(self, editor: Editor, x: Node) -> Node:
        if (size := shape_of(x)[-1]) not in self._trials:
            self._trials[size] = _try_out(self.codec, size)
        return through_codec(self.codec, editor, x)


def _try_out(codec: Codec, size: int) -> str:
    """Refuses a codec whose results would depend on chunks or on other rows. Returns a digest of its results."""
    key, title = codecs.key_of(codec), f"the codec {type(codec).__name__}"
    # Multiples of powers of two, so that sums are exact in any order, and on any machine.
    numbers = (torch.arange(24 * size, device="cpu").square() * 37 % 1009 - 504).view(24, size)
    x = (numbers * 2.0 ** (torch.arange(24, device="cpu")[:, None] * 5 % 7 - 11)).float().view(2, 3, 4, size)
    try:
        parts = codecs.encode(x, key)
        decoded = codecs.decode(parts, key)
        alone = [codecs.decode(codecs.encode(one.view(1, 1, 1, size), key), key) for one in x.view(-1, size)]
        zeros = codecs.decode(codecs.encode(torch.zeros_like(x), key), key)
    except Exception as error:  # Its code can raise anything.
        raise PlanError(f"on vectors of {size} channels, {title} raised {type(error).__name__}: {error}") from error
    if not parts or any(part.shape[:-1] != x.shape[:-1] or part.dtype not in _PART_DTYPES for part in parts):
        found = ", ".join(f"{part.dtype} {list(part.shape)}" for part in parts)
        raise PlanError(
            f"{title} encodes {list(x.shape)} as ({found}). Return a tuple of tensors that each keep all axes but the "
            f"last, and have one of the dtypes {', '.join(map(str, _PART_DTYPES))}."
        )
    if decoded.shape != x.shape:
        raise PlanError(f"{title} decodes vectors of the shape {list(x.shape)} as {list(decoded.shape)}")
    if not (decoded.isfinite().all() and zeros.isfinite().all()):
        raise PlanError(f"{title} gives NaN or infinity for plain vectors, or for zeros. Keep its divisors above 0.")
    errors = (torch.cat(alone).view_as(x) - decoded).norm(dim=-1) / x.norm(dim=-1)
    if (errors > 1e-5).sum() > 2:  # A number on the edge between two codes may tip either way.
        raise PlanError(
            f"{title} gives a vector another result alone than among others, so chunks would change the logits. "
            "Work along the last axis only, and draw no random numbers."
        )
    return hashlib.sha256(repr([tensor.bfloat16().tolist() for tensor in (*parts, decoded)]).encode()).hexdigest()


def through_codec(codec: Codec, editor: Editor, x: Node) -> Node:
    encoded = editor.emit(ops.encode, x, key := codecs.key_of(codec))
    parts = [editor.emit(operator.getitem, encoded, index) for index in range(len(value_of(encoded)))]
    return editor.emit(ops.decode, parts, key)


def refuse_second_codec(attention: Node) -> None:
    if any(x.target is ops.decode for x in attention.all_input_nodes):
        raise PlanError(
            f"the plan and the passes give layer {ops.spec_of(attention).layer} two cache formats. Keep one."
        )


def store_through(editor: Editor, through: Through, recent: int, rotation: "BlockRotation") -> None:
    """Rewrites the editor's attention. One over a latent absorbs its weights, so that it reads the latent as it is."""
    node = editor.anchor
    spec, given = ops.spec_of(node), Operands(node)
    refuse_second_codec(node)
    extras: dict[str, Any] = {name: x for name, x in node.kwargs.items() if not name.endswith("_weight")}
    wide = _parts_of_latent(editor, given.k, spec) if spec.latent_size else (given.k, given.v)
    k, v = (rotation.of_stored(editor, x) for x in wide)
    extras |= {"k_exact": k, "v_exact": v} if recent else {}
    extras |= {name: rotation.of_stored(editor, extras[name]) for name in ("k_pooled", "v_pooled") if spec.pooled}
    if spec.eviction:
        spec = replace(spec, eviction=key_of_eviction(replace(EVICTIONS[spec.eviction], is_rotated=rotation.is_on)))

    def query(q: Node) -> Node:
        if not spec.latent_size:
            return rotation.of_query(editor, q)
        own, shared = (_channels(editor, q, part) for part in (spec.own_channels, spec.shared_channels))
        parts = _by_head(editor, own, given.key_weight), shared
        return editor.emit(aten.cat.default, [rotation.of_query(editor, part) for part in parts], -1)

    if "sink_query" in extras:
        extras["sink_query"] = query(extras["sink_query"])
    inner = replace(replace(spec.absorbed, values_in_keys=True) if spec.latent_size else spec, exact=recent)
    out = editor.emit(ops.attention, query(given.q), through(editor, k), through(editor, v), inner.dumps(), **extras)
    out = rotation.of_result(editor, out)
    editor.replace(_by_head(editor, out, editor.transpose(given.value_weight)) if spec.latent_size else out)


@dataclass
class BlockRotation:
    """Rotates blocks of channels. Its matrices hold only powers of two, so they are exact in any dtype."""

    is_on: bool
    matrices: dict[Any, Node] = field(default_factory=dict)

    def of_stored(self, editor: Editor, x: Node) -> Node:
        return self._times(editor, x, undoes=False, transposed=False)

    def of_query(self, editor: Editor, x: Node) -> Node:
        return self._times(editor, x, undoes=True, transposed=False)

    def of_result(self, editor: Editor, x: Node) -> Node:
        return self._times(editor, x, undoes=True, transposed=True)

    def _times(self, editor: Editor, x: Node, undoes: bool, transposed: bool) -> Node:
        if not self.is_on:
            return x
        *others, size = shape_of(x)
        block = block_of(size)
        if (key := (block, dtype_of(x), undoes, transposed)) not in self.matrices:
            matrix = hadamard(block, undoes)
            matrix = matrix.T.contiguous() if transposed else matrix
            self.matrices[key] = editor.constant("rotation", matrix.to(dtype_of(x)))
        blocks = x if block == size else editor.reshape(x, [*others, size // block, block])
        return editor.reshape(editor.emit(aten.matmul.default, blocks, self.matrices[key]), shape_of(x))


def _parts_of_latent(editor: Editor, latent: Node, spec: AttentionSpec) -> tuple[Node, Node]:
    """The channels that all keys share are often far larger than the rest, so each part is encoded by itself."""
    if not spec.shared_size:
        raise PlanError(
            f'the keys of layer {spec.layer} share no channels. Set latent.mode = "expand" for this format.'
        )
    size = spec.latent_size
    return _channels(editor, latent, slice(size, size + spec.shared_size)), _channels(editor, latent, slice(0, size))


def _channels(editor: Editor, x: Node, part: slice) -> Node:
    return editor.emit(aten.slice.Tensor, x, -1, part.start, part.stop)


def _by_head(editor: Editor, x: Node, weight: Node) -> Node:
    """[1, heads, N, in] times [kv_heads, in, out]."""
    (_, heads, tokens, size), (kv_heads, _, outputs) = shape_of(x), shape_of(weight)
    grouped = editor.reshape(x, [kv_heads, heads // kv_heads, tokens, size])
    product = editor.emit(aten.matmul.default, grouped, editor.emit(aten.unsqueeze.default, weight, 1))
    return editor.reshape(product, [1, heads, tokens, outputs])
