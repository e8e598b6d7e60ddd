"""Finds out whether a model's scores depend on distance alone, which cache positions need."""

import math
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.analysis.positions import position_tables
from attnrewrite.expr.variants import follows_distance
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import at_positions, random_like
from attnrewrite.ir.nodes import (
    Operands,
    Varies,
    ancestors,
    descendants,
    describe,
    dtype_of,
    inputs_of,
    is_activation,
    is_cast,
    is_tensor,
    named_axes,
    op_name,
    operand,
    shape_of,
    value_of,
    varies,
)
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import tree_leaves

_USUAL_FIT, _MOST_CHECKED, _AT_ONCE = 2**12, 2**21, 2**13
_LINEAR = {"rope", "expand_heads", "reshape", "permute", "expand", "unsqueeze", "slice", "select", "cat", "stack"}
_LINEAR |= {"flip", "roll", "pad", "constant_pad_nd", "repeat", "repeat_interleave", "neg", "add", "sub", "rms_norm"}
_LINEAR |= {"slice_scatter", "select_scatter", "copy"}
_PRODUCTS = {"mul", "matmul", "linear"}


@dataclass(frozen=True)
class Rotation:
    """A rope's tables as `amplitudes * cos(position * frequencies)` and the same with sin, channel by channel."""

    frequencies: Tensor
    amplitudes: Tensor


def why_positions_are_absolute(program: Program, kept: int) -> str | None:
    """The reason, or None if the model can have cache positions.

    With `kept` tokens in the cache, the model only ever sees that many positions, and each of them is checked.
    """
    for node in program.attentions():
        if reason := _why_expressions_are_absolute(node):
            return reason
    for node, rotation in fit_rotations(program, kept).items():
        if rotation is None:
            return f"the angles of {describe(node)} are not proportional to the position"
    longest = _checked_positions(program, kept)

    moving: set[Node] = set()
    for positions in torch.arange(longest).split(_AT_ONCE):
        here, first = at_positions(program, positions), at_positions(program, torch.zeros_like(positions))
        moving |= {x for x in position_tables(program) if x not in moving and not torch.equal(here(x), first(x))}
    placed: set[Node] = set()
    for table in sorted(moving):
        for user in filter(is_activation, table.users):
            reached = descendants([user], stop=lambda node: node.target is ops.attention)
            placed |= reached
            # A query's position never changes, so anything may depend on it. A key's does, as older ones leave.
            forbidden = [2] if user.target is ops.rope else [1, 2]
            feeds_cache = any(node.args[index] in reached for node in program.attentions() for index in forbidden)
            if feeds_cache or program.logits in reached:
                return f"{describe(user)} gives each token an absolute position"
    if bent := _first_nonlinear(program):
        return f"{describe(bent)} follows RoPE, and does not commute with the rotation"
    for node in program.attentions():
        if not _shift_changes_nothing(program, node, placed, longest):
            return (
                f"the scores of {describe(node)} change when all positions shift, as under a weighted norm after RoPE"
            )
    program.consult(position_tables(program))
    if longest < min(kept, program.limit.tokens):
        program.limit_to_trial(longest, "the model's use of positions")
    return None


def fit_rotations(program: Program, kept: int) -> dict[Node, Rotation | None]:
    """Each rope's Rotation, if it has one. Ropes that share their tables share the object."""
    fit = cache(partial(_fit_rotation, program, longest=_checked_positions(program, kept)))
    return {node: fit(Operands(node).cos, Operands(node).sin) for node in program.calls(ops.rope)}


def _checked_positions(program: Program, kept: int) -> int:
    return min(program.limit.tokens, max(kept, _USUAL_FIT), _MOST_CHECKED)


def _why_expressions_are_absolute(attention: Node) -> str | None:
    spec = ops.spec_of(attention)
    if spec.distances:
        return f"each query of {describe(attention)} computes a bias for the distances between token numbers"
    if spec.standard.rounded_slopes_gain is not None:
        return "the model rounds absolute positions to bfloat16 in its ALiBi"
    # The blocks of a standard mask are counted among the kept tokens.
    if spec.mask is not spec.standard.mask and not follows_distance(spec.mask):
        return f"the mask of {describe(attention)} reads absolute positions"
    if not follows_distance(spec.score):
        return f"the bias of {describe(attention)} reads absolute positions"
    return None


def _fit_rotation(program: Program, cos: Node, sin: Node, longest: int) -> Rotation | None:
    def tables(positions: Tensor) -> Tensor:
        evaluate = at_positions(program, positions)
        return torch.complex(*(evaluate(node).reshape(len(positions), -1).double() for node in (cos, sin)))

    # Angles at powers of two are exact in the model's own arithmetic, and each refines the estimate before it.
    powers = 2 ** torch.arange(int(math.log2(longest - 1)) + 1)
    amplitudes = tables(torch.tensor([0]))[0].real
    frequencies = torch.zeros_like(amplitudes)
    for position, turn in zip(powers, tables(powers), strict=True):
        frequencies += (turn * torch.polar(torch.ones_like(amplitudes), -position * frequencies)).angle() / position

    for positions in torch.arange(longest).split(_AT_ONCE):
        angles = positions[:, None] * frequencies
        tolerance = 4 * torch.finfo(dtype_of(cos)).eps + 4 * torch.finfo(torch.float32).eps * angles.abs()
        error = (tables(positions) - torch.polar(amplitudes.expand_as(angles), angles)).abs()
        if not (error <= tolerance * amplitudes).all():
            return None
    return Rotation(frequencies, amplitudes)


def _first_nonlinear(program: Program) -> Node | None:
    """Between RoPE and the scores, an op must be linear in the rotated vectors, or read only their norms."""
    rotated, squares = set[Node](), set[Node]()
    for node in sorted(descendants(program.calls(ops.rope), stop=lambda node: node.target is ops.attention)):
        name = op_name(node)
        turning = [x for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, Node) and x in rotated]
        if squares.intersection(node.all_input_nodes):
            if name in ("mean", "sum") and _is_along_channels(node):
                continue
            if not is_cast(node):
                return node
            squares.add(node)
        elif name == "square" or (name, node.args[1:]) in (("pow", (2,)), ("mul", node.args[:1])):
            squares |= {node} if turning else set()
        elif name == "linalg_vector_norm" and Operands(node).ord == 2 and _is_along_channels(node):
            continue
        elif turning or node.target is ops.rope:
            is_product = name in _PRODUCTS and len(turning) == 1
            is_quotient = name == "div" and turning == [node.args[0]] and not node.kwargs.get("rounding_mode")
            is_copy = name in _LINEAR or (is_cast(node) and dtype_of(node).itemsize > 1)
            if not (is_product or is_quotient or is_copy):
                return node
            rotated.add(node)
    return None


def _is_along_channels(node: Node) -> bool:
    return named_axes(node) in ([-1], [len(shape_of(operand(node))) - 1])


def _shift_changes_nothing(program: Program, attention: Node, placed: set[Node], longest: int) -> bool:
    """For linear ops one random input decides."""
    q, k = operand(attention, 0), operand(attention, 1)
    region = ancestors([q, k], stop=lambda node: node not in placed)
    inputs = inputs_of(region) | ({q, k} - region)
    positions = torch.tensor([0, 1, 3])
    # Weights are random too, so that the answer holds for the architecture and not just for these weights.
    given = {
        node: random_like(value_of(node), len(positions), seed)
        for seed, node in enumerate(sorted(inputs))
        if is_tensor(node) and varies(node) in (Varies.WITH_TOKENS, Varies.WITH_WEIGHTS)
    }
    shifted = at_positions(program, positions + min(11, longest - 4))
    turned = {table: shifted(table) for node in region if node.target is ops.rope for table in node.all_input_nodes[1:]}
    before, after = (
        evaluate(q).float() @ evaluate(k).float().repeat_interleave(ops.spec_of(attention).group, 1).mT
        for evaluate in (at_positions(program, positions, given), at_positions(program, positions, given | turned))
    )
    return bool((before - after).norm() <= max(1e-4, 4 * torch.finfo(dtype_of(q)).eps) * before.norm())
