"""Gives each view, cast and factory one spelling, and every token its logits, so that rules need to know one form."""

import operator
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.evaluate import Evaluator, random_like
from attnrewrite.ir.nodes import (
    TOKENS,
    ancestors,
    arguments,
    aten,
    descendants,
    dtype_of,
    grows,
    is_tensor,
    op_name,
    operand,
    shape_of,
    size_at,
    token_axes_of,
    value_of,
)
from attnrewrite.ir.program import Program

_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_PERMUTES = {"permute", "transpose", "swapaxes", "swapdims", "t", "numpy_T", "mT", "movedim"}
_COPIES = {"alias", "contiguous", "clone", "lift_fresh_copy"}
_DETACHES = {"detach", "detach_"}
_CASTS = {"to", "_to_copy", "type_as"}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_SYNONYMS = {
    aten.concat.default: aten.cat.default,
    aten.concatenate.default: aten.cat.default,
    aten.multiply.Tensor: aten.mul.Tensor,
    aten.true_divide.Tensor: aten.div.Tensor,
    aten.bmm.default: aten.matmul.default,
    aten.mm.default: aten.matmul.default,
}


def canonicalize(program: Program, training: bool = False) -> None:
    for node in list(program.graph.nodes):
        if node.op != "call_function" or node is program.length:
            continue
        editor = Editor(program, node)
        if op_name(node) == "sym_size" and grows(value_of(node)):
            size = editor.size(value_of(node))
            assert isinstance(size, Node)
            editor.replace(size)
        elif op_name(node) in _DETACHES:
            node.target = aten.detach.default if training else aten.alias.default
        elif is_tensor(node) and (spelling := _spelling(node, editor)):
            node.target, node.args, node.kwargs = spelling[0], spelling[1:], {}
        elif is_tensor(node) and (fill := _fill(node)) is not None:
            node.target, node.args = aten.full.default, (editor.sizes(shape_of(node)), fill)
            node.kwargs = {"dtype": dtype_of(node), "device": program.device}
        else:
            if is_tensor(node) and "device" in node.kwargs:
                node.update_kwarg("device", program.device)  # The graph has no moves between devices.
            node.target = _SYNONYMS.get(node.target, node.target)


def _spelling(node: Node, editor: Editor) -> tuple[Any, ...] | None:
    name = op_name(node)
    if node.target is operator.getitem:
        return _piece(node, editor)
    if name in _RESHAPES and dtype_of(node) == dtype_of(operand(node)):
        return aten.reshape.default, node.args[0], editor.reshape_sizes(shape_of(node))
    if name in _PERMUTES:
        return aten.permute.default, node.args[0], _order(node)
    if name in ("expand", "expand_as", "broadcast_to"):
        before = (0,) * len(shape_of(node)) + shape_of(operand(node))
        pairs = zip(before[len(before) - len(shape_of(node)) :], shape_of(node), strict=True)
        return aten.expand.default, node.args[0], [-1 if old == new else editor.size(new) for old, new in pairs]
    if name in _CASTS and dtype_of(node) != dtype_of(operand(node)):
        return aten.to.dtype, node.args[0], dtype_of(node)
    if name in _CASTS | _COPIES or (name.rstrip("_") == "dropout" and not (node.args[1] and node.args[2])):
        return aten.alias.default, node.args[0]
    return None


def _order(node: Node) -> list[int]:
    """Where a permuting op sends the axes, read from what it does to a tensor whose sizes tell them apart."""
    probe = value_of(node).new_empty([axis + 2 for axis in range(len(shape_of(node)))])
    return [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]


def _piece(node: Node, editor: Editor) -> tuple[Any, ...] | None:
    """One result of a split, as a slice."""
    split, index = operand(node), node.args[1]
    if op_name(split) not in ("split", "split_with_sizes", "chunk", "tensor_split", "unbind"):
        return None
    assert isinstance(index, int)
    axis = arguments(split)["dim"]
    if op_name(split) == "unbind":
        return aten.select.int, split.args[0], axis, index
    first = sum(piece.shape[axis] for piece in value_of(split)[:index])
    return aten.slice.Tensor, split.args[0], axis, *editor.sizes([first, first + shape_of(node)[axis]])


def _fill(node: Node) -> Any:
    """The value of a tensor that takes only its shape from the graph, such as ones_like."""
    name = op_name(node).removeprefix("new_").removesuffix("_like")
    if name not in _FILLS:
        return None
    return arguments(node)["fill_value"] if name == "full" else _FILLS[name]


def restore_all_logits(program: Program) -> None:
    if shape_of(program.logits)[:2] == (1, TOKENS):
        return
    if grows(tokens := shape_of(program.logits)[1]) and size_at(tokens, 0) > 0:
        raise UnsupportedModel(
            f"the model adds {size_at(tokens, 0)} virtual tokens to its input, as a tuned prompt does, and a cache has "
            "no place for them. Compile the base model, and give it the prompt's embeddings first as inputs_embeds."
        )
    head = ancestors([program.logits], stop=lambda node: bool(token_axes_of(node)))
    picks = [node for node in head if set(node.all_input_nodes) - head]
    if len(picks) == 1:
        pick, hidden = picks[0], operand(picks[0])
        probe = random_like(value_of(hidden), program.traced_length)
        if torch.equal(Evaluator(program, program.traced_length, {hidden: probe})(pick), probe[:, -1:]):
            after = descendants(pick.users) & head
            pick.replace_all_uses_with(hidden)
            for node in sorted(after):
                editor = Editor(program, node)
                editor.replace(editor.emit(node.target, *node.args, **node.kwargs))
            program.prune()
    if shape_of(program.logits)[:2] != (1, TOKENS):
        raise UnsupportedModel("the model returns logits neither for every token nor for just the last")
