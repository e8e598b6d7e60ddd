"""Latent attention (DeepSeek-V2, arXiv 2405.04434): cache what the keys and values are made from, in their place.

The attention op then takes the two weights as operands. They are views of the model's own, so nothing is copied.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch.fx import Node

from attnrewrite.analysis.latent import Factors, NotProved, Outputs, Widths, factor, narrow_layers
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, Operands, aten, dtype_of, operand, shape_of, token_axes, value_of
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Silent
from attnrewrite.passes.window import split_by_memory
from attnrewrite.plan import keys


@dataclass(frozen=True)
class Latent(Section, section="latent", phase=Phase.LATENT):
    mode: str = "auto"

    def __post_init__(self) -> None:
        self._check("mode", keys.choice, ("auto", "expand"))

    def choose_passes(self, planning: Planning) -> list[Pass]:
        if not (narrow := narrow_layers(planning.found)):
            return []
        if not planning.needs_heads and self.mode == "auto":
            return [CacheLatent(tuple((ops.spec_of(node).layer, widths.latent) for node, widths in narrow.items()))]
        cause = " and ".join(planning.needs_heads) or 'latent.mode = "expand", which calibrate and export set'
        planning.notes.append(f"The cache holds expanded heads and not the latent, because of {cause}. {_cost(narrow)}")
        return [CacheLatent()]


EXPANDED = Latent("expand")


@dataclass(frozen=True)
class CacheLatent(Silent, name="latent", phase=Phase.LATENT):
    """It has no fingerprint, since a saved cache of expanded heads can be opened under it."""

    latents: tuple[tuple[int, int], ...] = ()
    """Each layer that may keep its latent, and the size of that."""

    exact = True

    def apply(self, program: Program) -> None:
        self._keep_latents(program)
        for node in program.attentions():  # The window has left these whole, in case they kept a latent.
            if not ops.spec_of(node).latent_size:
                split_by_memory(program, node)

    def _keep_latents(self, program: Program) -> None:
        narrow, sizes = dict[Node, Widths](), dict(self.latents)
        for node in program.attentions():
            spec = ops.spec_of(node)
            # One of many ranks may have so few heads that they take less than the latent.
            if sizes.get(spec.layer, math.inf) < (expanded := spec.kv_heads * (spec.key_size + spec.value_size)):
                narrow[node] = Widths(sizes[spec.layer], expanded)
        proved: dict[Node, Factors] = {}
        reasons: dict[Node, NotProved] = {}
        for node in narrow:
            try:
                proved[node] = factor(program, node)
            except NotProved as doubt:
                reasons[node] = doubt
        if proved:
            latent, expanded = _bytes({node: narrow[node] for node in proved})
            program.notes.append(
                f"The cache holds the latent{_in_layers(proved, narrow)}: {latent:,} bytes a token in "
                f"{_dtype(proved)}, where expanded heads would take {expanded:,}."
            )
        if reasons:
            node, reason = next(iter(reasons.items()))
            program.notes.append(
                f"The cache holds expanded heads and not the latent{_in_layers(reasons, narrow)}. In layer "
                f"{ops.spec_of(node).layer}, {reason}. {_cost({node: narrow[node] for node in reasons})}"
            )
        for node, factors in proved.items():
            _rewrite(Editor(program, node), node, factors)


def _rewrite(editor: Editor, node: Node, factors: Factors) -> None:
    attention, heads = Operands(node), ops.spec_of(node).kv_heads
    size = shape_of(factors.latent)[-1]
    parts = [_channels(editor, *run) for run in [(factors.latent, 0, size), *factors.shared]]
    attention.k = attention.v = editor.emit(aten.cat.default, parts, -1)
    attention.key_weight = _weight(editor, factors.keys, heads)
    attention.value_weight = _weight(editor, factors.values, heads)
    ops.update_spec(node, latent_size=size, shared_keys=factors.shared_keys)


def _channels(editor: Editor, source: Node, first: int, stop: int) -> Node:
    """Some of each token's numbers, as [1, 1, N, count]."""
    shape = shape_of(source)
    axis = token_axes(shape)[0]
    if any(size > 1 for size in shape[:axis]):
        source = editor.permute(source, [axis, *range(axis), *range(axis + 1, len(shape))])
    flat = editor.reshape(source, [1, 1, TOKENS, value_of(source).numel() // TOKENS])
    return editor.emit(aten.slice.Tensor, flat, -1, first, stop)


def _weight(editor: Editor, outputs: Outputs, heads: int) -> Node:
    """The rows of a projection's weight that give these outputs, as a view [heads, size, latent]."""
    weight = operand(outputs.projection, 1)
    if outputs.projection.target is aten.matmul.default:
        weight = editor.transpose(weight)
    rows, size = shape_of(weight)
    start = min(outputs.first, rows - heads * outputs.stride)
    weight = editor.emit(aten.slice.Tensor, weight, 0, start, start + heads * outputs.stride)
    weight = editor.reshape(weight, [heads, outputs.stride, size])
    return editor.emit(aten.slice.Tensor, weight, 1, outputs.first - start, outputs.first - start + outputs.size)


def _bytes(layers: dict[Node, Widths]) -> tuple[int, int]:
    """For one token, as latents and as expanded heads. Layers that share their keys and values count once."""
    stored = {(Operands(node).k, Operands(node).v): (x, dtype_of(node).itemsize) for node, x in layers.items()}.values()
    return sum(x.latent * itemsize for x, itemsize in stored), sum(x.expanded * itemsize for x, itemsize in stored)


def _cost(layers: dict[Node, Widths]) -> str:
    latent, expanded = _bytes(layers)
    return (
        f"In {_dtype(layers)}, they take {expanded:,} bytes a token, "
        f"which is {expanded / latent:.1f} times the latent's {latent:,}."
    )


def _dtype(attentions: Iterable[Node]) -> str:
    return str(dtype_of(next(iter(attentions)))).removeprefix("torch.")


def _in_layers(some: Collection[Node], every: Collection[Node]) -> str:
    return f" in {len(some)} of {len(every)} layers" if len(some) < len(every) else ""
