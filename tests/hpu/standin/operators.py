"""Habana's attention kernels and FP8 operators. They are torch ops, so a graph holds each as one node."""

import math
import re
import warnings
from contextlib import contextmanager

import torch

from tests.hpu.standin.card import cards, require

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WIDE = (torch.float32, torch.bfloat16)
_library = torch.library.Library("hpu", "DEF")
_SCALES = {"": "Tensor?", ".scalar": "float", ".scalar_list": "float[]"}


@contextmanager
def index_copy_for_fp8():
    """Gaudi's `index_copy_` takes FP8, and the CPU's does not."""

    def index_copy_(target, axis, index, source):
        require(target.dtype == source.dtype, "index_copy_ takes one dtype")
        into, values = (x.view(torch.uint8) if x.dtype in (E4M3, E5M2) else x for x in (target, source))
        torch.index_copy(into, axis, index, values, out=into)
        return target

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
            library.impl("index_copy_", index_copy_, "CPU")
        yield


def _operator(schema, shapes, others=(".scalar", ".scalar_list")):
    """SCALE stands for an optional tensor, a float or a list of floats, with an overload each.

    As in the bridge's schemas, the kinds cannot be mixed, and only a tensor may be None or left out.
    """

    def register(function):
        def counted(*args):
            cards[-1].calls[function.__name__] += 1
            return function(*args)

        for overload in ("", *others) if "SCALE" in schema else ("",):
            name = function.__name__ + overload
            required = re.sub(r"(SCALE \w+)=None", r"\1", schema) if overload else schema
            _library.define(name + required.replace("SCALE", _SCALES[overload]))
            _library.impl(name, counted, "CPU")
            torch.library.register_fake(f"hpu::{name}", shapes, lib=_library)
        return getattr(torch.ops.hpu, function.__name__)

    return register


def _factor(scale, shape=None):
    scale = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32)
    require(shape is None or math.prod(shape) == scale.numel(), "scale_shape does not match the scale")
    return scale if shape is None else scale.reshape(shape)


def _saturated(x, dtype=E4M3):
    largest = cards[-1].fp8_max if dtype == E4M3 else 57344
    return x.clamp(-largest, largest).to(dtype)


def _values(x):
    require(x.dtype in (E4M3, E5M2), f"expected FP8, not {x.dtype}")
    wide = x.float()
    require(x.dtype == E5M2 or bool((wide.abs() <= cards[-1].fp8_max).all()), "a value is beyond this chip's FP8")
    return wide


def _cast_shapes(x, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(() if is_amax else (0,), dtype=torch.float32)


@_operator(
    "(Tensor input, SCALE scale=None, bool stochastic_rounding=False, bool is_amax=False, ScalarType? dtype=None, "
    "int[]? scale_shape=None) -> (Tensor, Tensor)",
    _cast_shapes,
)
def cast_to_fp8_v2(x, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    require(dtype in (E4M3, E5M2), "dtype must be an FP8 type")
    require(x.dtype in WIDE or (x.dtype == dtype and not is_amax), f"cannot cast {x.dtype} like this")
    require(not stochastic_rounding, "the stand-in has no stochastic rounding")
    amax = x.float().abs().max() if is_amax else torch.empty(0)
    return _saturated(x.float() * _factor(scale, scale_shape), dtype).contiguous(), amax


@_operator(
    "(Tensor input, SCALE scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    lambda x, scale, out_dtype, scale_shape=None: x.new_empty(x.shape, dtype=out_dtype),
)
def cast_from_fp8(x, scale, out_dtype, scale_shape=None):
    require(out_dtype in WIDE, f"cannot cast to {out_dtype}")
    return (_values(x) * _factor(scale, scale_shape)).to(out_dtype).contiguous()


def _gemm_shape(a, trans_a, b, trans_b, d, out_dtype, *_):
    return a.new_empty(*a.shape[:-2], a.shape[-1 if trans_a else -2], b.shape[-2 if trans_b else -1], dtype=out_dtype)


@_operator(
    "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, SCALE A_scale_inv=None, "
    "SCALE B_scale_inv=None, Tensor? bias=None, bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
    _gemm_shape,
)
def fp8_gemm_v2(a, trans_a, b, trans_b, d, dtype, a_scale=None, b_scale=None, bias=None, accumulate=False, shape=None):
    require(dtype in WIDE, f"cannot multiply into {dtype}")
    require(d is not None or not accumulate, "accumulate needs D")
    rows, outputs = a.shape[-1 if trans_a else -2], b.shape[-2 if trans_b else -1]
    require(_factor(a_scale).numel() == 1 or _factor(a_scale).shape == (rows, 1), "A has one scale, or [tokens, 1]")
    require(
        _factor(b_scale, shape).numel() == 1 or _factor(b_scale, shape).shape == (outputs,), "B has one scale, or [out]"
    )
    a, b = _values(a), _values(b)
    out = (a.mT if trans_a else a) @ (b.mT if trans_b else b) * _factor(a_scale) * _factor(b_scale, shape)
    return (out + (0 if bias is None else bias) + (d if accumulate else 0)).to(dtype)


def _probabilities(q, k, mask, mask_dtype, dropout, causal, scale, mode):
    require(mode.lower() in ("none", "fast"), f"unknown softmax_mode {mode}")
    require(dropout == 0, "the stand-in has no dropout")
    require(q.shape[-3] % k.shape[-3] == 0, "the KV heads do not divide the query heads")
    require(not (causal and mask is not None), "is_causal together with a mask")
    require(not causal or q.shape[-2] == k.shape[-2], "is_causal is top-left aligned, and the lengths differ")
    cards[-1].attended.append(tuple(k.shape))
    scores = q @ _repeated(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    elif mask is not None:
        require(mask.dim() == 4 or q.shape[-3] == k.shape[-3], "grouped heads need a 4-D mask")
        require(mask.dim() != 4 or len(mask) == len(q), "a mask that broadcasts over the batch is untested")
        require(mask.dtype in (torch.bool, mask_dtype), f"the mask must be bool or {mask_dtype}")
    if mask is not None:
        bias = torch.where(mask, 0.0, -1e9) if mask.dtype == torch.bool else mask.float()
        require(bool((bias > -1e8).any(-1).all()), "a query is fully masked")
        require(bool(bias.isfinite().all()), "an infinite mask can break the softmax")
        scores = scores + bias
    return scores.softmax(-1)


def _repeated(x, q):
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float? scale, str mode"


@_operator(f"({_ATTENTION}) -> Tensor", lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]))
def sdpa(q, k, v, mask, *options):
    require(q.dtype in WIDE and q.dtype == k.dtype == v.dtype, "attention takes float32 or bfloat16 throughout")
    return (_probabilities(q.float(), k.float(), mask, q.dtype, *options) @ _repeated(v.float(), q)).to(q.dtype)


def _fp8_sdpa_shapes(q, k, v, *rest):
    out = q.new_empty(*q.shape[:-1], v.shape[-1], dtype=torch.bfloat16 if rest[-1] is None else E4M3)
    return out, q.new_empty(1, dtype=torch.float32), q.new_empty(1, dtype=torch.float32)


@_operator(
    f"({_ATTENTION}, SCALE d_q, SCALE d_k, SCALE d_v, SCALE q_s, SCALE d_s, SCALE q_o) -> (Tensor, Tensor, Tensor)",
    _fp8_sdpa_shapes,
    others=(".scalar",),
)
def fp8_sdpa(q, k, v, mask, dropout, causal, scale, mode, *scales):
    require(q.dtype == k.dtype == v.dtype == E4M3, "FP8 attention takes E4M3")
    require(all(x is not None for x in scales[:-1]), "a scale is missing")
    d_q, d_k, d_v, q_s, d_s, q_o = factors = [_factor(x) for x in scales]
    require(all(x.dtype == torch.float32 for x in scales if torch.is_tensor(x)), "a scale must be float32")
    require(all(x.numel() == 1 for x in factors), "each scale must be one number")
    weights = _probabilities(_values(q) * d_q, _values(k) * d_k, mask, torch.bfloat16, dropout, causal, scale, mode)
    out = (_saturated(weights * q_s).float() * d_s) @ _repeated(_values(v) * d_v, q)
    return out.bfloat16() if scales[-1] is None else _saturated(out * q_o), weights.max()[None], out.abs().max()[None]


def _check_lengths(lengths, causal, mask, training):
    if lengths is not None:
        require(causal and mask is None and not training, "valid_seq_len is for causal inference", AssertionError)
        raise NotImplementedError("the stand-in has no valid_seq_len")


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        mask=None,
        dropout=0.0,
        causal=False,
        scale=None,
        mode="None",
        recompute=None,
        lengths=None,
        padding="left",
        return_dropout_mask=False,
        return_probabilities=False,
        /,
    ):
        """Later releases add `window_size` and `sink`, which one path of theirs ignores. They are refused."""
        mode, recompute = mode.lower(), recompute is None or recompute
        training = q.requires_grad or k.requires_grad or v.requires_grad
        _check_lengths(lengths, causal, mask, training)
        require(not (return_dropout_mask and recompute), "no dropout mask with recompute", AssertionError)
        require(not (return_probabilities and training), "no probabilities in training", AssertionError)
        require(not (mode == "fast" and recompute and training and not causal), "no fast softmax here", AssertionError)
        require(not (return_dropout_mask or return_probabilities), "the stand-in has one output", NotImplementedError)
        return sdpa(q, k, v, mask, dropout, causal, scale, mode)


def fp8_fused_sdpa(
    q,
    k,
    v,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    softmax_mode="None",
    d_scale_q=None,
    d_scale_k=None,
    d_scale_v=None,
    q_scale_s=None,
    q_scale_o=None,
    d_scale_s=None,
    is_amax_s=False,
    is_amax_o=False,
    valid_seq_len=None,
    seq_padding_type="left",
    recompute=None,
):
    _check_lengths(valid_seq_len, is_causal, attn_mask, q.requires_grad)
    needs_recompute = attn_mask is not None or q_scale_o is not None or isinstance(d_scale_q, float)
    require(recompute is not False or not needs_recompute, "masks, float scales and an FP8 output need recompute")
    scales = (d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s, q_scale_o)
    return fp8_sdpa(q, k, v, attn_mask, dropout_p, is_causal, scale, softmax_mode.lower(), *scales)
