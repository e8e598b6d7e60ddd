"""Works out which part of each tensor a rank needs, backwards from the channels that it owns.

Asking an op for some of its output asks its inputs for some of theirs, and so on up to the weights. Where an op
cannot pass the request on, it runs whole on every rank and the part is cut from its result, which is always right.
"""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import (
    Operands,
    arguments,
    aten,
    grows,
    is_pointwise,
    is_tensor,
    named_axes,
    op_name,
    operand,
    shape_at,
    shape_of,
)

PROJECTIONS = {
    aten.linear.default: (0, 1, 2, -2),
    aten.addmm.default: (1, 2, 0, -1),
    aten.matmul.default: (0, 1, None, -1),
    **{op: (0, 1, None, -2) for op, traits in ops.TRAITS.items() if traits.shards == "outputs"},
}
"""Where each op has its input, weight and bias, and the weight's axis of outputs."""

_REDUCTIONS = ("mean", "sum", "amax", "var", "linalg_vector_norm")


@dataclass(frozen=True)
class Part:
    axis: int
    """Counted from the end."""
    kept: tuple[int, ...]

    def along(self, axis: int) -> "Part":
        return Part(axis, self.kept)


Demands = dict[Node, Part | None]
"""What an op needs of each tensor that it takes. None is all of it."""


def demands(node: Node, part: Part) -> Demands | None:
    """What `node` needs in order to compute just `part`, or None if it cannot."""
    inputs = [used for used in node.all_input_nodes if is_tensor(used)]
    whole: Demands = dict.fromkeys(inputs)
    name = op_name(node)
    rank = len(shape_of(node))
    shards = ops.TRAITS[node.target].shards if node.target in ops.TRAITS else None
    if node.op == "get_attr":
        return {}
    if node.op != "call_function":
        return None
    if is_pointwise(node) or name == "expand" or (shards == "elements" and part.axis != -1):
        return {used: part if _spans(used, part.axis) else None for used in inputs}
    if node.target in PROJECTIONS and part.axis == -1:
        _, weight, bias, outputs = PROJECTIONS[node.target]
        biases = [node.args[bias]] if bias is not None and bias < len(node.args) else []
        return whole | {operand(node, weight): part.along(outputs)} | {x: part for x in biases if isinstance(x, Node)}
    if shards == "heads" and part.axis == -3:
        return _by_head(node, part, inputs)
    if name == "reshape":
        before = _before_reshape(node, part)
        return {inputs[0]: before} if before else None
    if name == "permute":
        return {inputs[0]: part.along(Operands(node).dims[part.axis] - rank)}
    if name == "index" and len(arguments(node)["indices"]) == 1 and -part.axis < len(shape_of(inputs[0])):
        return whole | {inputs[0]: part}
    if name in ("layer_norm", "rms_norm") and -part.axis > len(arguments(node)["normalized_shape"]):
        return whole | {inputs[0]: part}
    if name in ("slice", "select", "cat", "stack", "slice_scatter", *_REDUCTIONS):
        return _along_an_axis(node, part, inputs)
    return None


def _by_head(node: Node, part: Part, inputs: list[Node]) -> Demands | None:
    """Each operand is [1, heads, tokens, size], perhaps with fewer heads than the result, or has a number a head."""
    heads = shape_of(node)[-3]
    needs = {x: part.along(-1) if len(shape_of(x)) == 1 else _groups(part, heads // shape_of(x)[-3]) for x in inputs}
    return needs if all(needs.values()) else None


def _along_an_axis(node: Node, part: Part, inputs: list[Node]) -> Demands | None:
    name = op_name(node)
    given = arguments(node)
    rank = len(shape_of(inputs[0])) + (name == "stack")
    own = [axis % rank - rank for axis in named_axes(node)] if rank else []
    if not own or not given.get("keepdim", True):
        return None
    if name == "select":
        return {inputs[0]: part.along(part.axis - (part.axis <= own[0]))}
    if part.axis not in own:
        return dict.fromkeys(inputs, part.along(part.axis + (name == "stack" and part.axis < own[0])))
    if name == "slice" and not any(isinstance(bound, Node) for bound in node.args[1:]):
        taken = range(shape_of(inputs[0])[part.axis])[given["start"] : given["end"] : given["step"]]
        return {inputs[0]: Part(part.axis, tuple(taken[index] for index in part.kept))}
    return None


def _spans(node: Node, axis: int) -> bool:
    return -axis <= len(shape_of(node)) and shape_of(node)[axis] > 1


def _groups(part: Part, size: int) -> Part | None:
    """The KV heads of some query heads, provided that each serves equally many."""
    served = [head // size for head in part.kept]
    groups = tuple(sorted(set(served)))
    return Part(part.axis, groups) if served == sorted(groups * (len(served) // len(groups))) else None


def _before_reshape(node: Node, part: Part) -> Part | None:
    after, before = shape_at(shape_of(node), 2), shape_at(shape_of(operand(node)), 2)
    # Axes that both shapes start with play no part, which keeps the marks small even for a weight.
    while len(after) > -part.axis and before[1:] and after[0] == before[0]:
        after, before = after[1:], before[1:]
    marks = torch.zeros(after, dtype=torch.bool).index_fill_(part.axis, torch.tensor(part.kept), True).reshape(before)
    for axis in range(-len(before), 0):
        used = marks.movedim(axis, 0).reshape(before[axis], -1).any(1).nonzero()[:, 0]
        exact = len(used) * math.prod(before) == int(marks.sum()) * before[axis]
        if exact and before[axis] > 1 and not grows(shape_of(operand(node))[axis]):
            return Part(axis, tuple(used.tolist()))
    return None


@dataclass
class Region:
    """The nodes that compute only a part, with that part and what they need for it."""

    parts: dict[Node, Part]
    needs: dict[Node, Demands]
    cut: list[Node]
    """Nodes that run whole, although only a part of them is wanted."""


def find_region(consumer: Node, source: Node, part: Part, taken: set[Node]) -> Region:
    """The region that feeds `part` of `source` to `consumer`. Nodes in `taken` stay as they are."""
    region = Region({}, {consumer: {source: part}}, [])
    pending = {source}
    while pending:
        # From the back, so that all of a node's users have spoken before it is looked at.
        pending.remove(node := max(pending))
        asked = [region.needs.get(user, {}).get(node) for user in node.users]
        wanted = [found for found in asked if found]
        union = Part(wanted[0].axis, tuple(sorted({index for found in wanted for index in found.kept})))
        agreed = len(wanted) == len(asked) and len({found.axis for found in wanted}) == 1 and node not in taken
        if agreed and (needs := demands(node, union)) is not None:
            region.parts[node], region.needs[node] = union, needs
            pending |= {used for used, needed in needs.items() if needed}
        else:
            region.cut.append(node)
    return region
