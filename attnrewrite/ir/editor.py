"""Adds nodes to a graph, with their shapes worked out."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    ancestors,
    aten,
    dtype_of,
    grows,
    shape_of,
    size_at,
    token_axes,
    value_of,
)
from attnrewrite.ir.program import Program, varies_from_inputs


class Editor:
    """Inserts nodes as part of the anchor's module: just before `anchor`, or else just after what they read."""

    def __init__(self, program: Program, anchor: Node) -> None:
        self.program = program
        self.anchor = anchor

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Call an op overload, such as `torch.ops.aten.softmax.int`, on nodes and numbers."""
        on_meta = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
        value = op(*map_arg(args, value_of), **map_arg(on_meta, value_of))
        return self.emit_known(value, op, *args, **kwargs)

    def emit_known(self, value: Any, op: Any, *args: Any, **kwargs: Any) -> Node:
        graph = self.program.graph
        with graph.inserting_before(self.anchor):
            node = graph.call_function(op, args, kwargs)
        if (latest := max(node.all_input_nodes, default=node)) > node:
            latest.append(node)
        node.meta.update(val=value, varies=varies_from_inputs(node), module=self.anchor.meta.get("module", ""))
        return node

    def constant(self, name: str, tensor: Tensor, on_host: bool = False) -> Node:
        attributes, graph = self.program.attributes, self.program.graph
        path = next(path for index in range(len(attributes) + 1) if (path := f"{name}_{index}") not in attributes)
        # Gaudi and mps have no float64, so what reads such a constant computes on the host.
        stays = on_host or tensor.is_meta or (tensor.dtype == torch.float64 and self.program.device.type != "cuda")
        attributes[path] = tensor if stays else tensor.to(self.program.device)
        with graph.inserting_before(self.anchor):
            node = graph.create_node("get_attr", path)
        kind = Varies.WITH_WEIGHTS if isinstance(attributes[path], torch.nn.Parameter) else Varies.NEVER
        node.meta.update(val=torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), varies=kind)
        return node

    def add_input(self, name: str, shape: Sequence[int], dtype: torch.dtype, kind: Varies) -> Node:
        graph = self.program.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            node = graph.placeholder(name)
        node.meta.update(val=torch.empty(shape, dtype=dtype, device="meta"), varies=kind)
        return node

    def size(self, size: int) -> Node | int:
        """An axis size as an argument: a node where it follows the length."""
        return self.linear_in_length(round(size / TOKENS), size_at(size, 0)) if grows(size) else size

    def linear_in_length(self, factor: int, offset: int) -> Node:
        node = self.program.length if factor == 1 else self.emit(operator.mul, self.program.length, factor)
        return self.emit(operator.add, node, offset) if offset else node

    def sizes(self, shape: Sequence[int]) -> list[Node | int]:
        return [self.size(size) for size in shape]

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        if shape_of(node) == tuple(shape):
            return node
        return self.emit_known(value_of(node).new_empty(shape), aten.reshape.default, node, self.reshape_sizes(shape))

    def reshape_sizes(self, shape: Sequence[int]) -> list[Node | int]:
        # With -1 for the token axis, most of the graph never needs to know the length.
        return [-1 if grows(size) else size for size in shape] if len(token_axes(shape)) == 1 else self.sizes(shape)

    def expand(self, node: Node, shape: Sequence[int]) -> Node:
        return node if shape_of(node) == tuple(shape) else self.emit(aten.expand.default, node, self.sizes(shape))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.emit(aten.permute.default, node, list(order))

    def transpose(self, node: Node) -> Node:
        rank = len(shape_of(node))
        return self.permute(node, [*range(rank - 2), rank - 1, rank - 2])

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if dtype_of(node) == dtype else self.emit(aten.to.dtype, node, dtype)

    def full(self, shape: Sequence[int], fill: Any, dtype: torch.dtype) -> Node:
        return self.emit(aten.full.default, self.sizes(shape), fill, dtype=dtype, device=self.program.device)

    def like(self, node: Node, model: Node) -> Node:
        """`node` in the shape and dtype of `model`."""
        return self.cast(self.reshape(node, shape_of(model)), dtype_of(model))

    def replace(self, replacement: Node) -> None:
        """Give the anchor's users `replacement` instead, except those that it is itself made from."""
        own = ancestors([replacement], stop=lambda node: node <= self.anchor)
        self.anchor.replace_all_uses_with(replacement, lambda user: user not in own)
