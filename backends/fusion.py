"""Under `fuse`, Inductor compiles the regions of the graph between the ops that a backend runs itself.

No region sees the cache, so one compilation serves every bucket. Weights are inputs, so layers with equal code share
one compilation too, and a model compiles about three small graphs however deep it is.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from attnrewrite.backends.inductor import CompiledRegion
from attnrewrite.ir.nodes import Varies, ancestors, value_of, varies

Compile = Callable[[fx.GraphModule, list[Node]], Callable[..., Any]]
"""From a part of a graph, and the nodes that are its inputs, to a function that computes it."""


def fused(graph: fx.Graph, kept: set[Node], attributes: Mapping[str, Any]) -> fx.Graph:
    """An equivalent graph that calls compiled regions. The nodes in `kept` stay as they are."""
    return in_parts(graph, kept, attributes, lambda module, inputs: CompiledRegion(module, inputs).run)


def in_parts(
    graph: fx.Graph, kept: set[Node], attributes: Mapping[str, Any], compile: Compile, compiles_kept: bool = False
) -> fx.Graph:
    """The nodes in `kept` cut the graph into regions. With `compiles_kept`, each run of those is a part too."""
    rounds, compiled, eager = _schedule(graph, kept)
    result, copies = fx.Graph(), dict[Node, Node]()
    parts: dict[Any, Callable[..., Any]] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = result.node_copy(node, copy_of)
        return copies[node]

    def call(members: list[Node]) -> None:
        module, inputs, outputs = _extract(members, kept)
        values = (node.meta.get("val") for node in inputs)
        layouts = ((x.shape, x.dtype) if isinstance(x, Tensor) else None for x in values)
        strides = (attributes[str(n.target)].stride() for n in inputs if n.op == "get_attr")
        key = (module.code, *(node.target for node in module.graph.nodes), *layouts, *strides)
        if key not in parts:
            parts[key] = compile(module, inputs)
        results = result.call_function(parts[key], tuple(map(copy_of, inputs)))
        copies.update((node, result.call_function(operator.getitem, (results, at))) for at, node in enumerate(outputs))

    for node in graph.find_nodes(op="placeholder"):
        copy_of(node)
    for index in range(rounds):
        if compiled[index]:
            call(compiled[index])
        for is_part, run in groupby(eager[index], lambda node: compiles_kept and node.op == "call_function"):
            if is_part:
                call(list(run))
            for node in () if is_part else run:
                copy_of(node)
    copy_of(graph.output_node())
    return result


def _is_repeated(node: Node, kept: set[Node]) -> bool:
    """Sizes, and what is made from weights alone, are worked out again by each region that needs them."""
    if node.op != "call_function" or node in kept:
        return False
    return varies(node) <= Varies.WITH_WEIGHTS or isinstance(value_of(node), int | float)


def _schedule(graph: fx.Graph, kept: set[Node]) -> tuple[int, dict[int, list[Node]], dict[int, list[Node]]]:
    """Rounds of one compiled region followed by eager nodes. Each node runs as early as it can."""
    compiled, eager = defaultdict(list), defaultdict(list)
    ready: dict[Node, int] = {}
    """The first round whose region can use the node."""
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
            # Run early, the choice of logits would make the region before it unlike all other layers'.
            reads_keep = any(other.op == "placeholder" and other.target == "keep" for other in node.all_input_nodes)
            ready[node] = max([latest + 1 if reads_keep else 0, *(ready[other] for other in used)])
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
