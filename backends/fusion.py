"""`fuse = true`: Inductor compiles the stretches of the graph between the ops that a backend runs itself.

No stretch sees the cache, so one compilation serves every bucket. Weights are inputs, so layers with equal code share
one compilation too, and a model compiles about three small graphs however deep it is.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir.nodes import TOKENS, Varies, ancestors, aten, is_tensor, shape_of, token_axes, value_of, varies
from attnrewrite.ir.reference import at_least_float
from attnrewrite.torch_private import cpp_compiler, inductor_compile, mark_dynamic, trace_to_aten
from attnrewrite.tracing_lock import TRACING

# Keeps the model's own roundings in half precision, which Inductor would otherwise skip.
_OPTIONS = {"emulate_precision_casts": True}
_ONE_ROW_OPTIONS = _OPTIONS | {"size_asserts": False, "cpp.min_chunk_size": 4096}


def fused(graph: fx.Graph, kept: set[Node], device: torch.device) -> fx.Graph:
    """An equivalent graph that calls compiled stretches. The nodes in `kept` stay as they are."""
    if device.type == "cpu":
        _check_compiler()
    rounds, compiled, eager = _schedule(graph, kept)
    result, copies = fx.Graph(), dict[Node, Node]()
    stretches: dict[Any, Stretch] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = result.node_copy(node, copy_of)
        return copies[node]

    for node in graph.find_nodes(op="placeholder"):
        copy_of(node)
    for index in range(rounds):
        if members := compiled[index]:
            module, inputs, outputs = _extract(members, kept)
            key = (module.code, *((shape_of(n), value_of(n).dtype) for n in inputs if is_tensor(n)))
            if key not in stretches:
                stretches[key] = Stretch(module, inputs, device)
            call = result.call_function(stretches[key].run, tuple(map(copy_of, inputs)))
            copies.update((node, result.call_function(operator.getitem, (call, at))) for at, node in enumerate(outputs))
        for node in eager[index]:
            copy_of(node)
    copy_of(graph.output_node())
    return result


def _check_compiler() -> None:
    try:
        cpp_compiler()
    except RuntimeError:
        raise BackendUnavailable("fuse = true needs a C++ compiler on a CPU. Install g++, or remove the key.") from None


def _is_repeated(node: Node, kept: set[Node]) -> bool:
    """Sizes, and what is made from weights alone, are worked out again by each stretch that needs them."""
    if node.op != "call_function" or node in kept:
        return False
    return varies(node) <= Varies.WITH_WEIGHTS or isinstance(value_of(node), int | float)


def _schedule(graph: fx.Graph, kept: set[Node]) -> tuple[int, dict[int, list[Node]], dict[int, list[Node]]]:
    """Rounds of one compiled stretch followed by eager nodes. Each node runs as early as it can."""
    compiled, eager = defaultdict(list), defaultdict(list)
    ready: dict[Node, int] = {}
    """The first round whose stretch can use the node."""
    latest, outside = 0, set[Node]()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_module") or _is_repeated(node, kept):
            continue
        used = [other for other in node.all_input_nodes if other in ready]
        unpacks = node.target is operator.getitem and node.args[0] in outside
        if node in kept or node.op == "call_module" or unpacks:
            # These keep their order, since an append must come before the attention that reads its store.
            latest = max([latest, *(ready[other] - (other in outside) for other in used)])
            eager[latest].append(node)
            outside.add(node)
            ready[node] = latest + 1
        else:
            ready[node] = max((ready[other] for other in used), default=0)
            compiled[ready[node]].append(node)
    return max(ready.values()) + 1, compiled, eager


def _extract(members: list[Node], kept: set[Node]) -> tuple[fx.GraphModule, list[Node], list[Node]]:
    inside = set(members)
    outputs = [node for node in members if not inside.issuperset(node.users)]
    inside |= ancestors(
        (used for node in members for used in node.all_input_nodes), stop=lambda n: not _is_repeated(n, kept)
    )
    nodes = sorted(inside)
    inputs = list(dict.fromkeys(used for node in nodes for used in node.all_input_nodes if used not in inside))
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.call_function(
            node.target,  # type: ignore[arg-type]
            *fx.map_arg((node.args, node.kwargs), copies.__getitem__),
        )
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule({}, graph), inputs, outputs


class Stretch:
    """Compiled on first use: once for a single token, where overheads count, and once for any number of them."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Node], device: torch.device) -> None:
        self.module, self.device = module, device
        axes = ((place, token_axes(shape_of(node))) for place, node in enumerate(inputs) if is_tensor(node))
        self.moving = [(place, found[0], shape_of(inputs[place])[found[0]] // TOKENS) for place, found in axes if found]
        """Each input with a token axis: its place, that axis, and its size for one token."""
        self.for_one: Callable[..., Any] | None = None
        self.for_any = torch.compile(module.forward, fullgraph=True, dynamic=False, options=_OPTIONS)  # type: ignore[arg-type]

    def run(self, *given: Any) -> Any:
        inputs, single = list(given), True
        for place, axis, size in self.moving:
            inputs[place] = inputs[place].contiguous()
            single = single and inputs[place].shape[axis] == size
        if not single:
            return self._run_any(inputs)
        if self.for_one is None:
            with TRACING:
                self.for_one = self.for_one or self._compile_for_one(inputs)
        return self.for_one(*inputs)

    def _run_any(self, inputs: list[Any]) -> Any:
        # Dynamo would compile again for a tensor that differs only in being a view or an inference tensor.
        with torch.inference_mode(False), torch.no_grad():
            for place, axis, _ in self.moving:
                inputs[place] = inputs[place].clone(memory_format=torch.contiguous_format)
                mark_dynamic(inputs[place], axis)
            # Any call may compile, and Dynamo refuses to run even compiled code while another thread traces.
            with TRACING:
                return self.for_any(*inputs)

    def _compile_for_one(self, inputs: list[Tensor]) -> Callable[..., Any]:
        """Without Dynamo, whose guards would cost more than the rest of a small layer's overhead."""
        rewrites = {aten.linear.default: _as_reduction} if self.device.type == "cpu" else {}

        class Rewriter(fx.Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                return rewrites.get(target, target)(*args, **kwargs)

        with torch.inference_mode(False), torch.no_grad():
            examples: list[Any] = [x.clone() if x.is_inference() else x.detach() for x in inputs]
            traced = trace_to_aten(lambda *values: Rewriter(self.module).run(*values), examples)
            return inductor_compile(traced, examples, _ONE_ROW_OPTIONS)


def _as_reduction(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A BLAS call for one row reaches half of the memory's bandwidth, and Inductor's loop nearly all of it."""
    if x.numel() > x.shape[-1] or weight.stride(-1) != 1:
        return torch.nn.functional.linear(x, weight, bias)
    product = (at_least_float(x).unsqueeze(-2) * at_least_float(weight)).sum(-1)
    return (product if bias is None else product + bias).to(x.dtype)
