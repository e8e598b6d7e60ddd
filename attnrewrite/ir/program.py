"""A graph together with the tensors it reads and the facts that hold for it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, Varies, ancestors, aten, varies
from attnrewrite.ir.specs import FULL, Retention
from attnrewrite.support.torch_private import ASSERT


@dataclass(frozen=True, order=True)
class Limit:
    """The longest context for which the graph equals the model. Of two equal limits, `min` keeps the first."""

    tokens: int = FULL
    reason: str = field(default="positions are 32-bit", compare=False)
    movable: bool = field(default=False, compare=False)
    """The model goes on past it, with other arithmetic."""


SHORTEST = Limit(2)
"""A trace says nothing of a single token, which the self-check runs."""
TRIAL_LENGTH, LONGEST_TRIAL = 2**12, 2**15


@dataclass(frozen=True)
class Store:
    """Cache tensors that share one layout of slots."""

    layer: int
    spec: Retention
    heads: int
    parts: tuple[tuple[str, int, torch.dtype], ...]
    """The name, size and dtype of each tensor."""

    @property
    def slot_bytes(self) -> int:
        return self.heads * sum(size * dtype.itemsize for _, size, dtype in self.parts)


@dataclass(frozen=True)
class Mixer:
    """A convolution or a scan, and the state that each row has in it."""

    module: str
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Program:
    graph: fx.Graph
    attributes: dict[str, Any]
    """The weights, buffers and opaque modules that the graph names. Weights are the model's own objects."""
    device: torch.device
    traced_length: int
    limit: Limit = Limit()
    start: Limit = SHORTEST
    """The shortest context for which the graph is known to equal the model, and what changes below it."""
    fixed: bool = False
    """The plan keeps the model's choices as they are at the traced length, so shorter inputs need not agree."""
    trial_length: int = TRIAL_LENGTH
    """What cannot be proved for every length is tried up to this one, and limits the context to it."""
    padding_id: int | None = None
    """A token that the model does not count among its positions, so the graph must never be given it."""
    stores: tuple[Store, ...] = ()
    mixers: tuple[Mixer, ...] = ()
    """Their states are the inputs that follow the stores."""
    notes: list[str] = field(default_factory=list)
    consulted: tuple[torch.Tensor, ...] = ()
    """Weights from whose values something was concluded, so that the graph cannot follow a change to them."""
    rules: tuple[str, ...] = ()
    """The name of the rule that found each layer."""
    parts: dict[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    """For each attribute that is one rank's share of a weight: the axis that was cut, and the indices kept."""
    packed: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """For each weight of which the graph holds a packed copy: its bits, and whether the copy is of its transpose."""

    def copy(self) -> "Program":
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return replace(
            self, graph=graph, attributes=dict(self.attributes), notes=list(self.notes), parts=dict(self.parts)
        )

    def module(self) -> fx.GraphModule:
        return fx.GraphModule(self.attributes, self.copy().graph, "Planned")

    def calls(self, op: Any) -> list[Node]:
        return [node for node in self.graph.nodes if node.target is op]

    def attentions(self) -> list[Node]:
        return self.calls(ops.attention)

    def mixer_calls(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.target in ops.MIXERS]

    def layers_in_order(self) -> list[int]:
        """The layer of each attention op."""
        return [ops.spec_of(node).layer for node in self.attentions()]

    def new_tokens(self) -> dict[Node, Node]:
        """For each store, the node that a step appends to it."""
        appends = map(Operands, self.calls(ops.append))
        return {store: new for append in appends for store, new in zip(append.stores, append.chunks, strict=True)}

    def counters(self) -> list[str]:
        """The attributes that a run of the graph writes into."""
        calls = (node for node in self.graph.nodes if node.target in ops.TRAITS)
        written = (getattr(Operands(node), name) for node in calls for name in ops.TRAITS[node.target].writes)
        return list(self.read_by(x for x in written if isinstance(x, Node)))

    @contextmanager
    def counters_restored(self) -> Iterator[None]:
        """For a run whose tokens are not the user's."""
        counts = {name: self.attributes[name].clone() for name in self.counters()}
        try:
            yield
        finally:
            for name, count in counts.items():
                self.attributes[name].copy_(count)

    def clip_counter(self) -> torch.Tensor | None:
        """Counts the values that have saturated under static FP8 scales."""
        counters = (Operands(node).clipped for node in self.calls(ops.quantize) + self.attentions())
        return next((self.attributes[counter.target] for counter in counters if counter), None)

    def input(self, name: str) -> Node:
        found: Node = self.graph.find_nodes(op="placeholder", target=name)[0]
        return found

    @property
    def tokens(self) -> Node:
        """The first input: token ids [1, N], or their embeddings."""
        first: Node = next(iter(self.graph.nodes))
        return first

    @property
    def length(self) -> Node:
        return next(node for node in self.tokens.users if node.target is aten.sym_size.int)

    @property
    def logits(self) -> Node:
        result = self.graph.output_node().args[0]
        assert isinstance(result, Node)
        return result

    def read_by(self, nodes: Iterable[Node]) -> dict[str, Any]:
        """The tensors that are among these nodes, by their names."""
        return {str(node.target): self.attributes[str(node.target)] for node in nodes if node.op == "get_attr"}

    def consult(self, roots: Iterable[Node]) -> None:
        """Record that a conclusion rests on the present values of these nodes."""
        self.consulted += tuple(x for x in self.read_by(ancestors(roots)).values() if isinstance(x, torch.nn.Parameter))

    def limit_to(self, tokens: int, reason: str, movable: bool = False) -> None:
        self.limit = min(self.limit, Limit(tokens, reason, movable))

    def limit_to_trial(self, tokens: int, what: str) -> None:
        longer = f" (buckets.max_length extends that, up to {LONGEST_TRIAL:,})" if tokens == self.trial_length else ""
        self.limit_to(tokens, f"{what} has been checked no further{longer}")

    def classify(self) -> None:
        """Work out again what each node varies with."""
        for node in self.graph.nodes:
            if node.op.startswith("call"):
                node.meta["varies"] = varies_from_inputs(node)

    def prune(self) -> None:
        length = self.length
        for node in reversed(self.graph.nodes):
            if not node.users and node is not length and not _has_effect(node):
                self.graph.erase_node(node)
        named = {node.target for node in self.graph.nodes if node.op in ("get_attr", "call_module")}
        self.attributes = {name: value for name, value in self.attributes.items() if name in named}


def varies_from_inputs(node: Node) -> Varies:
    if node.target is aten.sym_size.int:
        return Varies.WITH_POSITION
    return max(map(varies, node.all_input_nodes), default=Varies.NEVER)


def _has_effect(node: Node) -> bool:
    return node.op in ("placeholder", "output") or ops.only_writes(node) or node.target is ASSERT
