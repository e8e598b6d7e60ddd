"""Finds where a graph passes from one of the model's modules to the next, which is where images enter it."""

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import (
    TOKENS,
    Operands,
    Varies,
    ancestors,
    descendants,
    describe,
    dtype_of,
    inputs_of,
    is_activation,
    is_tensor,
    shape_of,
    varies,
)
from attnrewrite.ir.printing import module_nodes
from attnrewrite.ir.program import Program

_PROBED_POSITION = 97


def hidden_input(program: Program, layer: str) -> Node:
    """The hidden states [1, N, size] that a planned graph gives to the layer with this path."""
    entering = _entering(program, layer, Varies.WITH_TOKENS)
    found = [node for node in entering if len(shape_of(node)) == 3 and shape_of(node)[:2] == (1, TOKENS)]
    if len(found) != 1 or program.input("keep") in ancestors(found):
        raise UnsupportedModel(f"images are not carried: {layer} does not take one hidden state for every token")
    return found[0]


def rope_tables(program: Program) -> list[Node]:
    """The cos and sin of every rope. Raises if anything else reads the positions, since that has no axes."""
    tables: set[Node] = set()
    for node in descendants([program.input("positions")], stop=is_activation):
        for user in filter(is_activation, node.users):
            if user.target is not ops.rope:
                raise UnsupportedModel(f"images are not carried: they move positions that {describe(user)} reads")
            tables.add(node)
    return sorted(tables)


def channel_axes(program: Program, rotary: str, count: int) -> tuple[int, ...]:
    """For each channel of the ropes, which of `count` axes turns it. The module `rotary` makes their tables."""
    entering = _entering(program, rotary, Varies.WITH_POSITION)
    given = [node for node in entering if shape_of(node) == (count, 1, TOKENS) and dtype_of(node) == torch.int64]
    pairs = {(Operands(rope).cos, Operands(rope).sin) for rope in program.calls(ops.rope)}
    feeding = ancestors((table for pair in pairs for table in pair), stop=given.__contains__)
    if len(given) != 1 or program.input("positions") in feeding:
        raise UnsupportedModel(f"images are not carried: they move positions, and not all of RoPE comes from {rotary}")

    def channels(pair: tuple[Node, Node], positions: Tensor) -> Tensor:
        evaluate = Evaluator(program, 1, {given[0]: positions.view(count, 1, 1)})
        return torch.stack([evaluate(table).flatten() for table in pair])

    probes = torch.eye(count, dtype=torch.int64) * _PROBED_POSITION
    found = set()
    for pair in pairs:
        still = channels(pair, torch.zeros(count, dtype=torch.int64))
        turns = torch.stack([(channels(pair, probe) != still).any(0) for probe in probes])
        found.add(tuple(turns.int().argmax(0).tolist()) if turns.sum(0).max() == 1 else ())
    if len(found) != 1 or () in found:
        raise UnsupportedModel(f"images are not carried: {rotary} does not give each channel one axis in all layers")
    return found.pop()


def _entering(program: Program, path: str, kind: Varies) -> list[Node]:
    entering = inputs_of(set(module_nodes(program, path)))
    return sorted(node for node in entering if node.op != "placeholder" and is_tensor(node) and varies(node) is kind)
