"""Sliding windows with attention sinks (StreamingLLM, Xiao et al., arXiv 2309.17453), for each head if need be.

StreamingLLM rotates the whole cache again at every step. Here a key is rotated once, at its absolute position, and
only the sinks are scored with a second query, rotated as if the forgotten tokens had never been there.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch.fx import Node, map_arg

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, ancestors, aten, descendants, dtype_of, operand, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL, ring_slots
from attnrewrite.passes.base import Pass


@dataclass(frozen=True)
class SlideWindow(Pass):
    spans: tuple[tuple[int, ...], ...]
    """For each layer and query head, the recent keys that it sees, its own included."""
    sinks: int = 0
    cache_positions: bool = False

    name = "window"
    follows = ("gqa", "parallel")
    makes = (ops.angles,)

    def apply(self, program: Program) -> None:
        for node in program.attentions():
            spec = ops.spec_of(node)
            spans = tuple(self.spans[spec.layer][head] for head in spec.model_heads)
            if min(spans) < FULL:
                ops.update_spec(node, spans=spans, sinks=self.sinks, cache_positions=self.cache_positions)
                _split_by_memory(program, node)
        if self.cache_positions:
            self._renumber(program)

    def _renumber(self, program: Program) -> None:
        positions = program.input("positions")
        editor = Editor(program, program.length)
        in_cache = editor.emit(aten.clamp.default, positions, None, self.sinks + self.spans[0][0] - 1)
        positions.replace_all_uses_with(in_cache, lambda user: user is not in_cache)

        tables: dict[tuple[int, Node], list[Node]] = {}

        def rotate_at(rope: Node, at: Node) -> None:
            key = (id(rope.meta["rotation"]), at)
            if key not in tables:
                tables[key] = _exact_tables(editor, rope, at)
            rope.args = (rope.args[0], *tables[key], rope.args[3])

        ropes = program.calls(ops.rope)
        for rope in ropes:
            rotate_at(rope, positions)
        rotated = descendants(ropes, stop=lambda node: node.target is ops.attention)
        for node in program.attentions():
            if self.sinks and operand(node) in rotated:
                copies: dict[Node, Node] = {}
                for step in sorted(ancestors([operand(node)], stop=lambda used: used not in rotated)):
                    args, kwargs = map_arg((step.args, step.kwargs), lambda used: copies.get(used, used))  # noqa: B023
                    copies[step] = Editor(program, node).emit_known(value_of(step), step.target, *args, **kwargs)
                    if step.target is ops.rope:
                        copies[step].meta["rotation"] = step.meta["rotation"]
                        rotate_at(copies[step], in_cache)
                node.update_kwarg("sink_query", copies[operand(node)])


def _exact_tables(editor: Editor, rope: Node, positions: Node) -> list[Node]:
    """The model's float32 angles lose a digit for every tenfold position, and a stream's positions never stop."""
    rotation = rope.meta["rotation"]
    frequencies = editor.constant("frequencies", rotation.frequencies)
    if dtype_of(operand(rope, 1)) == torch.float64:
        angles = editor.emit(aten.mul.Tensor, editor.reshape(positions, [TOKENS, 1]), frequencies)
    else:
        angles = editor.emit(ops.angles, positions, frequencies)
    waves = [editor.emit(wave, angles) for wave in (aten.cos.default, aten.sin.default)]
    if (rotation.amplitudes != 1).any():
        amplitudes = editor.constant("amplitudes", rotation.amplitudes.to(dtype_of(angles)))
        waves = [editor.emit(aten.mul.Tensor, wave, amplitudes) for wave in waves]
    return [editor.like(wave, operand(rope, index)) for index, wave in enumerate(waves, start=1)]


def _split_by_memory(program: Program, node: Node) -> None:
    """One attention for each set of KV heads that need the same number of slots, so that each gets its own store."""
    spec, editor = ops.spec_of(node), Editor(program, node)
    by_slots = defaultdict(list)
    for kv_head in range(spec.kv_heads):
        longest = max(spec.spans[kv_head * spec.group : (kv_head + 1) * spec.group])
        by_slots[ring_slots(spec.sinks, min(longest, spec.mask_reach))].append(kv_head)
    if len(by_slots) == 1:
        return

    def pick(source: Node, axis: int, chosen: list[int]) -> Node:
        if chosen == list(range(chosen[0], chosen[-1] + 1)):
            return editor.emit(aten.slice.Tensor, source, axis, chosen[0], chosen[-1] + 1)
        return editor.emit(aten.index_select.default, source, axis, editor.constant("heads", torch.tensor(chosen)))

    outputs, order = [], []
    for kv_heads in by_slots.values():
        heads = [kv_head * spec.group + member for kv_head in kv_heads for member in range(spec.group)]
        spans = tuple(spec.spans[head] for head in heads)
        part = replace(
            spec,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_ids=tuple(spec.model_heads[head] for head in heads),
            spans=spans,
        )
        if min(spans) == FULL:
            part = replace(part, spans=(), sinks=0)
        q, k, v = (pick(operand(node, index), 1, kv_heads if index else heads) for index in range(3))
        extras = map_arg(node.kwargs, lambda sink_logits: pick(sink_logits, 0, heads))  # noqa: B023
        outputs.append(editor.emit(ops.attention, q, k, v, part.dumps(), **extras))
        order += heads
    editor.replace(_in_head_order(editor, editor.emit(aten.cat.default, outputs, 1), order))
    program.graph.erase_node(node)


def _in_head_order(editor: Editor, joined: Node, order: list[int]) -> Node:
    if order == sorted(order):
        return joined
    return editor.emit(aten.index_select.default, joined, 1, editor.constant("heads", torch.tensor(order).argsort()))
