"""Removes steps that do nothing, and merges steps that compute the same thing."""

from typing import Any

from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import aten, dtype_of, operand, shape_of
from attnrewrite.ir.program import Program

_SHAPE_ONLY = (aten.reshape.default, aten.expand.default, aten.slice.Tensor, aten.repeat.default)


def simplify(program: Program) -> None:
    seen: dict[Any, Node] = {}
    for node in list(program.graph.nodes):
        if node.op not in ("call_function", "get_attr") or ops.only_writes(node):
            continue
        _merge_with_operand(program, node)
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


def _copied(node: Node) -> Node | None:
    """The operand that `node` equals, if it does nothing."""
    if node.target is aten.slice_scatter.default and dtype_of(node) == dtype_of(operand(node, 1)):
        return operand(node, 1) if shape_of(node) == shape_of(operand(node, 1)) else None
    return operand(node) if _is_identity(node) else None


def _is_identity(node: Node) -> bool:
    if node.target in _SHAPE_ONLY:
        return shape_of(node) == shape_of(operand(node))
    if node.target is aten.permute.default:
        return node.args[1] == list(range(len(shape_of(node))))
    if node.target in (aten.to.dtype, aten.mul.Tensor) and isinstance(node.args[0], Node):
        keeps_values = node.target is aten.to.dtype or bool(node.args[1] == 1)
        return keeps_values and dtype_of(node) == dtype_of(operand(node))
    return node.target in (aten.alias.default, aten.clone.default)


def _hashable(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_hashable, argument))
    # 1, 1.0 and True are equal, but give results of different dtypes.
    return type(argument), argument
