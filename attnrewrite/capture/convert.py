"""Copies an exported program into a flat graph of our own, bound to the model's weights."""

import operator
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from attnrewrite.capture.guards import (
    Assumption,
    length_guards,
    module_path,
    one_length_only,
    shown,
    slope_near,
    value_at,
)
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, Varies, aten, describe, grows, is_tensor, op_name, value_of
from attnrewrite.ir.program import Program, varies_from_inputs
from attnrewrite.support.torch_private import formula_of, traced_value

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MAY_RETURN_SELF = ("to", "contiguous", "type_as")
_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size", "_guards_fn")


class Unexplained(Exception):
    """A node that stops the analysis. `routing` marks what an opaque module call could hide."""

    def __init__(self, node: Node, reason: str, routing: bool = False) -> None:
        super().__init__(reason)
        self.node, self.reason, self.routing = node, reason, routing


def share_memory(a: Node, b: Node) -> bool:
    return "storage" in a.meta and "storage" in b.meta and a.meta["storage"] == b.meta["storage"]


class Converter:
    def __init__(self, model: nn.Module, program: Program) -> None:
        """Fills `program`, which starts empty."""
        self.program = program
        self.weights = dict(model.named_parameters(remove_duplicate=False))
        self.assumptions: dict[Any, Assumption] = {}
        """The trace holds for the lengths that meet these."""
        self.formulas: dict[Node, Any] = {}
        self._slope = cache(partial(slope_near, length=program.traced_length))

    def convert(self, exported: ExportedProgram, taps: Sequence[str] = ()) -> Program:
        """`taps` names the results that come before the logits."""

        graph = self.program.graph
        source = exported.graph.find_nodes(op="placeholder", target=exported.graph_signature.user_inputs[0])[0]
        tokens = graph.placeholder("inputs_embeds" if source.meta["val"].is_floating_point() else "input_ids")
        length = source.meta["val"].shape[1]
        if not isinstance(length, torch.SymInt) or formula_of(length).is_number:
            raise one_length_only(source, self.program.traced_length)
        self.symbol = formula_of(length)
        self.assumptions = {guard.formula: guard for guard in length_guards(length)}
        self._annotate(tokens, source, Varies.WITH_TOKENS)
        graph.call_function(aten.sym_size.int, (tokens, 1)).meta.update(val=TOKENS, varies=Varies.WITH_POSITION)

        inputs = []
        placeholders = exported.graph.find_nodes(op="placeholder")
        for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
            inputs.append(tokens if spec.kind is InputKind.USER_INPUT else self._attribute(exported, spec, node))
        *others, logits = self._inline(exported.graph_module, inputs)
        output = graph.output(logits)
        for name, node in zip(taps, others[len(others) - len(taps) :], strict=True):
            Editor(self.program, output).emit(ops.tap, node, name)

        self._straighten_numbers()
        return self.program

    def _attribute(self, exported: ExportedProgram, spec: Any, source: Node) -> Node:
        name = spec.target.removeprefix("model.")
        tensor = exported.state_dict.get(spec.target, exported.constants.get(spec.target))
        if name in self.weights and self.weights[name].is_meta:
            tensor = self.weights[name]
        elif spec.kind is InputKind.CONSTANT_TENSOR:  # A weight that was reached through a closure comes as one.
            plain = (item for item in self.weights.items() if type(item[1]) is nn.Parameter)
            alike = (item for item in plain if (item[1].device, item[1].dtype) == (tensor.device, tensor.dtype))
            name, tensor = next((item for item in alike if item[1].is_set_to(tensor)), (name, tensor))
        if tensor.dim() and not tensor.is_meta:
            tensor = tensor.to(self.program.device)  # The graph has no moves between devices.
        self.program.attributes[name] = tensor
        node = self.program.graph.create_node("get_attr", name)
        self._annotate(node, source, Varies.WITH_WEIGHTS if isinstance(tensor, nn.Parameter) else Varies.NEVER)
        return node

    def _inline(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        copies: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                copies[node] = getattr(module, node.target)
            elif node.op == "call_function" and op_name(node) not in _CHECKS:
                copies[node] = self._copy(node, *map_arg((node.args, node.kwargs), copies.__getitem__))
        return map_arg(module.graph.output_node().args[0], copies.__getitem__)

    def _copy(self, source: Node, args: Any, kwargs: Any) -> Any:
        name = op_name(source)
        if name == "wrap_with_set_grad_enabled":
            results = self._inline(args[1], args[2:])
            return results if args[0] else map_arg(results, partial(self._detached, args[2:]))

        if name == "wrap_with_autocast" and not args[2]:
            return self._inline(args[4], args[5:])
        if "vmap" in name or name.endswith("_batch_dim"):
            node = self.program.graph.call_function(source.target)  # type: ignore[arg-type]
            node.meta["module"] = module_path(source)
            raise Unexplained(node, "it runs under torch.vmap, as a mask function of the model's own does")
        if source.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        nested = any(isinstance(argument, nn.Module) for argument in args)
        node = self.program.graph.call_function(source.target, () if nested else args, kwargs)  # type: ignore[arg-type]
        self._annotate(node, source, varies_from_inputs(node))
        if nested:
            raise Unexplained(node, "it runs a subgraph under a condition, a loop or autocast", routing=True)
        return node

    def _detached(self, inputs: Sequence[Any], node: Node) -> Node:
        """A cast that changes nothing returns its very operand, which keeps its gradient even under no_grad."""
        source: Any = node
        while source not in inputs and op_name(source) in _MAY_RETURN_SELF and share_memory(source, source.args[0]):
            source = source.args[0]
        if not is_tensor(node) or source in inputs:
            return node
        detached = self.program.graph.call_function(aten.detach.default, (node,))
        detached.meta.update(node.meta)
        return detached

    def _annotate(self, node: Node, source: Node, kind: Varies) -> None:
        node.meta.update(varies=kind, module=module_path(source))
        value = source.meta.get("val")
        node.meta["val"] = self._value(node, value)
        if isinstance(value, _SYMBOLIC):
            self.formulas[node] = formula_of(value)
        if isinstance(value, Tensor):
            node.meta["storage"] = StorageWeakRef(value.untyped_storage())

    def _value(self, node: Node, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._value(node, item) for item in value)
        if isinstance(value, Tensor):
            return torch.empty([self._size(node, size) for size in value.shape], dtype=value.dtype, device="meta")
        if not isinstance(value, _SYMBOLIC):
            return value
        expression = formula_of(value)
        if expression.free_symbols - {self.symbol}:
            raise Unexplained(node, "its result is read on the host, or its shape depends on the data", routing=True)
        if not isinstance(value, torch.SymInt):
            return traced_value(value)
        traced = self.program.traced_length  # A size may come with no example value of its own.
        return int(value_at(expression, traced)) + (self._slope(expression) or 0) * (TOKENS - traced)

    def _size(self, node: Node, size: int | torch.SymInt) -> int:
        found: int = self._value(node, size)
        if isinstance(size, torch.SymInt):
            slope = self._slope(formula_of(size))
            if slope is None or (slope and not grows(found)):
                reason = f"it has an axis of {shown(formula_of(size))}, which is not a count of entries for each token"
                raise Unexplained(node, reason, routing=True)
            self._assume_straight(formula_of(size), slope, f"the shape of {describe(node)}")
        return found

    def _assume_straight(self, formula: Any, slope: int, what: str) -> bool:
        """Whether there was anything to assume: `min(length, 512)` is straight only so far, and `2 * length` always."""
        rest = formula - slope * self.symbol if slope else formula
        if rest.free_symbols:
            self.assumptions.setdefault(rest, Assumption(rest, f"{what} ({shown(formula)})"))
        return bool(rest.free_symbols)

    def _straighten_numbers(self) -> None:
        """Write a number such as `max(80, length // 2)` as the constant or straight line that it is hereabouts."""
        for node, formula in self.formulas.items():
            users = [user for user in node.users if user not in self.formulas]
            if not users or (slope := self._slope(formula)) is None:
                continue
            if self._assume_straight(formula, slope, f"a number for {describe(users[0])}") or not slope:
                editor, value = Editor(self.program, node), value_of(node)
                straight = editor.linear_in_length(slope, value - slope * TOKENS) if slope else value
                for user in users:
                    user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: straight if x is node else x)  # noqa: B023
