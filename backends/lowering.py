"""Swaps a backend's functions in for our ops, and makes the graph cheap to run from Python.

A backend is a table from op to lowering. It refuses an op, an operand or a spec's field that it has not listed.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx
from torch.fx import Node

from attnrewrite.backends.angles import angle_tables, angles
from attnrewrite.backends.base import Backend, Executable, Step
from attnrewrite.backends.fusion import Compile, fused, in_parts
from attnrewrite.backends.padded import Padded
from attnrewrite.backends.pages import Slots
from attnrewrite.backends.toolchain import BuildFailed, obstacle
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops, reference
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, Varies, ancestors, arguments, aten, describe, module_of, op_name
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import pin_dtypes
from attnrewrite.ir.specs import Retention
from attnrewrite.support.torch_private import schema_of

EVERY_ATTENTION = """
    start count sink_query sink_logits mask score sinks spans cache_positions head_ids
    q_scale v_scale clipped fp8_scores fp8_values shared_scales probability_scale
    key_weight value_weight latent_size shared_keys values_in_keys exact k_exact v_exact
    distance_bias distances
"""
"""Spelled out, so that a new operand or field is refused until someone has looked at each backend."""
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
        self.store_specs = {store: Retention.loads(append.spec) for append in appends for store in append.stores}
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
        writes = [node for node in program.graph.nodes if node.meta.get("val", True) is None]
        needed = ancestors([program.graph.output_node(), *writes])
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


class Lowers(NamedTuple):
    """How a backend lowers one op."""

    lower: Callable[[Lowering, Node], Any]
    honours: str = ""
    """The names of the op's optional operands, and of its spec's optional fields, that `lower` takes into account."""
    native_codecs: tuple[type[Codec], ...] = ()
    """For attention: those whose parts it reads itself. Any other is decoded first."""


Table = Mapping[Any, Lowers]


def refuse_the_unlisted(program: Program, table: Table, backend: str) -> None:
    for node in filter(ops.is_ours, program.graph.nodes):
        chooses = node.target in ops.CHOOSING or (node.target is ops.attention and ops.spec_of(node).chooses)
        if chooses and ops.choose not in table:
            raise BackendUnavailable(
                f"{module_of(node) or 'attention'} chooses its keys from the data, which the {backend} backend cannot "
                "do, since all its shapes and slots are fixed. The torch and triton backends can."
            )
        if node.target not in table:
            raise BackendUnavailable(f"the {backend} backend cannot lower {describe(node)}. Use another backend.")
        if unknown := sorted(_options(node) - set(table[node.target].honours.split())):
            raise BackendUnavailable(
                f"the {backend} backend cannot lower {op_name(node)} with {' and '.join(unknown)}. Use another backend."
            )


def _options(node: Node) -> set[str]:
    """The optional operands that the node has, and the fields of its spec that differ from their defaults."""
    schema = schema_of(node.target)
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    found = {x.name for x in schema.arguments if x.has_default_value() and given.get(x.name) is not None}
    if node.target in (ops.attention, ops.observe):
        found |= ops.spec_of(node).options
    return found


def operands(node: Node) -> dict[str, Any]:
    """By name, without the absent ones, the spec, and those that a step stands for."""
    named = arguments(node) | node.kwargs
    return {name: x for name, x in named.items() if x is not None and name not in ("spec", "start", "count")}


def calling(function: Callable[..., Any], *more: Any) -> Callable[[Lowering, Node], None]:
    """For an op that `function` computes from the op's own arguments, followed by `more`."""
    return lambda lowering, node: lowering.inline(node, function, *node.args, *more, **node.kwargs)


def as_defined(lowering: Lowering, node: Node) -> None:
    """For an op whose definition is as good as eager torch gets, and can be fused. This skips the dispatcher."""
    node.target = ops.TRAITS[node.target].definition


def from_python(lowering: Lowering, node: Node) -> None:
    """The op runs as it is defined, and is never fused."""
    lowering.from_python.add(node)


def later(lowering: Lowering, node: Node) -> None:
    """For an op that the backend lowers after its table, together with others."""


def angles_from_tables(lowering: Lowering, node: Node) -> None:
    given = Operands(node)
    tables = angle_tables(lowering.program.attributes[given.frequencies.target])
    lowering.inline(node, angles, given.positions, Editor(lowering.program, node).constant("angles", tables))


def _angles(lowering: Lowering, node: Node) -> None:
    (as_defined if lowering.program.device.type in ("cpu", "meta") else angles_from_tables)(lowering, node)


def _coding(lowering: Lowering, node: Node) -> None:
    """A user's codec is never fused, since compiled code is kept under a key that does not cover its source."""
    (as_defined if ops.codec_of(node).is_built_in else from_python)(lowering, node)


def _observe(lowering: Lowering, node: Node) -> None:
    """Its definition, a row at a time, on a copy of the row's earlier keys that has room for the new ones."""
    spec, store = Operands(node).spec, lowering.store_specs[Operands(node).keys]

    def observe(step: Step, largest: Tensor, chunks: Sequence[Tensor], keys: Tensor, **extras: Tensor) -> None:
        past = step.tables[store].past(min(max(step.starts), store.sinks + store.reach) + step.width)
        for row in (row for row, count in enumerate(step.counts) if count):
            own = slice(step.offsets[row], step.offsets[row] + step.counts[row])
            start, count, _ = step.extents[:, row, None]
            seen, pieces = Slots(past[row].clip(min=0)).read(keys), [chunk[:, :, own] for chunk in chunks]
            reference.append([seen], [pieces[1]], start, count, store.dumps())
            query = extras["sink_query"][:, :, own] if "sink_query" in extras else None
            reference.observe(largest, pieces, seen, spec, start, count, query, extras.get("sink_logits"))

    lowering.call(node, observe, lowering.step, **operands(node))


COMMON: Table = {
    ops.rope: Lowers(as_defined),
    ops.angles: Lowers(_angles),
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


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx needs a name for whatever it calls, and callable objects have none."""
    if not hasattr(function, "__name__"):
        function.__name__ = type(function).__name__.lower()
    return function
