"""Ways in which a token reads the few before it. Each becomes convolutions whose taps only copy."""

from itertools import accumulate

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import TOKENS, Operands, Varies, aten, dtype_of, op_name, operand, shape_of, varies
from attnrewrite.patterns.matcher import activation, anything, named, one_of, op, weight
from attnrewrite.patterns.rules import Match, Mismatch, rule


def _delayed(match: Match, x: Node, first: Node | None) -> Node:
    """[1, tokens, channels] a token later. The first token gets `first`, or else zeros."""
    channels, dtype = shape_of(x)[2], dtype_of(x)
    if first is not None:  # A further channel of ones shows which tokens have one before them.
        marked = _delayed(match, match.emit(aten.cat.default, [x, match.full([1, TOKENS, 1], 1, dtype)], -1), None)
        is_first = match.emit(aten.eq.Scalar, match.emit(aten.slice.Tensor, marked, 2, channels, channels + 1), 0)
        earlier = match.emit(aten.slice.Tensor, marked, 2, 0, channels)
        return match.emit(aten.where.self, is_first, match.cast(first, dtype), earlier)
    taps = match.constant("delay", torch.tensor([1, 0], dtype=dtype).repeat(channels, 1))
    return match.emit(ops.causal_conv, x, taps, 1)


def _windows(match: Match, x: Node, size: int, first: Node | None = None) -> Node:
    """[1, tokens, channels, size]: the latest `size` tokens up to each, the oldest first."""
    delays = accumulate(range(size - 1), lambda later, _: _delayed(match, later, first), initial=x)
    return match.emit(aten.stack.default, list(delays)[::-1], -1)


def _check_channels_first(x: Node) -> None:
    if len(shape_of(x)) != 3 or shape_of(x)[::2] != (1, TOKENS):
        raise Mismatch("it is not shaped [batch, channels, tokens]")


@rule(op.cat([weight("first"), op.slice(activation("x"), -2, one_of(0, None), -1, 1)], -2))
def token_shift(match: Match) -> Node:
    """Each token takes the vector of the one before it."""
    x = match["x"]
    if shape_of(x)[:-1] != (1, TOKENS) or shape_of(match["first"])[:-1] != (1, 1) or not dtype_of(x).is_floating_point:
        raise Mismatch("it does not shift [batch, tokens, channels] by one token")
    return _delayed(match, x, match["first"])


_padded = op.pad(activation("x"), anything("padding"), mode="constant", value=one_of(None, 0))


@rule(op.unfold(_padded, anything("axis"), anything("size"), 1))
def token_windows(match: Match) -> Node:
    """The window that ends at each token, for a convolution whose taps are computed from the token."""
    x, size = match["x"], match["size"]
    _check_channels_first(x)
    if match["axis"] not in (2, -1) or match["padding"] != [size - 1, 0] or not dtype_of(x).is_floating_point:
        raise Mismatch("the windows do not end at each token")
    return match.permute(_windows(match, match.transpose(x), size), [0, 2, 1, 3])


@rule(named("last", op.conv1d(activation("input"), weight("weight"))))
def stacked_convolutions(match: Match) -> Node:
    """Convolutions with any groups, one after the other, behind one padding on the left that covers them all."""
    stack = [match["last"]]
    while op_name(operand(stack[0])) == "conv1d":
        stack.insert(0, operand(stack[0]))
    padded = operand(stack[0])
    reach = sum(shape_of(Operands(conv).weight)[2] - 1 for conv in stack)
    if op_name(padded) != "pad" or list(padded.args[1:]) not in ([[reach, 0]], [[reach, 0], "constant", 0]):
        raise Mismatch(f"it is not padded with zeros by its reach of {reach}")
    _check_channels_first(operand(padded))
    x, before = match.transpose(operand(padded)), None
    for conv in map(Operands, stack):
        is_fixed = all(varies(own) <= Varies.WITH_WEIGHTS for own in (conv.weight, conv.bias) if own)
        if not is_fixed or (conv.stride, conv.padding, conv.dilation) != ([1], [0], [1]):
            raise Mismatch("it has a stride, a dilation, a padding of its own, or taps that vary")
        channels, taps = shape_of(x)[2], shape_of(conv.weight)[2]
        # The padding is the same at each of its places, and so is what a convolution makes of it.
        padding = match.full([1, 1, channels], 0, dtype_of(x)) if before is None else before
        x = _convolved(match, _windows(match, x, taps, before), conv)
        before = _convolved(match, match.emit(aten.stack.default, [padding] * taps, -1), conv)
    return match.transpose(x)


def _convolved(match: Match, windows: Node, conv: Operands) -> Node:
    """From [1, tokens, channels, taps] to [1, tokens, outputs]."""
    (_, tokens, _, _), (outputs, inputs, taps) = shape_of(windows), shape_of(conv.weight)
    by_group = match.permute(match.reshape(windows, [tokens, conv.groups, inputs * taps]), [1, 0, 2])
    weights = match.transpose(match.reshape(conv.weight, [conv.groups, outputs // conv.groups, inputs * taps]))
    out = match.reshape(
        match.permute(match.emit(aten.matmul.default, by_group, weights), [1, 0, 2]), [1, tokens, outputs]
    )
    return out if conv.bias is None else match.emit(aten.add.Tensor, out, conv.bias)
