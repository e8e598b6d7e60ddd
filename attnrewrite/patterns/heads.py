"""Repeated KV heads. A probe shows which heads are copies, so any layout and any way of repeating matches."""

from itertools import permutations

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator, random_like
from attnrewrite.ir.nodes import TOKENS, Varies, dtype_of, is_cast, op_name, operand, shape_of, value_of, varies
from attnrewrite.patterns.rules import PROBE_LENGTH, Match

_REPEATS = ("expand", "repeat", "repeat_interleave")


def mark_repeated_heads(match: Match, node: Node) -> Node:
    """`node` [1, heads, tokens, size] as an `expand_heads` of its distinct heads, or unchanged if all are distinct."""
    _, heads, _, size = shape_of(node)
    for source in reversed(_repeated_tensors(node)):
        distinct, leftover = divmod(value_of(source).numel(), TOKENS * size)
        if leftover or not distinct or heads % distinct or heads == distinct:
            continue
        probe = random_like(value_of(source), PROBE_LENGTH)
        repeated = Evaluator(match.program, PROBE_LENGTH, {source: probe})(node)
        for order in permutations(range(probe.dim())):
            candidate = probe.permute(order).reshape(1, distinct, PROBE_LENGTH, size)
            if torch.equal(candidate.repeat_interleave(heads // distinct, 1).to(repeated.dtype), repeated):
                compact = match.reshape(match.permute(source, order), [1, distinct, TOKENS, size])
                return match.emit(ops.expand_heads, match.cast(compact, dtype_of(node)), heads // distinct)
    return node


def _repeated_tensors(node: Node) -> list[Node]:
    """What each repeat on the way to `node` was applied to, nearest first."""
    found = []
    while op_name(node) in (*_REPEATS, "reshape", "permute") or is_cast(node):
        if any(varies(other) is Varies.WITH_TOKENS for other in node.all_input_nodes[1:]):
            break
        if op_name(node) in _REPEATS:
            found.append(operand(node))
        node = operand(node)
    return found
