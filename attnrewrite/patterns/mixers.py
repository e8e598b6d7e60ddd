"""How the mixers of hybrid models are found: convolutions in the graph, and scans as whole functions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from attnrewrite.capture.mixers import CatalogueEntry
from attnrewrite.errors import InputError, UnsupportedModel
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import TOKENS, Operands, aten, shape_of
from attnrewrite.patterns.matcher import activation, anything, named, one_of, op, weight
from attnrewrite.patterns.rules import Match, Mismatch, Rule, rule


@dataclass(frozen=True)
class CatalogueRule(Rule):
    """It acts while the model is traced, so its pattern has nothing left to match."""

    entry: CatalogueEntry

    @classmethod
    def of(cls, entry: CatalogueEntry) -> "CatalogueRule":
        return cls(entry.function.__name__, one_of(), lambda match: match.anchor, entry)


def mixer(**ranges: tuple[float, float]) -> Callable[[Callable[..., Any]], Rule]:
    """Make a catalogue entry of a function that is written with `scan`. Give it to `compile` among the rules.

    It takes the place of each of a model's functions that has all of its required parameters. The two are compared on
    random tensors, whose values are normal unless `ranges` gives their parameter a lowest and a highest.
    """

    def make(function: Callable[..., Any]) -> Rule:
        own = inspect.signature(function).parameters
        is_named = all(x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) for x in own.values())
        if not is_named or all(x.default is not x.empty for x in own.values()):
            raise InputError(f"the entry {function.__name__} must name all of its parameters, and require some")
        if unknown := sorted(ranges.keys() - own.keys()):
            raise InputError(f"the entry {function.__name__} has a range for {unknown[0]}, but no such parameter")
        return CatalogueRule.of(CatalogueEntry(function, ranges))

    return make


def scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None, rates: Tensor | None = None
) -> Tensor:
    """Each token multiplies a state S [heads, key, value] by exp(log_decay), adds k ⊗ v, and gives qᵀS in float32.

    Args:
        q, k: [batch, tokens, groups, key]. Neighbouring heads share a group.
        v: [batch, tokens, heads, value], which is also the shape of the result.
        log_decay: [batch, tokens, heads], or [batch, tokens, heads, key] for a decay of each key channel.
        beta: [batch, tokens, heads]. With it, what is added is k ⊗ beta (v - kᵀS), which is the delta rule.
        rates: [heads, key]. It multiplies `log_decay`, and saves making a product that is large.
    """
    log_decay = log_decay[..., None] if log_decay.dim() == 3 else log_decay
    if not _fit_together(q, k, v, log_decay, beta, rates):
        raise UnsupportedModel("the operands of scan do not have the shapes that its docstring gives")
    result: Tensor = ops.scan(*(None if x is None else x.float() for x in (q, k, v, log_decay, beta, rates)))
    return result


def _fit_together(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, rates: Tensor | None) -> bool:
    if any(x.dim() != 4 for x in (q, k, v, decay)):
        return False
    (_, length, groups, key_size), heads = k.shape, v.shape[2]
    return (
        q.shape == k.shape
        and heads % groups == 0
        and k.shape[0] == 1
        and all(x.shape[:3] == (1, length, heads) for x in (v, decay))
        and decay.shape[3] in (1, key_size)
        and (beta is None or beta.shape == v.shape[:3])
        and (rates is None or rates.shape == (heads, key_size))
    )


def _convolved(x: Any) -> Any:
    return named("conv", op.conv1d(x, weight("weight")))


_padded = named("padded", op.pad(activation("x"), anything("padding"), mode="constant", value=one_of(None, 0)))


@rule(one_of(op.slice(_convolved(activation("x")), -1, one_of(0, None), ..., 1), _convolved(_padded)))
def causal_convolution(match: Match) -> Node:
    """A convolution of each channel by itself, padded by its reach on the left, or on both sides and then cut."""
    x, conv, (channels, inputs, taps) = match["x"], Operands(match["conv"]), shape_of(match["weight"])
    if inputs != 1 or shape_of(x) != (1, channels, TOKENS) or conv.stride != [1]:
        raise Mismatch("it does not convolve each channel by itself along the tokens")
    reach = (taps - 1) * conv.dilation[0]
    padding = [*match["padding"], *conv.padding] if "padded" in match else conv.padding
    if not reach or padding != ([reach, 0, 0] if "padded" in match else [reach]):
        raise Mismatch(f"it is not padded by its reach of {reach}")
    if shape_of(match.anchor) != shape_of(x):
        raise Mismatch("it is not cut to the length")
    by_channel = match.reshape(match["weight"], [channels, taps])
    out = match.emit(ops.causal_conv, match.transpose(x), by_channel, conv.dilation[0])
    return match.transpose(out if conv.bias is None else match.emit(aten.add.Tensor, out, conv.bias))
