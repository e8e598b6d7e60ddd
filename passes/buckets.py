"""Gives the graph its cache: stores of a fixed shape as inputs, written in place. The runtime picks their sizes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.errors import PlanError
from attnrewrite.expr.key_ranges import sinks_and_reach
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, Varies, dtype_of, module_of, op_name, shape_of, varies
from attnrewrite.ir.program import Mixer, Program, Store
from attnrewrite.ir.specs import FULL, Retention
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Silent
from attnrewrite.passes.logits import SelectLogits
from attnrewrite.plan import keys


@dataclass(frozen=True)
class Buckets(Section, section="buckets", phase=Phase.CACHE):
    size: int | None = None
    lengths: tuple[int, ...] | None = None
    max_length: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        for name in ("size", "max_length", "chunk"):
            self._check(name, keys.tokens)
        if self.size is not None and self.lengths is not None:
            raise PlanError("[buckets] takes size or lengths, not both")
        self._check("lengths", _lengths)

    def choose_passes(self, planning: Planning) -> list[Pass]:
        has_own_masks = any(current.phase is Phase.MASK for current in planning.passes)
        has_own_masks |= not all(layer.spec.is_standard for layer in planning.layers)
        return [*[KeepVisible()] * has_own_masks, InsertCache(), SelectLogits()]

    @property
    def most_slots(self) -> int | None:
        return self.max_length or (self.lengths[-1] if self.lengths else None)

    def round_up(self, length: int) -> int:
        """The bucket that holds `length` tokens."""
        if self.lengths:
            bucket = next((bucket for bucket in self.lengths if bucket >= length), self.max_length or length)
        elif self.size:
            bucket = -(-length // self.size) * self.size
        else:
            bucket = max(64, 1 << (length - 1).bit_length())
        return min(bucket, self.most_slots or bucket)


def _lengths(key: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise PlanError(f"{key} is {value!r}; use a list such as [256, 1024]")
    return tuple(sorted({keys.tokens(f"an entry of {key}", length) for length in value}))


@dataclass(frozen=True)
class KeepVisible(Silent, name="retention", phase=Phase.SCORE):
    """A mask that shows only some first keys and some recent ones gets the sinks and the window that hide no more."""

    exact = True

    def apply(self, program: Program) -> None:
        for node in program.attentions():
            if (spec := ops.spec_of(node)).spans or spec.reach < FULL:
                continue
            sinks, reach = sinks_and_reach(spec.mask, max(spec.model_heads) + 1)
            if reach < FULL:
                ops.update_spec(node, sinks=sinks, spans=(reach,) * spec.heads)


@dataclass(frozen=True)
class InsertCache(Silent, name="buckets", phase=Phase.CACHE):
    exact = True
    makes = (ops.append,)

    def apply(self, program: Program) -> None:
        inputs = Editor(program, program.logits)
        start, count = (inputs.add_input(name, [1], torch.int64, Varies.WITH_TOKENS) for name in ("start", "count"))
        # Layers that share their keys and values share a store.
        made: dict[Any, dict[str, Node]] = {}
        for node in program.attentions():
            editor, attention, stores = Editor(program, node), Operands(node), dict[str, Node]()
            for retention, new in _to_store(node):
                if (key := (retention, *new.values())) not in made:
                    made[key] = {
                        name: inputs.add_input(f"{name}_{len(made) + 1}", shape_of(x), dtype_of(x), Varies.WITH_TOKENS)
                        for name, x in new.items()
                    }
                    editor.emit(ops.append, [*made[key].values()], [*new.values()], start, count, retention.dumps())
                    parts = tuple((name, shape_of(x)[-1], dtype_of(x)) for name, x in new.items())
                    program.stores += (Store(ops.spec_of(node).layer, retention, shape_of(attention.k)[1], parts),)
                stores |= made[key]
            _read_from(stores, editor)
            attention.start = start
            attention.count = count
        for node in program.mixer_calls():
            mixer, call = Mixer(module_of(node), op_name(node), _state_shape(node), dtype_of(node)), Operands(node)
            name = f"state_{len(program.mixers)}"
            call.state = inputs.add_input(name, (1, *mixer.shape), mixer.dtype, Varies.WITH_TOKENS)
            call.start = start
            call.count = count
            program.mixers += (mixer,)


def _to_store(attention: Node) -> list[tuple[Retention, dict[str, Node]]]:
    """Each store that an attention needs, and what a step adds to its parts."""
    spec, given = ops.spec_of(attention), Operands(attention)
    parts = {"k": given.k, "v": given.v} | _parts(given.k, "k") | _parts(given.v, "v")
    new = {name: x for name, x in parts.items() if name in ("k", "v") or varies(x) is Varies.WITH_TOKENS}
    retention = Retention(spec.sinks, spec.reach) if spec.reach < FULL else Retention()
    exact = [(spec.exact_store, {"k_exact": given.k_exact, "v_exact": given.v_exact})] if spec.exact else []
    return [(retention, {"latent": given.k} if spec.latent_size else new), *exact]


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
