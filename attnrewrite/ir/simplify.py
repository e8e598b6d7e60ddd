"""Rewrites that change no result: steps that do nothing go, equal steps merge, and default dtypes are written out."""

from typing import Any

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import aten, dtype_of, is_pointwise, is_tensor, op_name, operand, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import schema_of

_SHAPE_ONLY = (aten.reshape.default, aten.expand.default, aten.slice.Tensor, aten.repeat.default)


def simplify(program: Program) -> None:
    seen: dict[Any, Node] = {}
    for node in list(program.graph.nodes):
        if node.op not in ("call_function", "get_attr") or ops.only_writes(node):
            continue
        _merge_with_operand(program, node)
        _drop_empty_pieces(node)
        key = (node.target, _hashable(node.args), _hashable(sorted(node.kwargs.items())))
        same = _copied(node) or seen.setdefault(key, node)
        if same is not node:
            node.replace_all_uses_with(same)
    program.prune()
    program.classify()


def _merge_with_operand(program: Program, node: Node) -> None:
    if node.target not in (aten.reshape.default, aten.permute.default) or operand(node).target is not node.target:
        return
    inner: Any = operand(node).args
    if node.target is aten.permute.default:
        order: Any = node.args[1]
        node.args = (inner[0], [inner[1][axis] for axis in order])
    else:
        node.args = (inner[0], Editor(program, node).reshape_sizes(shape_of(node)))


def _drop_empty_pieces(node: Node) -> None:
    """A model with no rotated channels, say, still slices them out and joins them on."""
    if node.target is aten.cat.default:
        pieces: Any = node.args[0]
        kept = [piece for piece in pieces if 0 not in shape_of(piece)]
        if any(dtype_of(piece) == dtype_of(node) for piece in kept):
            node.update_arg(0, kept)


def _copied(node: Node) -> Node | None:
    """The operand that `node` equals, if it does nothing."""
    if node.target is aten.slice_scatter.default and 0 in shape_of(operand(node, 1)):
        return operand(node)
    if node.target is aten.slice_scatter.default and dtype_of(node) == dtype_of(operand(node, 1)):
        return operand(node, 1) if shape_of(node) == shape_of(operand(node, 1)) else None
    if node.target in _SHAPE_ONLY:
        is_identity = shape_of(node) == shape_of(operand(node))
    elif node.target is aten.permute.default:
        is_identity = node.args[1] == list(range(len(shape_of(node))))
    elif node.target in (aten.to.dtype, aten.mul.Tensor) and isinstance(node.args[0], Node):
        keeps_values = node.target is aten.to.dtype or bool(node.args[1] == 1)
        is_identity = keeps_values and dtype_of(node) == dtype_of(operand(node))
    else:
        is_identity = node.target in (aten.alias.default, aten.clone.default)
    return operand(node) if is_identity else None


def _hashable(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_hashable, argument))
    # 1, 1.0 and True are equal, but give results of different dtypes.
    return type(argument), argument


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
