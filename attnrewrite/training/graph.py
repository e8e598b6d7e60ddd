"""Runs a planned graph that has no cache, so that autograd records it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.fx import Node, map_arg
from torch.utils.checkpoint import checkpoint

from attnrewrite.analysis.products import Product, find_products, routers
from attnrewrite.backends.lowering import operands
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import (
    Operands,
    ancestors,
    dtype_of,
    inputs_of,
    is_activation,
    is_pointwise,
    op_name,
    operand,
    shape_of,
)
from attnrewrite.ir.printing import blocks_of, module_nodes
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import pin_dtypes
from attnrewrite.support.devices import trim_heap, without_autocast
from attnrewrite.support.torch_private import tree_map_only
from attnrewrite.training import functions
from attnrewrite.training.attention import TrainingAttention
from attnrewrite.training.call import UncachedCall

LOGITS = "logits"
_MANY_LOGITS = 2**26
_KNOW_DOCUMENTS = {ops.dropout: functions.dropout, ops.causal_conv: functions.causal_conv, ops.scan: functions.scan}
_WITH_GRADIENT: dict[Any, Callable[..., Any]] = {
    **{op: ops.TRAITS[op].definition for op in (ops.rope, ops.expand_heads, ops.groups)},
    ops.routed_linear: functions.routed_linear,
    ops.packed_linear: functions.packed_linear,
    ops.packed_routed_linear: functions.packed_routed_linear,
    ops.round_to_fp8: functions.round_to_fp8,
    ops.decode: functions.decode,
}
_WITHOUT_GRADIENT = (
    *(ops.angles, ops.absmax_scale, ops.quantize, ops.encode, ops.unpack_weight),
    *(ops.summarize, ops.choose, ops.token_numbers),
)


class Checkpointing(NamedTuple):
    """Which layers keep only their inputs for the backward pass."""

    every: int = 1
    offloads: bool = False


class UncachedGraph:
    def __init__(self, program: Program) -> None:
        self.program = program = program.copy()
        pin_dtypes(program)
        self.results: dict[str, Node] = {Operands(x).name: operand(x) for x in program.calls(ops.tap)}
        self.results[LOGITS] = program.logits
        products = find_products(program)
        # Models often take their routers out of autocast, which a trace does not show.
        self._autocast = {x.node for x in products} - {x.node for x in routers(products)}
        self._autocast |= {x for x in program.graph.nodes if x.op == "call_module" or x.target in ops.PACKED_PRODUCTS}
        self._has_groups = any(node.target in ops.CHOOSING for node in program.graph.nodes)
        self._layer_ends = sorted(module_nodes(program, block)[-1] for block in blocks_of(program))
        self._layer_ends = self._layer_ends or program.attentions()
        self._length = program.length
        calls = [node for node in program.graph.nodes if node.op.startswith("call") and node.target is not ops.tap]
        self._head = max((x.node for x in products), default=None) if program.device.type == "cpu" else None
        self._regions = _cheap_regions(products)
        self._functions = {node: self._lowered(node) for node in calls}

    def __call__(
        self, call: UncachedCall, tokens: Tensor, names: Collection[str], checkpointing: Checkpointing | None = None
    ) -> dict[str, Tensor]:
        """The results with these names, for tokens [batch, columns, ...] and in the same rows and columns."""
        documents, wanted = call.documents, [self.results[name] for name in names]
        # Groups of tokens have an axis of their own, on which documents could not be told apart.
        calls = [replace(call, documents=own) for own in documents.each()] if self._has_groups else [call]
        with without_autocast(self.program.device):
            runs = [self._run(own, tokens, wanted, checkpointing) for own in calls]
        found = {}
        for name, node, *parts in zip(names, wanted, *runs, strict=True):
            axis = next(at for at, size in enumerate(shape_of(node)) if size == self._length.meta["val"])
            found[name] = documents.unpacked(torch.cat(parts, axis) if parts[1:] else parts[0], shape_of(node))
        return found

    def _run(
        self, call: UncachedCall, tokens: Tensor, wanted: list[Node], recompute: Checkpointing | None
    ) -> list[Any]:
        program, documents = self.program, call.documents
        shown = [node for node in program.attentions() if ops.spec_of(node).layer in call.weights]
        needed = ancestors([*wanted, *shown])
        values: dict[Node, Any] = {x: program.attributes[str(x.target)] for x in needed if x.op == "get_attr"}
        values |= {program.tokens: documents.packed(tokens), program.input("positions"): documents.positions}
        nodes = [node for node in self._functions if node in needed]
        if recompute is None or call.weights or not torch.is_grad_enabled():
            regions = self._regions if torch.is_grad_enabled() else {}
            return self._compute(call, nodes, list(values), wanted, *values.values(), regions=regions)
        places = {node: at for at, node in enumerate(nodes)}
        cuts = [0, *(places[end] + 1 for end in self._layer_ends if end in places), len(nodes)]
        for layer, (first, stop) in enumerate(pairwise(cuts)):
            own = nodes[first:stop]
            inputs = sorted(inputs_of(set(own)))
            outputs = [x for x in own if x in wanted or any(places.get(user, 0) >= stop for user in x.users)]
            run = partial(self._compute, call, own, inputs, outputs)
            if layer % recompute.every == 0 and layer < len(cuts) - 2:
                run = partial(_checkpointed, run, recompute.offloads and program.device.type != "cpu")
            values.update(zip(outputs, run(*map(values.__getitem__, inputs)), strict=True))
        return [values[node] for node in wanted]

    def _compute(
        self,
        call: UncachedCall,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        *given: Any,
        regions: Mapping[Node, list[Node]] | None = None,
    ) -> list[Any]:
        """Each of the `regions` runs in the place of its last node, and again in the backward pass."""
        regions = regions or {}
        inside = {node for region in regions.values() for node in region[:-1]}
        reads = {
            x: list(inputs_of(regions[x])) if x in regions else x.all_input_nodes for x in nodes if x not in inside
        }
        last_users = {used: node for node, own in reads.items() for used in own}
        values, kept = dict(zip(inputs, given, strict=True)), set(outputs)
        for node, own in reads.items():
            if node is self._head and len(call.documents.positions) * shape_of(node)[-1] > _MANY_LOGITS:
                trim_heap()  # The peak comes next, and the layers have left holes as large as what they keep.
            if node in regions:
                run = partial(self._compute, call, regions[node], own, [node])
                (values[node],) = functions.recomputed(run, *map(values.__getitem__, own))
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                run = partial(self._functions[node], call, *args, **kwargs)
                values[node] = self._autocasting(call.autocast, node, run) if node in self._autocast else run()
            for used in own:
                if last_users[used] is node and used not in kept:
                    del values[used]
        return [values[node] for node in outputs]

    def _autocasting(self, dtype: torch.dtype | None, node: Node, run: Callable[[], Any]) -> Any:
        """The rest of the graph was traced for the model's own dtypes, so the result goes back to those."""
        if dtype is None:
            return run()
        with torch.autocast(self.program.device.type, dtype):
            result = run()
        if isinstance(result, Tensor):
            return result.to(dtype_of(node))
        return [x.to(traced.dtype) for x, traced in zip(result, node.meta["val"], strict=True)]

    def _lowered(self, node: Node) -> Callable[..., Any]:
        """A function of the call and the node's arguments, which this may change."""
        if node.target is ops.attention:
            attention = TrainingAttention(ops.spec_of(node), self.program.device, dtype_of(node))
            node.args, node.kwargs = (), {name: x for name, x in operands(node).items() if name != "clipped"}
            node.update_kwarg("spec", attention.spec.dumps())
            return lambda call, spec, **given: attention(call, **given)
        if node.target in _KNOW_DOCUMENTS:
            return _KNOW_DOCUMENTS[node.target]  # type: ignore[return-value]
        if node.target is ops.quantize:
            node.args = node.args[:2]  # A layer that is computed again would count its clipped values twice.
        if node.target is ops.decode:
            node.args = (*node.args, _encoded(node))
        function: Any = node.target
        if node.op == "call_module":
            function = self.program.attributes[str(node.target)].run
        elif node.target in _WITHOUT_GRADIENT:
            function = partial(_detached, ops.TRAITS[node.target].definition)
        elif ops.is_ours(node):
            function = _WITH_GRADIENT[node.target]
        return lambda call, /, *args, **kwargs: function(*args, **kwargs)


def _cheap_regions(products: Sequence[Product]) -> dict[Node, list[Node]]:
    """The norms and activations before products, by their last nodes. They hold much memory, and cost little time.

    A region ends with its product if nothing else reads its result. That product does not run again, since
    `checkpoint` stops once it has the operands.
    """
    regions = {}
    for product in products:
        region, pending = {product.node} if len(product.x.users) == 1 and not product.experts else set(), [product.x]
        while pending:
            node = pending.pop(pending.index(max(pending)))
            is_cheap = is_activation(node) and (is_pointwise(node) or op_name(node) in ("mean", "silu", "gelu"))
            if is_cheap and (node is product.x or region.issuperset(node.users)):
                region.add(node)
                pending += node.all_input_nodes
        if len(region) > 1:
            regions[max(region)] = sorted(region)
    return regions


def _encoded(decode: Node) -> Node:
    """What was rounded."""
    node: Node = Operands(decode).parts[0]
    while node.target not in (ops.encode, ops.quantize):
        node = operand(node)
    return operand(node)


def _detached(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return tree_map_only(Tensor, Tensor.detach, function(*args, **kwargs))


def _checkpointed(run: Callable[..., Any], offloads: bool, *inputs: Any) -> Any:
    with save_on_cpu(pin_memory=True) if offloads else nullcontext():
        return checkpoint(run, *inputs, use_reentrant=False)
