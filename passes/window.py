"""Sliding windows with attention sinks (StreamingLLM, Xiao et al., arXiv 2309.17453), for each head if need be.

StreamingLLM rotates the whole cache again at every step. Here a key is rotated once, at its absolute position, and
only the sinks are scored with a second query, rotated as if the forgotten tokens had never been there.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from attnrewrite.analysis.distance import Rotation, fit_rotations, why_positions_are_absolute
from attnrewrite.analysis.latent import narrow_layers
from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, Operands, ancestors, aten, descendants, dtype_of, operand, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.reference import BY_QUERY
from attnrewrite.ir.specs import FULL, AttentionSpec, ring_slots
from attnrewrite.passes.base import Pass, Phase, Planning, Section
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.plan import keys
from attnrewrite.plan.spans import SpanFile, Spans, read_spans, spans_by_head

Span = int | str
Sizes = int | str | tuple[Span | tuple[Span, ...], ...]


@dataclass(frozen=True)
class Window(Section, section="window", phase=Phase.WINDOW):
    size: Sizes | None = None
    sinks: int | None = None
    positions: str | None = None
    file: str | None = None
    length: int | None = None
    sparsity: float | None = None

    paths = ("file",)
    needs_attention = True

    def __post_init__(self) -> None:
        if (self.size is None) == (self.file is None):
            raise PlanError("[window] needs either size or file, and not both")
        self._check("size", checked_sizes)
        if self.file is None and (self.length is not None or self.sparsity is not None):
            raise PlanError("window.length and window.sparsity describe a window.file; remove them or give a file")
        self._check("file", keys.path)
        self._check("sinks", keys.tokens, 0)
        self._check("positions", keys.choice, ("cache", "absolute"))
        self._check("length", keys.tokens)
        if self.sparsity is not None and (type(self.sparsity) not in (int, float) or not 0 <= self.sparsity <= 1):
            raise PlanError(f"window.sparsity is {self.sparsity!r}; use the share of streaming heads, from 0 to 1")

    def choose_passes(self, planning: Planning) -> list[Pass]:
        if self.file is None:
            spans, sinks = spans_by_head(self.size, planning.layers, "window.size"), self.sinks or 0
        else:
            spans, sinks = read_spans(SpanFile(self.file, self.sinks, self.length, self.sparsity), planning.layers)
        sizes = {span for layer in spans for span in layer}
        if sizes == {FULL}:
            return []
        reason = self._why_absolute(planning, sizes, sinks)
        if reason and self.positions == "cache":
            raise PlanError(
                'window.positions = "cache" needs one size, and scores that depend on distance alone. '
                f"Here they are absolute: {reason}."
            )
        if reason:
            planning.notes.append(f"Positions are absolute: {reason}.")

        kept = sinks + max(sizes - {FULL})
        windowed = (layer for layer, heads in zip(planning.layers, spans, strict=True) if min(heads) < FULL)
        own = min(layer.spec.mask_reach for layer in windowed)
        if sinks and own < (FULL if reason else kept):
            planning.warn(
                f"The model's own window of {own:,} tokens hides the sinks once a sequence is longer than that."
            )
        if kept > (trained := planning.trained_length or FULL):
            planning.warn(
                f"Sinks and window keep {kept:,} tokens, more than the model's trained length of {trained:,}."
            )
        narrow = narrow_layers(planning.found) if any(len(set(layer)) > 1 for layer in spans) else ()
        return [SlideWindow(spans, sinks, not reason, tuple(ops.spec_of(node).layer for node in narrow))]

    def _why_absolute(self, planning: Planning, sizes: set[int], sinks: int) -> str | None:
        if self.positions == "absolute":
            return "the plan says so"
        if self.file:
            return "MoA and DuoAttention plans are made for them"
        has_indexer = any(layer.spec.chooses for layer in planning.layers)
        if has_indexer or any(earlier.phase is Phase.CHOICE for earlier in planning.passes):
            return "attention chooses among keys that keep their positions"
        if len(sizes) > 1:
            return "the heads have different sizes"
        kept = sinks + max(sizes)
        reason = why_positions_are_absolute(planning.found, kept)
        if reason is None and not all(earlier.is_built_in for earlier in planning.passes):
            unsharded = [earlier for earlier in planning.passes if earlier.phase < Phase.RANKS]
            return why_positions_are_absolute(apply_passes(planning.found, unsharded), kept)
        return reason


def checked_sizes(key: str, value: Any, depth: int = 0) -> Any:
    if isinstance(value, list | tuple) and value and depth < 2:
        return tuple(checked_sizes(f"{key}[{index}]", item, depth + 1) for index, item in enumerate(value))
    if isinstance(value, str) and value.lower() == "full":
        return "full"
    return keys.tokens(key, value, alternative=', or "full"')


@dataclass(frozen=True)
class SlideWindow(Pass, name="window", phase=Phase.WINDOW):
    spans: Spans
    """For each layer and query head, the recent keys that it sees, its own included."""
    sinks: int = 0
    cache_positions: bool = False
    with_latent: tuple[int, ...] = ()
    """The layers that stay whole, since one latent may serve all their heads."""

    makes = (ops.angles,)

    @property
    def exact_tokens(self) -> int:
        return self.sinks + min(map(min, self.spans))

    @property
    def most_positions(self) -> int:
        return self.exact_tokens if self.cache_positions else FULL

    def report(self, layer: Layer) -> str:
        spans = self.spans[layer.spec.layer]
        if min(spans) == FULL:
            return ""
        widest = "full" if max(spans) == FULL else max(spans)
        sizes = f"window {widest}" if min(spans) == max(spans) else f"spans {min(spans)} to {widest}"
        return f"{self.sinks} sinks + {sizes}" if self.sinks else sizes

    def report_fields(self, layer: Layer) -> dict[str, Any]:
        spans = self.spans[layer.spec.layer]
        return {
            "sinks": self.sinks if min(spans) < FULL else 0,
            "spans": ["full" if span == FULL else span for span in spans],
        }

    def fingerprint(self) -> Any:
        return [[self.spans, self.sinks, self.cache_positions]]

    def apply(self, program: Program) -> None:
        for node in program.attentions():
            spec = ops.spec_of(node)
            spans = tuple(self.spans[spec.layer][head] for head in spec.model_heads)
            if min(spans) < FULL:
                refuse_pooled(spec, "a window")
                ops.update_spec(node, spans=spans, sinks=self.sinks, cache_positions=self.cache_positions)
                if spec.layer not in self.with_latent:
                    split_by_memory(program, node)
        if self.cache_positions:
            self._renumber(program)

    def _renumber(self, program: Program) -> None:
        rotations = fit_rotations(program, self.most_positions)
        positions = program.input("positions")
        editor = Editor(program, program.length)
        in_cache = editor.emit(aten.clamp.default, positions, None, self.most_positions - 1)
        positions.replace_all_uses_with(in_cache, lambda user: user is not in_cache)

        tables: dict[tuple[int, Node], list[Node]] = {}

        def rotate_at(rope: Node, rotation: Rotation | None, at: Node) -> None:
            assert rotation is not None, "cache positions were chosen for a model that cannot have them"
            key = (id(rotation), at)
            if key not in tables:
                tables[key] = _exact_tables(editor, rope, rotation, at)
            Operands(rope).cos, Operands(rope).sin = tables[key]

        for rope, rotation in rotations.items():
            rotate_at(rope, rotation, positions)
        rotated = descendants(rotations, stop=lambda node: node.target is ops.attention)
        for attention in program.attentions():
            if self.sinks and (q := Operands(attention).q) in rotated:
                copies: dict[Node, Node] = {}
                for step in sorted(ancestors([q], stop=lambda used: used not in rotated)):
                    args, kwargs = map_arg((step.args, step.kwargs), lambda used: copies.get(used, used))  # noqa: B023
                    copies[step] = Editor(program, attention).emit_known(value_of(step), step.target, *args, **kwargs)
                    if step in rotations:
                        rotate_at(copies[step], rotations[step], in_cache)
                Operands(attention).sink_query = copies[q]


def _exact_tables(editor: Editor, rope: Node, rotation: Rotation, positions: Node) -> list[Node]:
    """The model's float32 angles lose a digit for every tenfold position, and a stream's positions never stop."""
    is_float64 = dtype_of(operand(rope, 1)) == torch.float64
    frequencies = editor.constant("frequencies", rotation.frequencies, on_host=not is_float64)
    if is_float64:
        angles = editor.emit(aten.mul.Tensor, editor.reshape(positions, [TOKENS, 1]), frequencies)
    else:
        angles = editor.emit(ops.angles, positions, frequencies)
    waves = [editor.emit(wave, angles) for wave in (aten.cos.default, aten.sin.default)]
    if (rotation.amplitudes != 1).any():
        amplitudes = editor.constant("amplitudes", rotation.amplitudes.to(dtype_of(angles)))
        waves = [editor.emit(aten.mul.Tensor, wave, amplitudes) for wave in waves]
    return [editor.like(wave, operand(rope, index)) for index, wave in enumerate(waves, start=1)]


def refuse_pooled(spec: AttentionSpec, what: str) -> None:
    if spec.pooled:
        raise PlanError(
            f"layer {spec.layer} also attends to keys that are pooled over {spec.pooled} tokens, which have no one "
            f"position for {what} to go by. Leave that layer out of it."
        )


def split_by_memory(program: Program, node: Node) -> None:
    """One attention for each set of KV heads that need the same number of slots, so that each gets its own store."""
    if not (spec := ops.spec_of(node)).chooses:
        longest = (max(spec.head_spans[head : head + spec.group]) for head in range(0, spec.heads, spec.group))
        split_heads(program, node, [ring_slots(spec.sinks, min(span, spec.mask_reach)) for span in longest])


def split_heads(program: Program, node: Node, kinds: Sequence[int]) -> dict[int, Node]:
    """An attention for each kind of KV head, in place of `node`."""
    spec, editor, by_kind = ops.spec_of(node), Editor(program, node), defaultdict(list)
    for kv_head, kind in enumerate(kinds):
        by_kind[kind].append(kv_head)
    if len(by_kind) == 1:
        return {kinds[0]: node}

    def pick(source: Node, axis: int, chosen: list[int]) -> Node:
        if chosen == list(range(chosen[0], chosen[-1] + 1)):
            return editor.emit(aten.slice.Tensor, source, axis, chosen[0], chosen[-1] + 1)
        return editor.emit(aten.index_select.default, source, axis, editor.constant("heads", torch.tensor(chosen)))

    extra_operands = {name: x for name, x in node.kwargs.items() if isinstance(x, Node)}
    outputs, order = [], []
    for kv_heads in by_kind.values():
        heads = [kv_head * spec.group + member for kv_head in kv_heads for member in range(spec.group)]
        spans = tuple(spec.head_spans[head] for head in heads)
        head_ids = tuple(spec.model_heads[head] for head in heads)
        part = replace(spec, heads=len(heads), kv_heads=len(kv_heads), head_ids=head_ids, spans=spans)
        if min(spans) == FULL:
            part = replace(part, spans=(), sinks=0)
        q, k, v = (pick(operand(node, index), 1, kv_heads if index else heads) for index in range(3))
        extras = {name: pick(x, int(name in BY_QUERY), heads) for name, x in extra_operands.items()}
        outputs.append(editor.emit(ops.attention, q, k, v, part.dumps(), **extras))
        order += heads
    joined = editor.emit(aten.cat.default, outputs, 1)
    editor.replace(joined if order == sorted(order) else pick(joined, 1, torch.tensor(order).argsort().tolist()))
    program.graph.erase_node(node)
    return dict(zip(by_kind, outputs, strict=True))
