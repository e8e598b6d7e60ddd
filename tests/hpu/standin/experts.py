"""Habana's fused experts, in the two overloads that take the gate and up matrices as one."""

from functools import partial

import torch
from torch.nn import functional

from tests.hpu.standin.card import cards, require
from tests.hpu.standin.operators import E4M3, WIDE, _saturated, _values

_library = torch.library.Library("hpu", "FRAGMENT")
_ACTIVATIONS = {"silu": functional.silu, "relu": functional.relu, "gelu": partial(functional.gelu, approximate="tanh")}
_FIRST = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3"
_LAST = "bool permuted_weights, str activation, int experts_min, int experts_max"
_SCALES = "Tensor d_scale_hidden_states, Tensor[] d_scale_w12, Tensor[] d_scale_w3"


def wide(x, table, shares, w12, w3, *options):
    require(x.dtype in WIDE and all(w.dtype == x.dtype for w in (shares, *w12, *w3)), "experts take one wide dtype")
    return _mixed(x.float(), table, shares, w12, w3, lambda inner: inner, *options)


def fp8_dynamic(x, table, shares, w12, w3, x_scale, w12_scales, w3_scales, *options):
    require(all(w.dtype == E4M3 for w in (x, *w12, *w3)), "the caller casts the tokens, and the weights are E4M3")
    require(x_scale.shape == (len(x), 1), "the dynamic scale is [T, 1]")
    for weight, scale in zip((*w12, *w3), (*w12_scales, *w3_scales), strict=True):
        require(scale.numel() == 1 or scale.shape == weight.shape[:1], "a weight has one scale, or one an output")

    def rounded(inner):
        scale = inner.abs().amax(-1, keepdim=True).clamp(min=1e-20) / cards[-1].fp8_max
        return _saturated(inner / scale).float() * scale

    w12, w3 = (
        [_values(w) * s.view(-1, 1) for w, s in zip(*pair, strict=True)]
        for pair in ((w12, w12_scales), (w3, w3_scales))
    )
    return _mixed(_values(x) * x_scale, table, shares, w12, w3, rounded, *options)


def _mixed(x, table, shares, w12, w3, between, permuted, activation, lowest, highest):
    cards[-1].calls["mixture_of_experts"] += 1
    require(x.dim() == 2 and table.dtype == torch.int64, "tokens are [T, H], and the table is int64")
    require(table.shape == shares.shape == (len(x), table.shape[-1]), "the table and its weights are [T, k]")
    require(shares.dtype in WIDE, "the router's weights are in the model's dtype")
    require(highest - lowest + 1 == len(w12) == len(w3), "experts_min and experts_max are inclusive")
    require(activation in _ACTIVATIONS, f"unknown activation {activation}")
    out = torch.zeros_like(x)
    for expert, (both, down) in enumerate(zip(w12, w3, strict=True), lowest):
        gate, up = (x @ (both.T if permuted else both).float()).chunk(2, -1)
        result = between(_ACTIVATIONS[activation](gate) * up) @ (down.T if permuted else down).float()
        out += result * (shares.float() * (table == expert)).sum(-1, keepdim=True)
    return out.to(shares.dtype)


for overload, middle, function in (
    ("fused_weights", "", wide),
    ("fp8_fused_weights_dynamic", f"{_SCALES}, ", fp8_dynamic),
):
    name = f"mixture_of_experts.{overload}"
    _library.define(f"{name}({_FIRST}, {middle}{_LAST}) -> Tensor")
    _library.impl(name, function, "CPU")
    _library.impl(name, lambda x, table, shares, *_: shares.new_empty(x.shape), "Meta")
