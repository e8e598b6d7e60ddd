"""The stand-in's own behaviour. A refusal that is missing here would let the backend's tests pass in vain."""

import pytest
import torch
from torch import nn

from tests.hpu.gaudi import CHIPS, ON_CARD

if ON_CARD:
    pytest.skip("the stand-in would take the names of the bridge's operators", allow_module_level=True)

from tests.hpu.standin import running
from tests.hpu.standin.operators import E4M3, E5M2, FusedSDPA, fp8_fused_sdpa

ops = torch.ops.hpu
Q, K, V = (torch.randn(2, heads, 3, 8, generator=torch.Generator().manual_seed(heads)) for heads in (4, 2, 2))
Q8, K8, V8 = (x.to(E4M3) for x in (Q, K, V))
MASK, LENGTHS = torch.zeros(2, 1, 3, 3), torch.tensor([3, 3])
TRAINED = Q.clone().requires_grad_()
INDEX = torch.tensor([1])
NUMBERS = {"d_scale_q": 2.0, "d_scale_k": 0.5, "d_scale_v": 4.0, "q_scale_s": 16.0, "d_scale_s": 1 / 16}
SCALES = {name: torch.tensor([number]) for name, number in NUMBERS.items()}
sdpa = FusedSDPA.apply


def compiled(function):
    return torch.compile(function, backend="hpu_backend", dynamic=False)


@pytest.mark.parametrize("dynamo", [True, False])
def test_hpu_backend_counts_shapes_and_refuses_float64(dynamo):
    with running("GAUDI2", dynamo) as card:
        doubled = compiled(lambda x: x * 2)
        assert all(torch.equal(doubled(x), x + x) for x in (Q, K, V + 1))
        assert card.compilations == 2
        with pytest.raises(RuntimeError, match="float64"):
            compiled(lambda x: x.double().float())(Q)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.double(), "float64"),
        (lambda x: x * x.sum().item(), "host"),
        (lambda x: x.nonzero(), "host"),
        (lambda x: x[x > 0], "host"),
        (lambda x: x.tolist(), "host"),
        (lambda x: x + torch.tensor(1), "host"),
        (lambda x: x.to(E4M3).index_put_((INDEX,), Q8[:1]), "no FP8"),
        (lambda x: torch.where(x > 0, x.to(E4M3), x.to(E4M3)), "no FP8"),
        (lambda x: x.to(E4M3).new_zeros(()), "no FP8"),
        (lambda x: (x > 0) * (x > 1), "no BOOL"),
        (lambda x: x.lgamma(), "not in the stand-in's copy"),
        (lambda x: x.index_put_((INDEX,), Q[:1]), "copy the whole input"),
        (lambda x: x.view(-1).index_copy_(0, INDEX, torch.ones(1)), "copy the whole input"),
    ],
)
def test_a_graph_refuses(function, message):
    with running("GAUDI2"), pytest.raises(RuntimeError, match=message):
        compiled(function)(Q.clone())


def fp8_sdpa(**changes):
    return fp8_fused_sdpa(**{"q": Q8, "k": K8, "v": V8} | SCALES | changes)


DEFAULTS = (None, 0.0, False, None, "None", True, None, "left", False, False)
REFUSALS = {
    "keyword": (lambda: sdpa(Q, K, V, scale=1.0), TypeError, "positional"),
    "window_size": (lambda: sdpa(Q, K, V, *DEFAULTS, (4, 0)), TypeError, "positional"),
    "None as a mode": (lambda: sdpa(Q, K, V, None, 0.0, False, None, None), AttributeError, "lower"),
    "unknown mode": (lambda: sdpa(Q, K, V, None, 0.0, False, None, "fp32"), RuntimeError, "softmax_mode"),
    "indivisible heads": (lambda: sdpa(Q[:, :3], K, V), RuntimeError, "divide"),
    "2-D mask": (lambda: sdpa(Q, K, V, MASK[0, 0]), RuntimeError, "4-D"),
    "one mask for the batch": (lambda: sdpa(Q, K, V, MASK[:1]), RuntimeError, "batch"),
    "causal and a mask": (lambda: sdpa(Q, K, V, MASK, 0.0, True), RuntimeError, "together"),
    "causal decode": (lambda: sdpa(Q[:, :, :1], K, V, None, 0.0, True), RuntimeError, "top-left"),
    "float16": (lambda: sdpa(Q.half(), K.half(), V.half()), RuntimeError, "bfloat16"),
    "mask dtype": (lambda: sdpa(Q, K, V, MASK.bfloat16()), RuntimeError, "mask must"),
    "masked query": (lambda: sdpa(Q, K, V, MASK.index_fill(2, torch.tensor(1), -1e9)), RuntimeError, "fully masked"),
    "masked by booleans": (lambda: sdpa(Q, K, V, MASK.bool()), RuntimeError, "fully masked"),
    "-inf": (lambda: sdpa(Q, K, V, MASK.index_fill(3, torch.tensor(1), -torch.inf)), RuntimeError, "infinite"),
    "lengths, not causal": (lambda: sdpa(Q, K, V, *DEFAULTS[:6], LENGTHS), AssertionError, "valid_seq_len"),
    "lengths and a mask": (lambda: sdpa(Q, K, V, MASK, 0.0, True, *DEFAULTS[3:6], LENGTHS), AssertionError, "valid"),
    "lengths, training": (lambda: sdpa(TRAINED, K, V, None, 0.0, True, *DEFAULTS[3:6], LENGTHS), AssertionError, "val"),
    "dropout mask": (lambda: sdpa(Q, K, V, *DEFAULTS[:8], True), AssertionError, "dropout mask"),
    "probabilities": (lambda: sdpa(TRAINED, K, V, *DEFAULTS[:9], True), AssertionError, "probabilities"),
    "fast training": (lambda: sdpa(TRAINED, K, V, *DEFAULTS[:4], "fast"), AssertionError, "fast"),
    "from float16": (lambda: ops.cast_to_fp8_v2(Q.half(), None, False, False, E4M3), RuntimeError, "float16"),
    "no dtype": (lambda: ops.cast_to_fp8_v2(Q, 1.0), RuntimeError, "dtype"),
    "amax of FP8": (lambda: ops.cast_to_fp8_v2(Q8, None, False, True, E4M3), RuntimeError, "cannot cast"),
    "between FP8s": (lambda: ops.cast_to_fp8_v2(Q8, None, False, False, E5M2), RuntimeError, "cannot cast"),
    "scale_shape": (lambda: ops.cast_from_fp8(Q8, [1.0] * 8, torch.float32, [4]), RuntimeError, "scale_shape"),
    "to float16": (lambda: ops.cast_from_fp8(Q8, None, torch.float16), RuntimeError, "float16"),
    "448": (lambda: ops.cast_from_fp8(torch.tensor(448.0).to(E4M3), None, torch.float32), RuntimeError, "beyond"),
    "no D": (lambda: ops.fp8_gemm_v2(K8, False, V8, True, None, torch.float32, accumulate=True), RuntimeError, "D"),
    "gemm shapes": (lambda: ops.fp8_gemm_v2(K8, False, V8, False, None, torch.float32), RuntimeError, "size"),
    "two kinds of scale": (
        lambda: ops.fp8_gemm_v2(K8, False, V8, True, None, torch.float32, [1.0], torch.ones(2, 2)),
        RuntimeError,
        "schema",
    ),
    "a number and None": (
        lambda: ops.fp8_gemm_v2(K8, False, V8, True, None, torch.float32, 2.0),
        RuntimeError,
        "schema",
    ),
    "numbers, but none for the output": (lambda: fp8_sdpa(**NUMBERS), RuntimeError, "schema"),
    "a number among tensors": (lambda: fp8_sdpa(d_scale_k=0.5), RuntimeError, "schema"),
    "bfloat16 scale": (lambda: fp8_sdpa(d_scale_k=torch.ones(1).bfloat16()), RuntimeError, "float32"),
    "wide FP8 attention": (lambda: fp8_sdpa(q=Q), RuntimeError, "E4M3"),
    "missing scale": (lambda: fp8_sdpa(d_scale_s=None), RuntimeError, "missing"),
    "scale for each head": (lambda: fp8_sdpa(**dict.fromkeys(SCALES, torch.ones(2))), RuntimeError, "one number"),
    "float32 mask": (lambda: fp8_sdpa(attn_mask=MASK), RuntimeError, "mask must"),
    "no recompute": (lambda: fp8_sdpa(attn_mask=MASK.bfloat16(), recompute=False), RuntimeError, "recompute"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_an_operator_refuses(card, case):
    call, error, message = REFUSALS[case]
    with pytest.raises(error, match=message):
        call()


def test_attention_equals_torchs_own(card):
    own = nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(sdpa(Q, K, V, None, 0.0, True), own(Q, K, V, is_causal=True, enable_gqa=True))
    out, largest, _ = fp8_sdpa(is_amax_s=True)
    assert (out.dtype, largest.shape, fp8_sdpa(**NUMBERS, q_scale_o=1.0)[0].dtype) == (torch.bfloat16, (1,), E4M3)
    expected = own(Q8.float() * 2, K8.float() / 2, V8.float() * 4, enable_gqa=True)
    assert (out - expected).norm() < expected.norm() / 16  # The most that three bits of mantissa lose.


def test_fp8_operators_multiply_and_saturate(chip):
    with running(chip):
        narrow, amax = ops.cast_to_fp8_v2(torch.tensor([8.5, 9.5, -500]), 2.0, False, True, E4M3)
        assert (narrow.float().tolist(), amax.item()) == ([16, 20, -CHIPS[chip]], 500)
        assert ops.cast_to_fp8_v2(Q, None, False, False, E4M3)[1].numel() == 0
        assert ops.cast_from_fp8(narrow, torch.tensor(0.5), torch.bfloat16).tolist() == [8, 10, -CHIPS[chip] / 2]
        row = narrow[None, :2]
        assert ops.fp8_gemm_v2(row, False, row, True, None, torch.float32, 2.0, 3.0).item() == 6 * (16**2 + 20**2)
