"""`fuse = true`: Inductor compiles the stretches of the graph between the ops that a backend runs itself.

No stretch sees the cache, so one compilation serves every bucket. Weights are inputs, so layers with equal code share
one compilation too, and a model compiles about three small graphs however deep it is.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir.nodes import Varies, ancestors, shape_of, size_at, token_axes, value_of, varies
from attnrewrite.torch_private import assumptions_about, cpp_compiler, fake_examples, inductor_compile, trace_to_aten
from attnrewrite.tracing_lock import TRACING

# Keeps the model's own roundings in half precision, which Inductor would otherwise skip.
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "size_asserts": False, "alignment_asserts": False}
_ONE_TOKEN_OPTIONS = _OPTIONS | {"cpp.min_chunk_size": 4096}


def fused(graph: fx.Graph, kept: set[Node], device: torch.device, attributes: Mapping[str, Any]) -> fx.Graph:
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
            strides = (attributes[str(n.target)].stride() for n in inputs if n.op == "get_attr")
            key = (module.code, *((shape_of(n), value_of(n).dtype) for n in inputs), *strides)
            if key not in stretches:
                stretches[key] = Stretch(module, inputs)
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


class Compiled(NamedTuple):
    function: Callable[..., Any]
    """Takes the sizes that are symbols, and then the tensors."""
    symbols: list[int]
    """Which of the token axes' sizes are symbols. A size of 1 never is."""
    accepts: Callable[[Sequence[int]], bool]
    """Whether the code is right for these sizes of the token axes."""


class Stretch:
    """Compiled on first use: once for a single token, where overheads count, and once for any number of them.

    It goes straight to Inductor, since Dynamo's guards would cost more than the rest of a small layer's overhead.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Node]) -> None:
        self.module = module
        self.computed = [place for place, node in enumerate(inputs) if node.op != "get_attr"]
        self.moving = [(place, axis) for place in self.computed for axis in token_axes(shape_of(inputs[place]))]
        """Each token axis, after its input's place."""
        self.for_one_token = tuple(size_at(shape_of(inputs[place])[axis], 1) for place, axis in self.moving)
        self.compiled: list[Compiled] = []
        self.by_sizes: dict[tuple[int, ...], Callable[..., Any]] = {}

    def run(self, *given: Tensor) -> Any:
        inputs = list(given)
        for place in self.computed:
            inputs[place] = inputs[place].contiguous()
        sizes = tuple([inputs[place].shape[axis] for place, axis in self.moving])
        if (function := self.by_sizes.get(sizes)) is None:
            function = self.by_sizes[sizes] = self._function_for(inputs, sizes)
        return function(*inputs)

    def _function_for(self, inputs: list[Tensor], sizes: tuple[int, ...]) -> Callable[..., Any]:
        if 0 in sizes:  # No logits are wanted, so there is next to nothing to do.
            return self.module.forward
        with TRACING:
            found = next((compiled for compiled in self.compiled if compiled.accepts(sizes)), None)
            if found is None:
                self.compiled.append(found := self._compile(inputs, sizes == self.for_one_token))
        return partial(found.function, *(sizes[index] for index in found.symbols))

    def _compile(self, inputs: list[Tensor], single: bool) -> Compiled:
        with torch.inference_mode(False), torch.no_grad():
            # An axis of size 1 may have any stride and still be contiguous, so the examples get the plain ones.
            examples = [x.new_empty(x.shape) if at in self.computed else _plain(x) for at, x in enumerate(inputs)]
            fakes = fake_examples(examples, [] if single else self.moving)
            sizes = [fakes[place].shape[axis] for place, axis in self.moving]
            symbols = [index for index, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
            # Inductor's cache remembers what it assumed of a symbol only if the symbol is an input.
            arguments = [*(sizes[index] for index in symbols), *fakes]
            traced = trace_to_aten(lambda *values: self.module.forward(*values[len(symbols) :]), arguments)
            function = inductor_compile(traced, arguments, _ONE_TOKEN_OPTIONS if single else _OPTIONS)
        return Compiled(function, symbols, assumptions_about(sizes))


def _plain(weight: Tensor) -> Tensor:
    """An inference tensor cannot be traced."""
    if not weight.is_inference():
        return weight.detach()
    return torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
