"""Gives the graph its cache: stores of a fixed shape as inputs, written in place. The runtime picks their sizes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Varies, dtype_of, operand, shape_of, varies
from attnrewrite.ir.program import Program, Store
from attnrewrite.ir.specs import FULL, StoreSpec
from attnrewrite.passes.base import Pass


@dataclass(frozen=True)
class InsertCache(Pass):
    name = "buckets"
    follows = ("gqa", "parallel", "window", "fp8")
    makes = (ops.append,)

    def apply(self, program: Program) -> None:
        inputs = Editor(program, program.logits)
        start, count = (inputs.add_input(name, [1], torch.int64, Varies.WITH_TOKENS) for name in ("start", "count"))
        # Layers that share their keys and values share a store.
        stored: dict[Any, dict[str, Node]] = {}
        for node in program.attentions():
            spec = ops.spec_of(node)
            layout = StoreSpec(spec.sinks, spec.reach) if spec.reach < FULL else StoreSpec()
            chunks = {"k": operand(node, 1), "v": operand(node, 2)}
            for name in ("k_scale", "v_scale"):
                if isinstance(scale := node.kwargs.get(name), Node) and varies(scale) is Varies.WITH_TOKENS:
                    chunks[name] = scale
            key = (layout, *chunks.values())
            if key not in stored:
                stores = stored[key] = {
                    name: inputs.add_input(
                        f"{name}_{len(stored)}", shape_of(chunk), dtype_of(chunk), Varies.WITH_TOKENS
                    )
                    for name, chunk in chunks.items()
                }
                Editor(program, node).emit(
                    ops.append, [*stores.values()], [*chunks.values()], start, count, layout.dumps()
                )
                parts = tuple((name, shape_of(chunk)[-1], dtype_of(chunk)) for name, chunk in chunks.items())
                program.stores += (Store(spec.layer, layout, spec.kv_heads, parts),)
            scales = dict(stored[key])
            node.args = (node.args[0], scales.pop("k"), scales.pop("v"), node.args[3])
            node.kwargs = {**node.kwargs, **scales, "start": start, "count": count}
