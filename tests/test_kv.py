"""Caches of integers: each kernel against a float64 formula, and then whole models."""

import copy
import math
from functools import cache, partial

import pytest
import torch

import attnrewrite
from attnrewrite import InputError, Plan, PlanError
from attnrewrite.backends import load_backend
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.backends.torch import TorchBackend
from attnrewrite.expr.expressions import K, Q
from attnrewrite.passes.kv import IntegerCache
from tests.batching import Caller, bytes_for, random_load, tokens
from tests.helpers import DEVICE, assert_close, in_chunks, mean_kl, own_logits, random_ids, shared_model
from tests.single_layer import dense, feed, make_spec, random_qkv, single_layer, widths, with_latent
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("capture_each_model_once")
CHUNKS = [3, 1, 1, 40, 1, 90, 1, 7, 1]
"""The exact ring goes round in a chunk and in single steps."""
CASES = {
    "int8": (make_spec(size=64), IntegerCache(8, 0)),
    "int4": (make_spec(size=64), IntegerCache(4, 32)),
    "odd sizes, all rounded": (make_spec(3, 1, 24, 10), IntegerCache(4, 0)),
    "spans, two sinks": (make_spec(sinks=2, spans=(9, 70, 50, 50), softcap=5.0), IntegerCache(4, 20)),
    "window, many sinks": (make_spec(sinks=9, span=60, slopes=(0.1, 0.2, 0.0, 0.05)), IntegerCache(8, 1)),
    "own window": (make_spec(native_window=40), IntegerCache(4, 5)),
    "latent": (with_latent(make_spec(4, 4, 24, 16), 40, 8), IntegerCache(4, 32)),
}
INT4 = {"kv": {"format": "int4", "exact": 8}}


def on_a_grid(x, bits):
    """Rounded to a grid from each vector's least entry to its largest."""
    least = x.amin(-1, keepdim=True).bfloat16().float()
    step = ((x.amax(-1, keepdim=True) - least) / (2**bits - 1)).bfloat16().float()
    return ((x - least) / step).round().clamp(0, 2**bits - 1) * step + least


def rotated_and_back(x, rounding):
    size = math.gcd(x.shape[-1], 128)
    signs = [[(-1) ** ((i & j).bit_count() + (i & i >> 1).bit_count()) for j in range(size)] for i in range(size)]
    matrix = torch.block_diag(*[torch.tensor(signs).double()] * (x.shape[-1] // size))
    return (rounding((x.double() @ matrix).float()).double() @ matrix.inverse()).float()


def inputs(spec, batch=1):
    """On a grid, so that a rotation is exact in any order of sums, and every backend chooses the same codes."""
    return (random_qkv(spec, batch, sum(CHUNKS)) * 16).round() / 16


def expected(spec, kv, qkv, rounding=None, **options):
    rounding = rounding or partial(on_a_grid, bits=kv.bits)
    sizes = [(spec.latent_size, 1), (spec.shared_size, 1)] if spec.latent_size else []
    sizes = sizes or [(spec.key_size, spec.kv_heads), (spec.value_size, spec.kv_heads)]
    q, *stored = qkv.split([widths(spec)[0], *(size * heads for size, heads in sizes)], -1)
    parts = [
        rotated_and_back(x.unflatten(-1, (n, -1)), rounding).flatten(2) for x, (_, n) in zip(stored, sizes, strict=True)
    ]

    def reads_rounded(t, j):
        return (t - j >= kv.recent) & (j >= (max(4, spec.sinks) if kv.recent else 0))

    return dense(spec, qkv, rounded=torch.cat([q, *parts], -1), reads_rounded=reads_rounded, **options)


def run(backend, spec, qkv, **options):
    device = DEVICE if backend == "triton" else torch.device("cpu")
    chosen = {"reference": ReferenceBackend, "c++": TorchBackend}.get(backend, lambda: load_backend(backend, device))()
    return feed(single_layer(spec, chosen, qkv.dtype, device, fuse=backend == "c++", **options), qkv, CHUNKS)


TRITON = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.mark.parametrize("backend", ["reference", "torch", TRITON])
@pytest.mark.parametrize("case", CASES)
def test_attention_reads_codes_and_exact_tokens_by_position(backend, case):
    spec, kv = CASES[case]
    qkv = inputs(spec, 1 if backend == "triton" else 2)
    wanted = expected(spec, kv, qkv)
    assert_close(run(backend, spec, qkv, kv=kv), wanted, 2e-5)
    assert (wanted - dense(spec, qkv)).abs().max() > 2e-3, "rounding must show"


@pytest.mark.parametrize("case", ["int8", "int4", "own window", "spans, two sinks", "latent"])
def test_so_do_the_native_kernels(case, only_our_kernels):
    spec, kv = CASES[case]
    qkv = inputs(spec, 2)
    assert_close(run("c++", spec, qkv, kv=kv), expected(spec, kv, qkv), 2e-5)


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_a_mask_with_gaps_and_sink_logits(backend):
    spec, kv, logits = make_spec(mask=((Q - K) % 3).equals(1)), IntegerCache(4, 10), torch.tensor([0.0, 1.0, -2.0, 3.0])
    wanted = expected(spec, kv, inputs(spec), sink_logits=logits, mask_mod=lambda b, h, q, k: (q - k) % 3 == 1)
    assert_close(run(backend, spec, inputs(spec), kv=kv, sink_logits=logits), wanted, 2e-5)


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_fewer_sinks_than_exact_first_tokens_under_cache_positions(backend):
    spec, options = make_spec(sinks=2, span=50, cache_positions=True), {"kv": IntegerCache(8, 12), "rope": "half"}
    got, wanted = (run(name, spec, inputs(spec), **options) for name in (backend, "reference"))
    # Until the window is full a real sink query equals the usual one, and this one does not.
    assert_close(got[:, 52:], wanted[:, 52:], 2e-3)


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_bfloat16(backend):
    spec, kv = CASES["int8"]
    assert_close(run(backend, spec, inputs(spec).bfloat16(), kv=kv), dense(spec, inputs(spec)), 0.05)


@cache
def compiled():
    return attnrewrite.compile(shared_model("llama"), INT4)


def test_a_model_stays_close_and_chunks_change_little():
    model, ids = shared_model("llama"), random_ids(2, 150)
    exact, whole = own_logits(model, ids), compiled()(ids).logits
    assert_close(whole[:, :12], exact[:, :12])
    assert mean_kl(whole, in_chunks(compiled(), ids, CHUNKS)) < 2e-3
    assert 0 < 20 * mean_kl(exact, attnrewrite.compile(model, "int8")(ids).logits) < mean_kl(exact, whole) < 0.1


def test_fuse_changes_little():
    model, ids = tiny_model("llama", num_hidden_layers=1), random_ids(1, 80)
    fused = in_chunks(attnrewrite.compile(model, INT4 | {"fuse": True}), ids, [70] + [1] * 9)
    assert mean_kl(attnrewrite.compile(model, INT4)(ids).logits, fused) < 1e-4


def test_the_bytes_are_the_codes_their_ranges_and_one_page_of_exact_tokens():
    fast, heads, size = compiled(), 2 * 2 * 2, 16
    nbytes = fast(random_ids(1, 256), logits_to_keep=1).past_key_values.nbytes
    assert nbytes == fast.report.to_dict(256)["cache_bytes"] == heads * (256 * (size // 2 + 4) + 64 * size * 4)
    assert [(layer.cache_dtype, layer.mask) for layer in fast.report.layers] == [("int4", "causal, 8 exact")] * 2


def test_a_saved_cache_goes_on_alike_and_opens_under_no_other_format(tmp_path):
    fast, ids, path = compiled(), random_ids(2, 100), tmp_path / "cache.safetensors"
    cache = fast(ids[:, :90]).past_key_values
    cache.save(path)
    assert torch.equal(fast(ids[:, 90:], cache=fast.load_cache(path)).logits, fast(ids[:, 90:], cache=cache).logits)
    for other in (None, "int4", {"kv": {"format": "int8", "exact": 8}}):
        with pytest.raises(InputError, match="another plan"):
            attnrewrite.compile(shared_model("llama"), other).load_cache(path)


def test_beams_and_drafts():
    fast, ids, options = compiled(), random_ids(1, 20).repeat(1, 4), {"max_new_tokens": 10, "eos_token_id": None}
    assert torch.equal(fast.generate(ids, prompt_lookup_num_tokens=5, **options), fast.generate(ids, **options))
    beams = fast.generate(ids, num_beams=3, output_scores=True, return_dict_in_generate=True, **options)
    scores = fast(beams.sequences).logits[0, 79:-1].log_softmax(-1).gather(1, beams.sequences[0, 80:, None])
    assert_close(beams.sequences_scores, scores.mean()[None], 2e-3)


@pytest.mark.parametrize("window", [None, {"size": [[20, "full"], 70], "sinks": 2}])
def test_the_pool_holds_codes_and_reuses_them(window):
    fast = attnrewrite.compile(shared_model("llama"), INT4 | {"window": window})
    caller = Caller(fast, 3 * bytes_for(fast, 320), most_running=4)
    caller.run(tokens(150))
    assert caller.run(tokens(150) + tokens(9, 1)).cached == 128
    random_load(caller, 0, jobs=6, longest=320)
    caller.check_logits()


def test_a_latent_is_cached_as_codes():
    model, ids = tiny_model("deepseek_v3", kv_lora_rank=40, num_hidden_layers=1), random_ids(1, 64)
    result = attnrewrite.compile(model, {"kv": {"format": "int8"}, "buckets": {"size": 64}})(ids)
    assert result.past_key_values.nbytes == 64 * (40 + 8 + 2 * 4)
    assert 0 < mean_kl(own_logits(model, ids), result.logits) < 1e-3


def test_verify():
    result = attnrewrite.verify(shared_model("llama"), INT4 | {"buckets": {"size": 80}}, length=100)
    assert result.ok and result.cost.exact_tokens == 12 and result.cost.kl > 1e-4


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"kv": {}}, "kv.format is missing"),
        ({"kv": {"format": "int2"}}, "choose one of int8, int4"),
        ({"kv": {"format": "FP8"}}, "set fp8.kv = true"),
        ({"kv": {"format": "int4", "exact": -1}}, "kv.exact"),
        ({"kv": {"format": "int8"}, "fp8": {"kv": True}}, r"both \[kv\] and \[fp8\]"),
    ],
)
def test_bad_sections(plan, message):
    with pytest.raises(PlanError, match=message):
        Plan.load(plan)


def test_an_odd_head_names_the_way_out():
    with pytest.raises(PlanError, match=r'heads of 5\. Use kv\.format = "int8"'):
        single_layer(make_spec(size=5), TorchBackend(), kv=IntegerCache(4, 0))


@pytest.mark.parametrize("outlier", ["key bias", "quick key bias", "value bias", "norm"])
@pytest.mark.parametrize(("size", "formats"), [(10, ["int8", "int4"]), (300, ["float32", "int4"])])
@pytest.mark.first_cases(4)
def test_a_layer_with_a_large_bias_or_channel_gets_more_bits(outlier, size, formats):
    """No query or output reads the channel, so it changes nothing but the rounding."""
    model = tiny_model("qwen3" if outlier == "norm" else "qwen2", initializer_range=0.12)
    attention, ids, channel = model.model.layers[0].self_attn, random_ids(1, 200), 0 if "quick" in outlier else 7
    for weight in attention.q_proj.parameters():
        weight.view(4, 2, 8, *weight.shape[1:])[:, :, channel] = 0
    attention.o_proj.weight.view(-1, 4, 16)[..., channel] = 0

    def kl():
        fast = attnrewrite.compile(copy.deepcopy(model), "int4")
        return mean_kl(own_logits(model, ids), in_chunks(fast, ids, [150])), [x.cache_dtype for x in fast.report.layers]

    plain, usual = kl()
    large = attention.k_norm.weight if outlier == "norm" else getattr(attention, f"{outlier.split()[-2][0]}_proj").bias
    large.view(-1, 16)[:, channel] = 4 * size
    divergence, chosen = kl()
    assert (usual, chosen) == (["int4"] * 2, formats) and divergence < 2 * plain
