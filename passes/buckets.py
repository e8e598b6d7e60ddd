"""Gives the graph its cache: stores of a fixed shape as inputs, written in place. The runtime picks their sizes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, Varies, dtype_of, module_of, op_name, shape_of, varies
from attnrewrite.ir.program import Mixer, Program, Store
from attnrewrite.ir.specs import FULL, StoreSpec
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
        return [InsertCache(), SelectLogits()]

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
class InsertCache(Silent, name="buckets", phase=Phase.CACHE):
    exact = True
    makes = (ops.append,)

    def apply(self, program: Program) -> None:
        inputs = Editor(program, program.logits)
        start, count = (inputs.add_input(name, [1], torch.int64, Varies.WITH_TOKENS) for name in ("start", "count"))
        # Layers that share their keys and values share a store.
        stored: dict[Any, dict[str, Node]] = {}
        for node in program.attentions():
            attention = Operands(node)
            for layout, new in _to_store(node):
                key = (layout, *new.values())
                if key not in stored:
                    stores = stored[key] = {
                        name: inputs.add_input(f"{name}_{len(stored)}", shape_of(x), dtype_of(x), Varies.WITH_TOKENS)
                        for name, x in new.items()
                    }
                    Editor(program, node).emit(
                        ops.append, [*stores.values()], [*new.values()], start, count, layout.dumps()
                    )
                    parts = tuple((name, shape_of(x)[-1], dtype_of(x)) for name, x in new.items())
                    program.stores += (Store(ops.spec_of(node).layer, layout, shape_of(attention.k)[1], parts),)
                operands = dict.fromkeys("kv", stored[key]["latent"]) if "latent" in new else stored[key]
                for name, given in operands.items():
                    setattr(attention, name, given)
            attention.start = start
            attention.count = count
        for node in program.mixer_calls():
            mixer, call = Mixer(module_of(node), op_name(node), _state_shape(node), dtype_of(node)), Operands(node)
            name = f"state_{len(program.mixers)}"
            call.state = inputs.add_input(name, (1, *mixer.shape), mixer.dtype, Varies.WITH_TOKENS)
            call.start = start
            call.count = count
            program.mixers += (mixer,)


def _to_store(node: Node) -> list[tuple[StoreSpec, dict[str, Node]]]:
    """Each store that an attention needs, and what a step adds to its parts."""
    spec, given = ops.spec_of(node), Operands(node)
    new = {"latent": given.k} if spec.latent_size else {"k": given.k, "v": given.v}
    for name in ("k_scale", "v_scale"):
        if (scale := getattr(given, name)) is not None and varies(scale) is Varies.WITH_TOKENS:
            new[name] = scale
    exact = [(spec.exact_store, {"k_exact": given.k_exact, "v_exact": given.v_exact})] if spec.exact else []
    return [(StoreSpec(spec.sinks, spec.reach) if spec.reach < FULL else StoreSpec(), new), *exact]


def _state_shape(mixer: Node) -> tuple[int, ...]:
    given = Operands(mixer)
    if mixer.target is ops.causal_conv:
        channels, taps = shape_of(given.weight)
        return (taps - 1) * given.dilation, channels
    _, _, heads, value_size = shape_of(given.v)
    return heads, shape_of(given.k)[3], value_size
