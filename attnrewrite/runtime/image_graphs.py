"""Runs the steps that hold tokens of an image, on a copy of the planned graph that is cut open between its layers.

The copy has the same inputs and stores, so every backend can lower it. Only its `tokens` are what the seams get, side
by side as [1, N, numbers], and under M-RoPE its `positions` are [N, axes].
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node, map_arg

from attnrewrite.analysis.seams import Seam, seam_node, tables_of_positions
from attnrewrite.backends.base import Backend, Executable, Step
from attnrewrite.backends.pages import Numbers
from attnrewrite.backends.torch import TorchBackend
from attnrewrite.cache.image_spans import ImageContent, ImageSpan, ImageSpans
from attnrewrite.errors import BackendUnavailable, UnsupportedModel
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.eviction import EVICTIONS
from attnrewrite.ir.nodes import (
    TOKENS,
    ancestors,
    aten,
    descendants,
    describe,
    dtype_of,
    module_of,
    shape_of,
    token_axes_of,
    value_of,
)
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import pin_dtypes
from attnrewrite.ir.specs import FULL
from attnrewrite.support.devices import to_device


class _Form(NamedTuple):
    """What a graph must take."""

    seams: tuple[Seam, ...]
    axes: tuple[int, ...]
    is_two_way: bool


_CutGraph = tuple[fx.GraphModule, Executable]
"""From token ids [1, N] to what the seams get for text, and from there on."""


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
        states = embed(ids, torch.arange(len(positions), device=ids.device))
        columns = dict(zip(form.seams, states[0].split(_widths(form.seams), 1), strict=True))
        if form.axes:
            positions = np.repeat(positions[:, None], max(form.axes) + 1, 1)
        for row, span, own, packed in pieces:
            content = _content(span)
            parts = content.states[own].to(step.device).split(_widths(content.seams), 1)
            for seam, given in zip(content.seams, parts, strict=True):
                columns[seam][packed] = given
            if content.axes:
                positions[packed] += content.shifts[own]
            if span.is_two_way:
                step.blocks.setdefault(row, []).append(range(span.first, span.stop))
                step.causal_layers[row] = self._layer_numbers(content.causal_layers)
        return execute(states, to_device(positions, step.device), keep, step, *stores)

    def _layer_numbers(self, paths: Sequence[str]) -> frozenset[int]:
        inside = tuple(f"{path}." for path in paths)
        return frozenset(
            ops.spec_of(x).layer for x in self._program.attentions() if f"{module_of(x)}.".startswith(inside)
        )

    def _graph(self, form: _Form) -> _CutGraph:
        if form not in self._graphs:
            backend = self._two_way_backend() if form.is_two_way else self._backend
            program = self._program.copy()
            embed = _open_seams(program, form.seams)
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
            if not spec.is_standard or spec.standard.block < FULL or spec.standard.slopes or spec.distances:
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
    seams = sorted({seam for content in contents for seam in content.seams})
    axes = max(content.axes for content in contents)
    return _Form(tuple(seams), axes, any(span.is_two_way for span in image_spans))


def _widths(seams: Sequence[Seam]) -> list[int]:
    return [seam.width for seam in seams]


def _open_seams(program: Program, seams: Sequence[Seam]) -> fx.GraphModule:
    """Makes the graph take what its seams get, and returns the part of it that computes this for text."""
    pin_dtypes(program)
    nodes = {seam: seam_node(program, seam) for seam in seams}
    states = _side_by_side(program, nodes)
    embed = _up_to(program, states)
    tokens, keep, editor = program.tokens, program.input("keep"), Editor(program, program.length)
    is_for_wanted = {node: keep in ancestors([node]) for node in nodes.values()}
    tokens.meta["val"], first, readers = value_of(states), 0, {program.length}
    for seam, node in nodes.items():
        readers.add(given := editor.emit(aten.slice.Tensor, tokens, 2, first, first := first + seam.width))
        if is_for_wanted[node]:
            given = editor.emit(aten.index_select.default, given, 1, keep)
        order = _tokens_first(node)
        given = editor.cast(editor.reshape(given, [seam.shape[axis] for axis in order]), dtype_of(node))
        given = editor.permute(given, [order.index(axis) for axis in range(len(order))])
        own = Editor(program, node)
        own.replace(
            own.emit(aten.add.Tensor, node, given)
            if seam.is_added
            else own.emit(aten.clone.default, given, memory_format=torch.contiguous_format)
        )
    program.prune()
    if reader := min(set(tokens.users) - readers, default=None):
        raise UnsupportedModel(f"images are not carried: {describe(reader)} reads the token ids beside the embedding")
    return embed


def _tokens_first(node: Node) -> list[int]:
    """The order of its axes that starts with the batch and the tokens."""
    (tokens,) = token_axes_of(node)
    return sorted(range(len(shape_of(node))), key=lambda axis: axis not in (tokens - 1, tokens))


def _side_by_side(program: Program, nodes: dict[Seam, Node]) -> Node:
    """What the seams get for text, as [1, N, numbers]. Nothing is added for it."""
    editor, parts = Editor(program, program.graph.output_node()), []
    for seam, node in nodes.items():
        shape = [1, TOKENS, seam.width]
        flat = editor.reshape(editor.permute(node, _tokens_first(node)), shape)
        parts.append(editor.full(shape, 0, dtype_of(node)) if seam.is_added else flat)
    return editor.emit(aten.cat.default, parts, 2)


def _up_to(program: Program, result: Node) -> fx.GraphModule:
    """A function of the token ids and of `keep`."""
    inputs, needed = [program.tokens, program.input("keep")], ancestors([result])
    if any(node.op == "placeholder" and node not in inputs for node in needed):
        raise UnsupportedModel("images are not carried: the model adds each token's position to its embedding")
    graph, copies = fx.Graph(), dict[Node, Node]()
    for node in (*inputs, *sorted(needed.difference(inputs))):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result])
    return fx.GraphModule(program.attributes, graph, "Embed")


def _turn_by_axes(program: Program, axes: Sequence[int]) -> None:
    """Works out RoPE's tables once for each axis, and takes every channel from those of its own."""
    positions, tables = program.input("positions"), tables_of_positions(program)
    if others := [table for table in tables if shape_of(table)[-1] != len(axes)]:
        raise UnsupportedModel(f"images are not carried: they move positions that {describe(others[0])} reads")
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
