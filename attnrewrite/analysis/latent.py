"""Finds layers whose keys and values are made from something far narrower, and proves how they are made from it.

Nothing here reads a weight, so what is found holds for any weights, and for a model that has none.
"""

import math
import operator
from dataclasses import dataclass

import networkx
import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.analysis.layers import shared_group
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import (
    Operands,
    Varies,
    ancestors,
    arguments,
    aten,
    describe,
    dtype_of,
    inputs_of,
    is_activation,
    is_tensor,
    module_of,
    operand,
    shape_at,
    shape_of,
    sole_token_axis,
    token_axes,
    varies,
)
from attnrewrite.ir.program import Program

_LEAST_GAIN = 2
"""A latent must save more than this. Under multi-head attention, any layer's input is half of its keys and values."""
_PROJECTIONS = (aten.linear.default, aten.matmul.default)
_MOVES = (
    *(aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.narrow.default),
    *(aten.expand.default, aten.repeat.default, aten.repeat_interleave.self_int, ops.expand_heads),
    *(aten.cat.default, aten.stack.default, aten.slice_scatter.default),
)
"""Ops that copy numbers without looking at them."""
_LABELLED_TOKENS = 3


class NotProved(Exception):
    """Why a layer's keys and values are not known to be projections of its latent."""


@dataclass(frozen=True)
class Widths:
    """The numbers that a cache holds for one token of one layer."""

    latent: int
    expanded: int


@dataclass(frozen=True)
class Outputs:
    """Some outputs of a projection: head `h` has `size` of them, from `first + h * stride` on."""

    projection: Node
    first: int
    stride: int
    size: int


@dataclass(frozen=True)
class Factors:
    """The keys and values of a layer, as projections of one tensor, and channels that all heads share."""

    latent: Node
    keys: Outputs
    values: Outputs
    shared_keys: tuple[int, int]
    """The first of a key's channels that are shared, and the one after the last."""
    shared: list[tuple[Node, int, int]]
    """Where those come from: in each of some tensors, a token's numbers from the one index to the other."""


def narrow_layers(program: Program) -> dict[Node, Widths]:
    """The attention ops whose keys and values pass through a latent, whatever is done to it afterwards."""
    attentions = program.attentions()
    by_operands: dict[tuple[Node, Node], Widths] = {}
    found = {}
    for previous, node in zip([program.tokens, *attentions], attentions, strict=False):
        given, spec = Operands(node), ops.spec_of(node)
        if (given.k, given.v) not in by_operands:
            expanded = spec.kv_heads // shared_group(node) * (spec.key_size + spec.value_size)
            by_operands[given.k, given.v] = Widths(_narrowest_cut(node, previous) or expanded, expanded)
        widths = by_operands[given.k, given.v]
        if widths.expanded > _LEAST_GAIN * widths.latent and not spec.distances:  # No latent kernel takes that bias.
            found[node] = widths
    return found


def _narrowest_cut(attention: Node, previous: Node) -> int | None:
    """The fewest numbers a token that decide its keys and values, among those that the queries do not read."""
    given = Operands(attention)

    def is_outside(node: Node) -> bool:
        return node <= previous or not is_activation(node)

    for_queries = ancestors([given.q], stop=is_outside)
    region = ancestors([given.k, given.v], stop=lambda node: is_outside(node) or node in for_queries)
    for_values = ancestors([given.v], stop=lambda node: node not in region)
    if given.k not in region or not any(_may_project(node) and region & {*node.all_input_nodes} for node in for_values):
        return None
    # Each node is an edge as wide as its tensor. An edge without a capacity cannot be cut.
    flow = networkx.DiGraph([((given.k, "out"), "cache"), ((given.v, "out"), "cache")])
    flow.add_node("hidden")
    for node in region:
        flow.add_edge((node, "in"), (node, "out"), **({"capacity": _width(node)} if is_tensor(node) else {}))
        for used in node.all_input_nodes:
            if is_activation(used):
                flow.add_edge((used, "out") if used in region else "hidden", (node, "in"))
    return int(networkx.minimum_cut_value(flow, "hidden", "cache"))


def _may_project(node: Node) -> bool:
    return node.op == "call_module" or node.target in (*_PROJECTIONS, aten.addmm.default)


def _width(node: Node) -> int:
    return math.prod(shape_at(shape_of(node), 1))


def factor(program: Program, attention: Node) -> Factors:
    """Raises NotProved unless each number of the keys and values is a copy of one that `Factors` can describe."""
    given = Operands(attention)
    keys, values = _Origins(program, given.k), _Origins(program, given.v)
    of_values = values.outputs(slice(None))
    latent = operand(of_values.projection)

    is_shared = (keys.labels == keys.labels[0]).all(0).tolist()
    size, count = len(is_shared), sum(is_shared)
    first = 0 if is_shared[0] else size - count
    if count == size or not all(is_shared[first : first + count]):
        raise NotProved("its keys are not one run of each head's own channels beside one that all heads share")
    of_keys = keys.outputs(slice(0, first) if first else slice(count, size))
    if operand(of_keys.projection) is not latent:
        raise NotProved("its keys and its values are projections of different tensors")
    return Factors(latent, of_keys, of_values, (first, first + count), keys.runs(slice(first, first + count)))


class _Origins:
    """Where each number of a token in [1, heads, N, size] was copied from.

    The ops that only copy are run on labels in place of numbers. They do not look at what they copy, and they have been
    proved to treat each token by itself, so a few tokens show what they do to any.
    """

    def __init__(self, program: Program, root: Node) -> None:
        def only_copies(node: Node) -> bool:
            is_move = node.target in _MOVES and is_activation(node)
            return is_move and all(dtype_of(x) == dtype_of(node) for x in node.all_input_nodes if is_tensor(x))

        moves = ancestors([root], stop=lambda node: not only_copies(node))
        self.sources = sorted(filter(is_tensor, inputs_of(moves))) if moves else [root]
        for source in self.sources:
            if sole_token_axis(source) is None:
                raise NotProved(f"{describe(source)} does not give each token numbers of its own")
        self.span = max(map(_width, self.sources))
        """A number's label is `span` times its source's place in `sources`, plus its own among the token's."""
        given = {source: self._labelled(place, source) for place, source in enumerate(self.sources)}
        copied = Evaluator(program, _LABELLED_TOKENS, given)(root)[0].transpose(0, 1)
        self.labels: Tensor = copied[0] // _LABELLED_TOKENS
        """[heads, size]"""
        if not torch.equal(copied, _for_each_token(self.labels)):
            raise NotProved("its tokens are not all laid out alike")

    def _labelled(self, place: int, source: Node) -> Tensor:
        shape = list(shape_of(source))
        del shape[axis := token_axes(shape)[0]]
        labels = torch.arange(place * self.span, place * self.span + _width(source), device="cpu")
        return _for_each_token(labels.view(shape)).movedim(0, axis)

    def outputs(self, channels: slice) -> Outputs:
        """These channels of each head, which must be evenly spaced outputs of one projection."""
        labels = self.labels[:, channels]
        sources = [self.sources[place] for place in (labels // self.span).unique().tolist()]
        for source in sources:
            _check_projection(source)
        heads, size = labels.shape
        first = int(labels[0, 0])
        stride = int(labels[1, 0]) - first if heads > 1 else size
        even = first + stride * torch.arange(heads, device="cpu")[:, None] + torch.arange(size, device="cpu")
        if len(sources) > 1 or not torch.equal(labels, even) or not size <= stride <= _width(sources[0]) // heads:
            raise NotProved(f"its heads are not evenly spaced among the outputs of {describe(sources[0])}")
        return Outputs(sources[0], first % self.span, stride, size)

    def runs(self, channels: slice) -> list[tuple[Node, int, int]]:
        """These channels of the first head, as runs of numbers that follow each other in one source."""
        runs: list[tuple[Node, int, int]] = []
        for label in self.labels[0, channels].tolist():
            place, index = divmod(label, self.span)
            goes_on = runs and runs[-1][0] is self.sources[place] and runs[-1][2] == index
            runs.append((self.sources[place], runs.pop()[1] if goes_on else index, index + 1))
        return runs


def _for_each_token(labels: Tensor) -> Tensor:
    """Labels that also tell the tokens apart, with those along a new first axis."""
    return torch.stack([labels * _LABELLED_TOKENS + token for token in range(_LABELLED_TOKENS)])


def _check_projection(node: Node) -> None:
    if node.target is operator.getitem and operand(node).op == "call_module":
        raise NotProved(f"its heads come from {module_of(node)}, which is an opaque call")
    if node.target not in _PROJECTIONS:
        raise NotProved(f"its heads come from {describe(node)}, which is not a plain projection")
    x, weight = operand(node), operand(node, 1)
    if arguments(node).get("bias") is not None:
        raise NotProved(f"{describe(node)} has a bias")
    if varies(weight) > Varies.WITH_WEIGHTS or len(shape_of(weight)) != 2 or _width(x) != shape_of(x)[-1]:
        raise NotProved(f"{describe(node)} is not one fixed matrix applied to one vector a token")
