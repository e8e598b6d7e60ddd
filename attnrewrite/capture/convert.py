"""Copies an exported program into a flat graph of our own, bound to the model's weights."""

import operator
from collections import Counter
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.nodes import TOKENS, Varies, aten, op_name
from attnrewrite.ir.program import Program, varies_from_inputs

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size", "_guards_fn")


class Unexplained(Exception):
    """A node that stops the analysis. `routing` marks what an opaque module call could hide."""

    def __init__(self, node: Node, reason: str, routing: bool = False) -> None:
        super().__init__(reason)
        self.node, self.reason, self.routing = node, reason, routing


def length_guards(exported: ExportedProgram) -> list[sympy.Expr]:
    length = _token_input(exported).meta["val"].shape[1].node
    guards = {guard.expr for guard in length.shape_env.guards}
    return sorted((guard for guard in guards if guard.free_symbols == {length.expr}), key=str)


def _token_input(exported: ExportedProgram) -> Node:
    found: Node = exported.graph.find_nodes(op="placeholder", target=exported.graph_signature.user_inputs[0])[0]
    return found


def _module_path(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).removeprefix("model").lstrip(".") if paths else ""


def _most_repeated(exported: ExportedProgram) -> str:
    """The module with the most nodes, which is where a loop was unrolled."""
    calls = (node for node in exported.graph.nodes if node.op == "call_function")
    return Counter(map(_module_path, calls)).most_common(1)[0][0] or "the model"


class Converter:
    def __init__(self, model: nn.Module, device: torch.device, length: int) -> None:
        self.program = Program(fx.Graph(), {}, device, length)
        self.weights = dict(model.named_parameters(remove_duplicate=False))

    def convert(self, exported: ExportedProgram) -> Program:
        graph, source = self.program.graph, _token_input(exported)
        tokens = graph.placeholder("inputs_embeds" if source.meta["val"].is_floating_point() else "input_ids")
        length = source.meta["val"].shape[1]
        if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
            raise UnsupportedModel(
                f"{_most_repeated(exported)} traces for one length only, as a Python loop over the tokens does. "
                "A cache of keys and values cannot hold the state of a recurrence."
            )
        self.symbol = length.node.expr
        self._annotate(tokens, source, Varies.WITH_TOKENS)
        graph.call_function(aten.sym_size.int, (tokens, 1)).meta.update(val=TOKENS, varies=Varies.WITH_POSITION)

        inputs = []
        placeholders = exported.graph.find_nodes(op="placeholder")
        for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
            inputs.append(tokens if spec.kind is InputKind.USER_INPUT else self._attribute(exported, spec, node))
        graph.output(self._inline(exported.graph_module, inputs)[-1])
        return self.program

    def _attribute(self, exported: ExportedProgram, spec: Any, source: Node) -> Node:
        name = spec.target.removeprefix("model.")
        tensor = exported.state_dict.get(spec.target, exported.constants.get(spec.target))
        if name in self.weights and self.weights[name].is_meta:
            tensor = self.weights[name]
        self.program.attributes[name] = tensor
        node = self.program.graph.create_node("get_attr", name)
        self._annotate(node, source, Varies.WITH_WEIGHTS if spec.kind is InputKind.PARAMETER else Varies.NEVER)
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
            return self._inline(args[1], args[2:])
        if name == "wrap_with_autocast" and not args[2]:
            return self._inline(args[4], args[5:])
        if source.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        nested = any(isinstance(argument, nn.Module) for argument in args)
        node = self.program.graph.call_function(source.target, () if nested else args, kwargs)  # type: ignore[arg-type]
        self._annotate(node, source, varies_from_inputs(node))
        if nested:
            raise Unexplained(node, "it runs a subgraph under a condition, a loop or autocast", routing=True)
        return node

    def _annotate(self, node: Node, source: Node, kind: Varies) -> None:
        node.meta.update(varies=kind, module=_module_path(source))
        value = source.meta.get("val")
        node.meta["val"] = self._value(node, value)
        if isinstance(value, Tensor):
            node.meta["storage"] = StorageWeakRef(value.untyped_storage())

    def _value(self, node: Node, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._value(node, item) for item in value)
        if isinstance(value, Tensor):
            return torch.empty([self._value(node, size) for size in value.shape], dtype=value.dtype, device="meta")
        if not isinstance(value, _SYMBOLIC):
            return value
        expression = value.node.expr
        if expression.free_symbols - {self.symbol}:
            raise Unexplained(node, "its result is read on the host, or its shape depends on the data", routing=True)
        if not isinstance(value, torch.SymInt):
            return value.node.hint
        if expression == self.symbol:
            return TOKENS
        # Sizes such as 512 - max(0, 512 - length) are linear where the guards hold.
        length = self.program.traced_length
        here, before = (int(expression.xreplace({self.symbol: sympy.Integer(at)})) for at in (length, length - 1))
        return here + (here - before) * (TOKENS - length)
