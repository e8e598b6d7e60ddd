"""Writes into a graph the dtypes that torch would take from its default, which may differ when the graph runs."""

from typing import Any

import torch
from torch.fx import Node

from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import aten, dtype_of, is_pointwise, is_tensor, op_name
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import schema_of


def pin_dtypes(program: Program) -> None:
    """The default decides wherever an op makes floats without being given any, as in `arange(n) / 2` or `ones(n)`."""
    for node in list(program.graph.nodes):
        schema = schema_of(node.target)
        if schema is None or not _is_inexact(node) or any(map(_is_inexact, node.all_input_nodes)):
            continue
        editor, dtype = Editor(program, node), dtype_of(node)
        takes_dtype = [argument for argument in schema.arguments if argument.name == "dtype"]
        if takes_dtype:
            if takes_dtype[0].kwarg_only:
                node.update_kwarg("dtype", dtype)
        elif op_name(node) == "where":
            choices = [_as_tensor(editor, choice, dtype) for choice in node.args[1:]]
            node.target = aten.where.self
            node.args = (node.args[0], *choices)
        elif is_pointwise(node) or op_name(node) == "true_divide":
            for used in filter(is_tensor, node.all_input_nodes):
                node.replace_input_with(used, editor.cast(used, dtype))


def _is_inexact(node: Node) -> bool:
    return is_tensor(node) and (dtype_of(node).is_floating_point or dtype_of(node).is_complex)


def _as_tensor(editor: Editor, value: Any, dtype: torch.dtype) -> Node:
    return editor.cast(value, dtype) if isinstance(value, Node) and is_tensor(value) else editor.full([], value, dtype)
