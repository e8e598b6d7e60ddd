"""Swaps a backend's functions in for our ops, and makes the graph cheap to run from Python."""

from collections.abc import Callable, Collection, Mapping
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor, fx
from torch.fx import Node, map_arg

from attnrewrite.backends.base import Backend, Executable, Step
from attnrewrite.backends.fusion import Compile, fused, in_parts
from attnrewrite.backends.observe import RaggedObserve
from attnrewrite.backends.padded import Padded
from attnrewrite.backends.table import Lowers, refuse_the_unlisted
from attnrewrite.backends.toolchain import BuildFailed, obstacle
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.nodes import Operands, Varies, aten
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import pin_dtypes
from attnrewrite.ir.specs import StoreSpec

_BOUND: dict[Any, Any] = {
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
    aten.mean.dim: torch.mean,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.rsqrt.default: torch.rsqrt,
}
"""The commonest ops, through bindings that cost half as much to call."""


class Lowering:
    """A copy of a planned program whose inputs `start` and `count` give way to one `step`."""

    def __init__(self, program: Program, fuse: bool = False) -> None:
        if fuse and program.device.type == "cpu" and (reason := obstacle()):
            raise BuildFailed(reason)
        self.program = program.copy()
        self.fuse = fuse
        self.from_python: set[Node] = set()
        """The nodes that stay out of compiled regions."""
        pin_dtypes(self.program)
        appends = map(Operands, self.program.calls(ops.append))
        self.store_specs = {store: StoreSpec.loads(append.spec) for append in appends for store in append.stores}
        """For each store, the key of its table in a step."""
        self.codecs: dict[Node, Codec] = {}
        """That of each attention which reads it natively."""
        graph = self.program.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            self.step = graph.placeholder("step")
        self.step.meta["varies"] = Varies.WITH_TOKENS

    def call(self, node: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Make `node` a call of `function`, which then runs from Python even in a fused graph."""
        self.inline(node, function, *args, **kwargs)
        self.from_python.add(node)

    def inline(self, node: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Make `node` a call of `function`, which may be compiled with the nodes around it."""
        node.target, node.args, node.kwargs = _named(function), args, kwargs

    def apply(self, table: "Table", backend: str) -> Self:
        """Lower each op that the table lists. It must list all of ours, and may list others."""
        refuse_the_unlisted(self.program, table, backend)
        if ops.attention in table:
            self.read_natively(table[ops.attention].native_codecs)
        for node in list(self.program.graph.nodes):
            if node.target in table:
                table[node.target].lower(self, node)
        return self

    def read_natively(self, codecs: Collection[type[Codec]]) -> None:
        """Under these codecs, an attention takes the two parts of its keys as `k` and `k_scale`, and so for values."""
        for node, side in product(self.program.attentions(), "kv"):
            vectors = getattr(Operands(node), side)
            codec, parts = ops.stored(vectors)
            if codec is not None and type(codec) in codecs:
                self.codecs[node] = codec
                setattr(Operands(node), side, parts[0])
                node.update_kwarg(f"{side}_scale", parts[1])
                if not vectors.users:
                    self.program.graph.erase_node(vectors)

    def finish(self, compile_parts: Compile | None = None) -> Executable:
        """`compile_parts` is for a backend that compiles all of the graph, one part at a time."""
        program, graph = self.program, fx.Graph()
        tokens, *others = program.graph.find_nodes(op="placeholder")
        first = [tokens, program.input("positions"), program.input("keep"), self.step]
        stores = [node for node in others if node not in first and node.target not in ("start", "count")]
        copies = {node: graph.node_copy(node) for node in first + stores}
        needed = _needed(program.graph)
        eager: set[Node] = set()
        for index, name in enumerate(("start", "count")):
            if (extent := program.input(name)) in needed:
                copies[extent] = graph.call_function(_extent, (copies[self.step], index))
                eager.add(copies[extent])
        attributes = {}
        for node in program.graph.nodes:
            if node.op == "placeholder" or node not in needed:
                continue
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op in ("get_attr", "call_module"):
                # Flat names: looking a weight up through six nested modules costs as much as a small op.
                attributes[copy.name], copy.target = program.attributes[node.target], copy.name
            if node in self.from_python or ops.only_writes(node):
                eager.add(copy)
            copy.target = _BOUND.get(copy.target, copy.target)
        if compile_parts:
            graph = in_parts(graph, eager, attributes, compile_parts, compiles_kept=True)
        elif self.fuse:
            graph = fused(graph, eager, attributes)
        module = fx.GraphModule(attributes, graph, "Lowered")
        module.__dict__.update({name: value for name, value in attributes.items() if isinstance(value, Tensor)})
        return module.forward


Table = Mapping[Any, Lowers[Lowering]]


def as_defined(lowering: Lowering, node: Node) -> None:
    """For an op whose definition is as good as eager torch gets, and can be fused. This skips the dispatcher."""
    node.target = ops.TRAITS[node.target].definition


def from_python(lowering: Lowering, node: Node) -> None:
    """The op runs as it is defined, and is never fused."""
    lowering.from_python.add(node)


def later(lowering: Lowering, node: Node) -> None:
    """For an op that the backend lowers after its table, together with others."""


def _coding(lowering: Lowering, node: Node) -> None:
    """A user's codec is never fused, since compiled code is kept under a key that does not cover its source."""
    (as_defined if ops.codec_of(node).is_built_in else from_python)(lowering, node)


def _observe(lowering: Lowering, node: Node) -> None:
    given = Operands(node)
    observe = RaggedObserve(given.spec, lowering.store_specs[given.keys])
    lowering.call(
        node, observe, given.largest, given.chunks, given.keys, lowering.step, given.sink_query, given.sink_logits
    )


COMMON: Table = {
    ops.rope: Lowers(as_defined),
    ops.angles: Lowers(as_defined),
    ops.expand_heads: Lowers(as_defined),
    ops.absmax_scale: Lowers(as_defined),
    ops.quantize: Lowers(as_defined, "clipped"),
    ops.encode: Lowers(_coding),
    ops.decode: Lowers(_coding),
    ops.unpack_weight: Lowers(as_defined, "zeros"),
    ops.round_to_fp8: Lowers(as_defined),
    ops.all_reduce: Lowers(from_python),
    ops.observe: Lowers(_observe, "sink_query sink_logits mask score sinks spans cache_positions head_ids"),
}
"""What a backend's table can start from."""


class ReferenceBackend(Backend):
    """Lowers nothing, so every op runs as it is defined."""

    name = "reference"
    pads = True

    def lower(self, program: Program, fuse: bool) -> Executable:
        return Padded(Lowering(program).finish(), program)


def _extent(step: Step, index: int) -> Tensor:
    return step.extents[index]


def _needed(graph: fx.Graph) -> set[Node]:
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        writes = node.meta.get("val", True) is None
        if node in needed or writes or node.op == "output":
            needed.add(node)
            map_arg((node.args, node.kwargs), needed.add)
    return needed


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx needs a name for whatever it calls, and callable objects have none."""
    if not hasattr(function, "__name__"):
        function.__name__ = type(function).__name__.lower()
    return function
