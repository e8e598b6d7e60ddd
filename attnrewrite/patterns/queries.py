"""Evaluates a mask for chosen queries, at lengths where the whole of it would not fit in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.ir.evaluate import Evaluator, call_on_cpu
from attnrewrite.ir.nodes import arguments, is_pointwise, is_tensor, op_name, operand, shape_at, shape_of, token_axes


class NeedsWholeMask(Exception):
    """An op moves values between queries."""


def _query_axis(node: Node) -> int | None:
    """Of two token axes, the first, counted from the end."""
    axes = token_axes(shape_of(node)) if is_tensor(node) else []
    return axes[0] - len(shape_of(node)) if len(axes) == 2 else None


class QueryEvaluator(Evaluator):
    """Tensors with two token axes hold only `queries` of the first. Everything else comes from `whole`."""

    def __init__(self, whole: Evaluator, queries: Tensor) -> None:
        super().__init__(whole.program, whole.length)
        self.whole, self.queries = whole, queries

    def compute(self, node: Node) -> Any:
        axis, name = _query_axis(node), op_name(node)
        narrowed = [used for used in node.all_input_nodes if _query_axis(used) is not None]
        if axis is None:
            if narrowed:
                raise NeedsWholeMask
            return self.whole(node)
        if any(_query_axis(used) != axis for used in narrowed):
            raise NeedsWholeMask
        shape = shape_at(shape_of(node), self.length)
        shape[axis] = len(self.queries)

        if is_pointwise(node):
            return call_on_cpu(node, *map_arg((node.args, node.kwargs), lambda used: self.broadcastable(used, axis)))
        if name == "full":
            return call_on_cpu(node, (shape, *map_arg(node.args[1:], self)), node.kwargs)
        if name == "expand":
            return self.broadcastable(operand(node), axis).expand(shape)
        if name in ("tril", "triu") and axis == -2:
            offset = torch.arange(self.length) - self.queries[:, None] - map_arg(arguments(node)["diagonal"], self)
            return self(operand(node)).masked_fill(offset > 0 if name == "tril" else offset < 0, 0)
        if name == "slice" and not narrowed:
            return self.whole(node).index_select(axis, self.queries)
        if narrowed and shape_of(operand(node))[axis:] == shape_of(node)[axis:]:
            if name == "reshape":
                return self(operand(node)).reshape(shape)
            if name in ("select", "repeat", "slice"):
                return call_on_cpu(node, map_arg(node.args, self), node.kwargs)
        raise NeedsWholeMask

    def broadcastable(self, node: Node, axis: int) -> Any:
        """The node's value, ready to meet a tensor whose `axis` holds our queries."""
        value = self(node)
        follows_queries = is_tensor(node) and len(shape_of(node)) + axis in token_axes(shape_of(node))
        return value.index_select(axis, self.queries) if follows_queries and _query_axis(node) is None else value
