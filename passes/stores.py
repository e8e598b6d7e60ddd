"""Gives the graph its cache: stores and states as inputs, written in place. The runtime picks their sizes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.eviction import EVICTIONS
from attnrewrite.ir.nodes import Operands, Varies, dtype_of, module_of, op_name, shape_of, varies
from attnrewrite.ir.program import Mixer, Program, Store
from attnrewrite.ir.specs import FULL, PAGE, Retention
from attnrewrite.passes.base import Phase, Silent

Parts = dict[str, Node]


@dataclass(frozen=True)
class InsertCache(Silent, name="buckets", phase=Phase.CACHE):
    exact = True
    makes = (ops.append, ops.token_numbers)

    def apply(self, program: Program) -> None:
        stores = _Stores(program)
        by_op = {ops.attention: stores.for_attention, ops.groups: stores.for_groups, ops.choose: stores.for_choice}
        for node in list(program.graph.nodes):
            if node.target in by_op:
                by_op[node.target](node)
                Operands(node).start, Operands(node).count = stores.extents
        for node in program.mixer_calls():
            mixer, call = Mixer(module_of(node), op_name(node), _state_shape(node), dtype_of(node)), Operands(node)
            call.state = stores.add_input(f"state_{len(program.mixers)}", (1, *mixer.shape), mixer.dtype)
            call.start, call.count = stores.extents
            program.mixers += (mixer,)


class _Stores:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.attentions = program.attentions()
        self.extents = [self.add_input(name, (1,), torch.int64) for name in ("start", "count")]
        self.made: dict[Any, Parts] = {}
        """Layers that share their keys and values share a store."""

    def add_input(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Node:
        return Editor(self.program, self.program.logits).add_input(name, shape, dtype, Varies.WITH_TOKENS)

    def for_attention(self, node: Node) -> None:
        spec, given, editor = ops.spec_of(node), Operands(node), Editor(self.program, node)
        retention, new = _keys_and_values(node)
        stores = dict(self._holding(node, retention, new))
        if spec.exact:
            stores |= self._holding(node, spec.exact_store, {"k_exact": given.k_exact, "v_exact": given.v_exact})
        if spec.pooled:
            for name in ("k_pooled", "v_pooled"):
                stores[name] = self._holding(node, Retention(), {"pooled": getattr(given, name)}, spec.pooled)["pooled"]
        if spec.eviction:
            positions = editor.emit(ops.token_numbers, given.k, *self.extents)
            notes = {"positions": positions, "scores": editor.full(shape_of(positions), 0, torch.float32)}
            given.key_positions = self._holding(node, retention, notes)["positions"]
            if (eviction := EVICTIONS[spec.eviction]).queries:
                self._holding(node, eviction.query_retention, {"q": given.q})
        _read_from(stores, editor)

    def for_groups(self, node: Node) -> None:
        given = Operands(node)
        given.x = self._keys(node, given.x) or self._holding(node, Retention(0, given.span), {"open": given.x})["open"]

    def for_choice(self, node: Node) -> None:
        given = Operands(node)
        new, group = {"summaries": given.summaries}, ops.choice_of(node).group
        given.summaries = self._keys(node, given.summaries) or self._holding(node, Retention(), new, group)["summaries"]

    def _keys(self, reader: Node, x: Node) -> Node | None:
        """The store of the next attention's keys, if that holds all of `x` as it is, and can be written by now."""
        retention, new = _keys_and_values(self._next_attention(reader))
        is_ready = new.get("k") is x and retention == Retention() and max(new.values()) < reader
        return self._holding(reader, retention, new)["k"] if is_ready else None

    def _next_attention(self, node: Node) -> Node:
        return next(attention for attention in self.attentions if attention >= node)

    def _holding(self, reader: Node, retention: Retention, new: Parts, group: int = 1) -> Parts:
        """A store, to which each step adds `new` before `reader` runs. No two layers evict from one."""
        if (key := (retention, reader if retention.keep else None, *new.values())) not in self.made:
            # backends/choosing/places.py says how the entry of a group is cut up.
            parts = tuple(
                (name, size // math.gcd(size, group, PAGE), dtype_of(x))
                for name, x in new.items()
                for size in shape_of(x)[-1:]
            )
            outer = shape_of(next(iter(new.values())))[:3]
            self.made[key] = {
                name: self.add_input(f"{name}_{len(self.made) + 1}", (*outer, size), dtype)
                for name, size, dtype in parts
            }
            operands = (
                [*self.made[key].values()],
                [*new.values()],
                *self.extents,
                retention.dumps(),
                *[group] * (group > 1),
            )
            Editor(self.program, reader).emit(ops.append, *operands)
            layer = ops.spec_of(self._next_attention(reader)).layer
            self.program.stores += (Store(layer, retention, outer[1], parts),)
        return self.made[key]


def _keys_and_values(attention: Node) -> tuple[Retention, Parts]:
    """An attention's main store, and what a step adds to its parts."""
    spec, given = ops.spec_of(attention), Operands(attention)
    parts = {"k": given.k, "v": given.v} | _parts(given.k, "k") | _parts(given.v, "v")
    new = {name: x for name, x in parts.items() if name in ("k", "v") or varies(x) is Varies.WITH_TOKENS}
    keeps_all = spec.reach == FULL or (spec.page and not spec.pooled)
    retention = Retention() if keeps_all else Retention(spec.sinks, spec.reach)
    retention = EVICTIONS[spec.eviction].retention if spec.eviction else retention
    return retention, {"latent": given.k} if spec.latent_size else new


def _parts(vectors: Node, side: str) -> dict[str, Node]:
    """By the names that saved caches and exports give them."""
    codec, (first, *others) = ops.stored(vectors)
    names = ["scale"] if codec and codec.is_built_in else range(1, len(others) + 1)
    return {side: first} | {f"{side}_{name}": part for name, part in zip(names, others, strict=True)}


def _read_from(stores: dict[str, Node], editor: Editor) -> None:
    """The editor's attention gets the stores in place of its chunks. A codec then decodes the stores."""
    attention = Operands(editor.anchor)
    for side in "kv":
        vectors = getattr(attention, side)
        parts = [stores.get(name, stores.get("latent", x)) for name, x in _parts(vectors, side).items()]
        is_encoded = vectors.target is ops.decode
        setattr(attention, side, editor.emit(ops.decode, parts, Operands(vectors).codec) if is_encoded else parts[0])
    for name in stores.keys() & editor.anchor.kwargs.keys():
        setattr(attention, name, stores[name])


def _state_shape(mixer: Node) -> tuple[int, ...]:
    given = Operands(mixer)
    if mixer.target is ops.causal_conv:
        channels, taps = shape_of(given.weight)
        return (taps - 1) * given.dilation, channels
    _, _, heads, value_size = shape_of(given.v)
    return heads, shape_of(given.k)[3], value_size
