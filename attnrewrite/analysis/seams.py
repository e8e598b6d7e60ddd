"""Finds where a graph passes from one of the model's modules to the next, which is where images enter it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    ancestors,
    descendants,
    dtype_of,
    inputs_of,
    is_activation,
    is_tensor,
    shape_of,
    varies,
)
from attnrewrite.ir.printing import module_nodes
from attnrewrite.ir.program import Program

_PROBED = (97, 2**24 - 3)
"""Positions. The cosine of the slowest channel leaves 1 only far out."""


class Seam(NamedTuple):
    """A tensor with an entry for each token that a decoder layer is given, and that images change."""

    layer: str
    shape: tuple[int, ...]
    """As in a graph, for one row."""
    is_added: bool = False
    """Images add to what the layer before returned. Otherwise they replace a tensor that no layer has made."""

    @property
    def width(self) -> int:
        return math.prod(self.shape) // TOKENS


def seam_node(program: Program, seam: Seam) -> Node:
    """That tensor in a planned graph. Unless it is added to, it may hold the wanted tokens alone."""
    found = [node for node in _entering(program, seam.layer, Varies.WITH_TOKENS) if shape_of(node) == seam.shape]
    if seam.is_added:
        found = [node for node in found if program.input("keep") not in ancestors([node])]
    else:
        from_layers = descendants(filter(is_activation, module_nodes(program, seam.layer.rpartition(".")[0])))
        found = [node for node in found if node not in from_layers]
    if len(found) != 1:
        raise UnsupportedModel(
            f"images are not carried: they change an input of {seam.layer} that the graph does not show as one tensor"
        )
    return found[0]


def tables_of_positions(program: Program) -> list[Node]:
    """What the tokens meet of the positions: RoPE's cos and sin, and any other tensor that is made from them."""
    from_positions = descendants([program.input("positions")], stop=is_activation)
    return sorted(node for node in from_positions if any(map(is_activation, node.users)))


def channel_axes(program: Program, rotary: str, count: int) -> tuple[int, ...]:
    """For each channel of the ropes, which of `count` axes turns it. The module `rotary` makes their tables."""
    entering = _entering(program, rotary, Varies.WITH_POSITION)
    given, tables = [node for node in entering if shape_of(node) == (count, 1, TOKENS)], tables_of_positions(program)
    if len(given) != 1 or program.input("positions") in ancestors(tables, stop=given.__contains__):
        raise UnsupportedModel(f"images are not carried: they move positions, and not all of those go through {rotary}")

    def channels(table: Node, positions: Tensor) -> Tensor:
        value: Tensor = Evaluator(program, 1, {given[0]: positions.view(count, 1, 1).to(dtype_of(given[0]))})(table)
        return value.flatten()

    found, units = set(), torch.eye(count, dtype=torch.int64)
    for table in tables:
        still = channels(table, 0 * units[0])
        turns = torch.stack([torch.stack([channels(table, x * at) != still for x in units]) for at in _PROBED]).any(0)
        has_an_axis_each = turns.sum(0).max() == 1 and shape_of(table)[-1] == len(still)
        found.add(tuple(turns.int().argmax(0).tolist()) if has_an_axis_each else ())
    if len(found) != 1 or () in found:
        raise UnsupportedModel(f"images are not carried: {rotary} does not give each channel one axis in all layers")
    return found.pop()


def _entering(program: Program, path: str, kind: Varies) -> list[Node]:
    entering = inputs_of(set(module_nodes(program, path)))
    return sorted(node for node in entering if node.op != "placeholder" and is_tensor(node) and varies(node) is kind)
