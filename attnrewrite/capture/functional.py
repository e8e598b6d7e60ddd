"""Rewrites in-place ops as pure ones. torch's own functionalization takes longer than the rest of `compile`."""

from typing import Any

from torch.fx import Node, map_arg

from attnrewrite.capture.convert import Unexplained, share_memory
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import aten, dtype_of, is_activation, op_name, operand, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import overload_name, schema_of


def remove_mutations(program: Program) -> None:
    if any(map(_mutates, program.graph.nodes)):
        _Rewriter(program).run()
    for node in program.graph.nodes:  # In a pure graph it no longer matters which tensors share memory.
        node.meta.pop("storage", None)


def _mutates(node: Node) -> bool:
    schema = schema_of(node.target)
    return schema is not None and bool(schema.is_mutable) and node.target not in ops.MIXERS  # They have no state yet.


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.viewed: dict[Node, Node] = {}
        """The tensor whose memory each view shares."""
        self.latest: dict[Node, Node] = {}
        """What each tensor holds at the point reached."""

    def run(self) -> None:
        for node in list(self.program.graph.nodes):
            editor = Editor(self.program, node)
            first = node.args[0] if node.args else None
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda used: self._read(used, editor))  # noqa: B023
            if isinstance(first, Node) and share_memory(node, first):
                self.viewed[node] = first
            if _mutates(node):
                value = self._pure(node, editor)
                self._write(self.viewed[node], value, editor)
                node.target, node.args, node.kwargs = aten.alias.default, (value,), {}

    def _read(self, node: Node, editor: Editor) -> Node:
        current = self.latest.get(node, node)
        if node in self.viewed and (source := self._read(self.viewed[node], editor)) is not current.args[0]:
            current = editor.emit_known(value_of(node), node.target, source, *node.args[1:], **node.kwargs)
            self.latest[node] = current
        return current

    def _pure(self, node: Node, editor: Editor) -> Node:
        name = op_name(node)
        packet = getattr(aten, name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_"), None)
        op = getattr(packet, overload_name(node.target), None)
        if node not in self.viewed or op is None or schema_of(op).is_mutable:
            raise Unexplained(node, "it writes in place, and has no pure form", routing=True)
        if name == "copy_" and isinstance(node.args[1], Node):
            return editor.expand(editor.cast(operand(node, 1), dtype_of(node)), shape_of(node))
        return editor.cast(editor.emit(op, *node.args, **node.kwargs), dtype_of(node))

    def _write(self, node: Node, value: Node, editor: Editor) -> None:
        if node not in self.viewed:
            if node.op != "call_function" and is_activation(value):
                raise Unexplained(editor.anchor, f"it keeps state between calls in {node.target}")
            self.latest[node] = value
            return
        parent, details = self.viewed[node], node.args[1:]
        if node.target is aten.permute.default:
            order: Any = details[0]
            value = editor.permute(value, [order.index(axis) for axis in range(len(order))])
        elif node.target in (aten.reshape.default, aten.alias.default, aten.detach.default):
            value = editor.reshape(value, shape_of(parent))
        elif node.target in (aten.slice.Tensor, aten.select.int):
            scatter = getattr(aten, f"{op_name(node)}_scatter").default
            value = editor.emit_known(value_of(parent), scatter, self._read(parent, editor), value, *details)
        else:
            raise Unexplained(editor.anchor, f"it writes in place through {op_name(node)}", routing=True)
        self._write(parent, value, editor)
