"""What a trace in training mode keeps that one for inference drops: dropout, and where gradients stop."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.convert import Unexplained
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import (
    Operands,
    Varies,
    ancestors,
    aten,
    dtype_of,
    is_random,
    op_name,
    operand,
    shape_of,
    varies,
)
from attnrewrite.ir.program import Program

_RECOMPUTING = ("gradient_checkpointing", "activation_checkpointing")
_BELOW_ONE = 1 - 2**-24


def set_training(clone: nn.Module, shared: Collection[nn.Module] = ()) -> None:
    """Checkpointing changes no result, and the graph does its own."""
    for module in clone.modules():
        if module not in shared:
            vars(module).update({name: False for name in _RECOMPUTING if name in vars(module)}, training=True)


def checkpoints_activations(model: nn.Module) -> bool:
    return any(vars(module).get(name) is True for module in model.modules() for name in _RECOMPUTING)


def mark_dropouts(program: Program) -> None:
    """Each gets a number, or two of them on one tensor would be merged like any equal steps."""
    for number, node in enumerate(program.graph.nodes):
        if op_name(node) in ("dropout", "dropout_") and node.args[1] and node.args[2]:
            editor = Editor(program, node)
            dropped = editor.emit(ops.dropout, node.args[0], node.args[1], number)
            if op_name(node) == "dropout":
                editor.replace(dropped)
            else:
                node.target, node.args = aten.copy_.default, (node.args[0], dropped)


def drop_idle_detaches(program: Program) -> None:
    """Most stop no gradient, such as those of RoPE's tables, and the rules do not expect them."""
    for node in program.calls(aten.detach.default):
        if not dtype_of(node).is_floating_point or varies(node) in (Varies.NEVER, Varies.WITH_POSITION):
            node.replace_all_uses_with(operand(node))


def refuse_random_branch(program: Program, condition: Node) -> None:
    """LayerDrop draws a number even at a rate of 0, where no draw changes the branch."""
    for draw in filter(is_random, ancestors([condition])):
        ends = (torch.full(shape_of(draw), end) for end in (0.0, _BELOW_ONE))
        answers = (bool(Evaluator(program, program.traced_length, {draw: end})(condition)) for end in ends)
        is_threshold = op_name(draw) == "rand" and not shape_of(draw) and [*map(op_name, draw.users)] == ["lt"]
        if not is_threshold or isinstance(Operands(next(iter(draw.users))).other, Node) or len(set(answers)) > 1:
            raise Unexplained(draw, "Python branches on this random number, as LayerDrop does")


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.functional.dropout, torch.dropout):
            return args[0]
        if function is nn.functional.scaled_dot_product_attention:
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
        return function(*args, **kwargs or {})
