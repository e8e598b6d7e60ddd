"""The portable backend's table, and the module that runs a program lowered with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from attnrewrite.backends.dense.attention import Arithmetic
from attnrewrite.backends.dense.frame import Frame
from attnrewrite.backends.dense.lowering import DenseLowerer
from attnrewrite.backends.dense.mixers import MIXERS
from attnrewrite.backends.lowering import COMMON, Lowering, Lowers, Table, as_defined, calling, refuse_the_unlisted
from attnrewrite.backends.mixers import mixer_operands, mixers_by
from attnrewrite.backends.portable import functions
from attnrewrite.backends.portable.frame import Carried
from attnrewrite.errors import UnsupportedModel
from attnrewrite.expr.expressions import Expr
from attnrewrite.expr.formula import Formula
from attnrewrite.ir import codecs, ops
from attnrewrite.ir.nodes import Operands, describe, module_of
from attnrewrite.ir.program import Program

_CPU = torch.device("cpu")
_OWN_INPUTS = ("positions", "start", "count", "keep", "step")


class _PortableArithmetic(Arithmetic):
    device = _CPU
    fp8_max = codecs.FP8_MAX

    def dtype(self, model: torch.dtype) -> torch.dtype:
        return torch.promote_types(model, torch.float32)

    def formula(self, root: Expr, dtype: torch.dtype = torch.float32) -> Formula:
        return functions.portable_formula(root, dtype)

    def quantize(self, x: Tensor, scale: Tensor) -> Tensor:
        assert isinstance(scale, Tensor)
        return codecs.quantize(x, scale)

    def quantize_counting(self, x: Tensor, scale: Tensor, clipped: Tensor | None, frame: Frame) -> Tensor:
        return self.quantize(x, scale)

    def widen(self, x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return (x.float() * scale).to(dtype)

    def fp8_matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        return a.float() @ (b.float().transpose(2, 3) if transpose_b else b.float())


def _table() -> Table:
    return {
        **{op: entry for op, entry in COMMON.items() if op not in (ops.all_reduce, ops.observe)},
        **DenseLowerer(_PortableArithmetic()).table(),
        **mixers_by(_mixer),
        ops.angles: Lowers(calling(functions.angles)),
        ops.quantize: Lowers(_quantize, "clipped"),
        ops.routed_linear: Lowers(calling(functions.routed_linear)),
        ops.packed_linear: Lowers(as_defined, "zeros bias"),
        ops.packed_routed_linear: Lowers(calling(functions.packed_routed_linear), "zeros"),
    }


def _quantize(lowering: Lowering, node: Node) -> None:
    """An export has no state beside its cache, so it does not count what is clipped."""
    lowering.call(node, codecs.quantize, Operands(node).x, Operands(node).scale)


def _mixer(lowering: Lowering, node: Node) -> None:
    lowering.call(node, partial(_mix, MIXERS[node.target]), lowering.step, *mixer_operands(node))


def _mix(mixer: Callable[..., tuple[Tensor, Tensor]], frame: Frame, state: Carried, *operands: Any) -> Tensor:
    out, state.present = mixer(frame, state.past, *operands)
    return out


class Portable(nn.Module):
    """The lowered graph. It runs on the CPU wherever the model is, so that a trace of it loads on any machine."""

    def __init__(self, program: Program, own_lowerings: Table | None = None) -> None:
        """`own_lowerings` are those of a file format that has better ops than the standard ones."""
        super().__init__()
        refuse_the_unportable(program)
        lowered = Lowering(program).apply({**_table(), **(own_lowerings or {})}, "portable").program
        for node in lowered.graph.find_nodes(op="get_attr"):
            if not node.users:
                lowered.graph.erase_node(node)
        self.nodes = tuple(lowered.graph.nodes)
        _, *others = lowered.graph.find_nodes(op="placeholder")
        self.carried_names = [node.name for node in others if node.target not in _OWN_INPUTS]
        first_names: dict[Any, str] = {}
        for node in lowered.graph.find_nodes(op="get_attr"):
            weight = lowered.attributes[node.target]
            # Tied weights have two names, and are stored under the first.
            identity = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
            node.target = first_names.setdefault(identity, node.name)
            if node.target == node.name:
                self.register_buffer(node.name, weight.detach().cpu().contiguous())

    def forward(self, tokens: Tensor, positions: Tensor, keep: Tensor, frame: Frame, carried: Sequence[Carried]) -> Any:
        """The logits. `carried` has the stores' tensors and then the states, and each gets its `present`."""
        inputs = {"positions": positions, "keep": keep, "step": frame}
        values: dict[str, Any] = {self.nodes[0].name: tokens, **dict(zip(self.carried_names, carried, strict=True))}

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Node):
                return values[argument.name]
            return _CPU if isinstance(argument, torch.device) else argument

        for node in self.nodes:
            target: Any = node.target
            if node.op == "placeholder" and target in inputs:
                values[node.name] = inputs[target]
            elif node.op == "get_attr":
                values[node.name] = getattr(self, target)
            elif node.op == "call_function":
                args, kwargs = map_aggregate((node.args, node.kwargs), resolve)
                values[node.name] = target(*args, **kwargs)
        return resolve(self.nodes[-1].args[0])


def refuse_the_unportable(program: Program) -> None:
    """Raises for whatever is neither a standard op nor in the table."""
    for node in program.graph.nodes:
        if node.op == "call_module":
            raise UnsupportedModel(
                f"{module_of(node) or node.target} runs as Python code, which an export cannot hold. "
                "If it is quantised, load it wide and use [weights]; otherwise add a rule that explains it."
            )
        if getattr(node.target, "namespace", "aten") not in ("aten", ops.NAMESPACE):
            raise UnsupportedModel(f"{describe(node)} is not a standard op. Add a rule that replaces it.")
    refuse_the_unlisted(program, _table(), "portable")
