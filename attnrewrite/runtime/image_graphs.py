"""Runs the steps that hold tokens of an image, on a copy of the planned graph that is cut open between its layers.

The copy has the same inputs and stores, so every backend can lower it. Only its `tokens` are hidden states
[1, N, layers, size], and under M-RoPE its `positions` are [N, axes].
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node, map_arg

from attnrewrite.analysis.seams import hidden_input, rope_tables
from attnrewrite.backends.base import Backend, Executable, Step
from attnrewrite.backends.pages import Numbers
from attnrewrite.backends.torch import TorchBackend
from attnrewrite.cache.image_spans import ImageContent, ImageSpan, ImageSpans
from attnrewrite.errors import BackendUnavailable, UnsupportedModel
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.eviction import EVICTIONS
from attnrewrite.ir.nodes import TOKENS, ancestors, aten, descendants, describe, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import pin_dtypes
from attnrewrite.ir.specs import FULL
from attnrewrite.support.devices import to_device


class _Form(NamedTuple):
    """What a graph must take."""

    layers: tuple[str, ...]
    axes: tuple[int, ...]
    is_two_way: bool


_CutGraph = tuple[fx.GraphModule, Executable]
"""From token ids [1, N] to the first layer's input, and from there on."""


class SpanPart(NamedTuple):
    """The part of an image span that is in a step."""

    row: int
    span: ImageSpan
    own: slice
    """Among the image span's tokens."""
    packed: slice


def pieces_in(step: Step, image_spans: ImageSpans) -> Iterator[SpanPart]:
    for row, own in enumerate(image_spans):
        start, begin = step.starts[row], step.offsets[row]
        for span in own:
            first, stop = max(span.first, start), min(span.stop, start + step.counts[row])
            if first < stop:
                packed = slice(begin + first - start, begin + stop - start)
                yield SpanPart(row, span, slice(first - span.first, stop - span.first), packed)


class ImageGraphs:
    def __init__(self, program: Program, backend: Backend) -> None:
        self._program = program
        self._backend = backend
        self._graphs: dict[_Form, _CutGraph] = {}

    def check(self, image_spans: Sequence[ImageSpan]) -> None:
        """Raises unless this graph and this backend can carry them."""
        self._graph(_form_of(image_spans))

    def run(
        self, pieces: Sequence[SpanPart], ids: Tensor, positions: Numbers, keep: Tensor, step: Step, *stores: Tensor
    ) -> Tensor:
        form = _form_of([piece.span for piece in pieces])
        embed, execute = self._graph(form)
        embedded = embed(ids)
        states = embedded.new_zeros(1, len(positions), len(form.layers), embedded.shape[-1])
        states[:, :, 0] = embedded
        if form.axes:
            positions = np.repeat(positions[:, None], max(form.axes) + 1, 1)
        for row, span, own, packed in pieces:
            content = _content(span)
            for layer, given in zip(content.layers, content.states[own].to(step.device).unbind(1), strict=True):
                states[0, packed, form.layers.index(layer)] = given
            if content.axes:
                positions[packed] += content.shifts[own]
            if span.is_two_way:
                step.blocks.setdefault(row, []).append(range(span.first, span.stop))
        return execute(states, to_device(positions, step.device), keep, step, *stores)

    def _graph(self, form: _Form) -> _CutGraph:
        if form not in self._graphs:
            backend = self._two_way_backend() if form.is_two_way else self._backend
            program = self._program.copy()
            embed = _open_layers(program, form.layers)
            if form.axes:
                _turn_by_axes(program, form.axes)
            # Prefill gains little from fusing, and a server would stall while it compiled for its first image.
            self._graphs[form] = embed, backend.lower(program, fuse=False)
        return self._graphs[form]

    def _two_way_backend(self) -> Backend:
        """Only torch's attention looks ahead. It can run a step on the stores of any backend that does not pad."""
        if self._backend.pads:
            raise BackendUnavailable(
                f"the {self._backend.name} backend cannot run two-way image blocks, in which a token sees later ones. "
                "Use the torch backend."
            )
        for node in self._program.attentions():
            spec = ops.spec_of(node)
            eviction = EVICTIONS.get(spec.eviction)
            if spec.chooses and not (eviction and not eviction.every and spec.ignores_positions):
                raise UnsupportedModel(
                    f"the images form two-way blocks, and {describe(node)} chooses among earlier keys alone. Only an "
                    'eviction with every = "prompt", in layers with no window or exact tokens, can be used with them.'
                )
            if not spec.is_standard or spec.standard.block < FULL or spec.standard.slopes:
                raise UnsupportedModel(
                    f"the images form two-way blocks, and the mask or bias of {describe(node)} is defined only for "
                    "earlier keys. Compile without that mask or score function."
                )
        return TorchBackend()


def _content(span: ImageSpan) -> ImageContent:
    assert span.content is not None, "a cache let its tokens be cropped back into an image"
    return span.content


def _form_of(image_spans: Sequence[ImageSpan]) -> _Form:
    contents = list(map(_content, image_spans))
    later = sorted({layer for content in contents for layer in content.layers[1:]})
    axes = max(content.axes for content in contents)
    return _Form((contents[0].layers[0], *later), axes, any(span.is_two_way for span in image_spans))


def _open_layers(program: Program, layers: Sequence[str]) -> fx.GraphModule:
    """Makes the graph take hidden states, and returns the part of it that they replace."""
    pin_dtypes(program)
    first, *later = (hidden_input(program, layer) for layer in layers)
    embed = _up_to(program, first)
    tokens, editor = program.tokens, Editor(program, program.length)
    tokens.meta["val"] = value_of(first).new_empty(1, TOKENS, len(layers), shape_of(first)[-1])
    given = [editor.emit(aten.select.int, tokens, 2, index) for index in range(len(layers))]
    first.replace_all_uses_with(given[0])
    for hidden, addition in zip(later, given[1:], strict=True):
        editor = Editor(program, hidden)
        editor.replace(editor.emit(aten.add.Tensor, hidden, addition))
    program.prune()
    if reader := min(set(tokens.users) - {program.length, *given}, default=None):
        raise UnsupportedModel(f"images are not carried: {describe(reader)} reads the token ids beside the embedding")
    return embed


def _up_to(program: Program, hidden: Node) -> fx.GraphModule:
    needed = ancestors([hidden])
    if any(node.op == "placeholder" and node is not program.tokens for node in needed):
        raise UnsupportedModel("images are not carried: the model adds each token's position to its embedding")
    graph, copies = fx.Graph(), dict[Node, Node]()
    for node in sorted(needed):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[hidden])
    return fx.GraphModule(program.attributes, graph, "Embed")


def _turn_by_axes(program: Program, axes: Sequence[int]) -> None:
    """Works out RoPE's tables once for each axis, and takes every channel from those of its own."""
    positions, tables = program.input("positions"), rope_tables(program)
    steps = sorted(ancestors(tables) & descendants(positions.users))
    editor, count = Editor(program, program.length), max(axes) + 1
    positions.meta["val"] = value_of(positions).new_empty(TOKENS, count)
    mixed: dict[Node, Node] = {}
    for axis in range(count):
        copies = {positions: editor.emit(aten.select.int, positions, 1, axis)}
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), lambda used: copies.get(used, used))  # noqa: B023
            copies[step] = Editor(program, step).emit_known(value_of(step), step.target, *args, **kwargs)
        is_own = editor.constant("axis", torch.tensor(axes) == axis)
        for table in tables:
            own = copies[table]
            mixed[table] = Editor(program, table).emit(aten.where.self, is_own, own, mixed[table]) if axis else own
    for table, replacement in mixed.items():
        table.replace_all_uses_with(replacement)
    program.prune()
