"""Each backend's attention against a dense float64 formula."""

import math
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnrewrite
from attnrewrite.backends import load_backend
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.backends.pages import Pages
from attnrewrite.backends.source import recent_keys
from attnrewrite.backends.torch.native import NativeAttention
from attnrewrite.backends.triton import TritonBackend
from attnrewrite.backends.triton.launch import Side, TritonAttention
from attnrewrite.backends.triton.target import Target, find_target
from attnrewrite.expr.expressions import OPS, SCORE, H, K, Q, apply, lookup, steps, where
from attnrewrite.expr.formula import Formula
from attnrewrite.ir.specs import FULL, PAGE, Retention
from attnrewrite.plan.precision import LayerFp8
from tests.every_op import PAIRS, each_op_once, special_cases
from tests.helpers import DEVICE, assert_close, shared_model, through_fp8, unwritten
from tests.hpu.standin import running
from tests.portable import PortableBackend
from tests.single_layer import dense, feed, make_spec, pool_of, random_qkv, single_layer, widths, with_latent

pytestmark = pytest.mark.gpu
on_each_backend = pytest.mark.parametrize("name", ["torch", "triton"])
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA card")
needs_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="the kernel is for CPUs")
on_each_generated_kernel = pytest.mark.parametrize("name", ["triton", pytest.param("native", marks=needs_cpu)])
PADDING = {
    "reference": ReferenceBackend,
    "portable": PortableBackend,
    "hpu": lambda: load_backend("hpu", torch.device("cpu")),
}


@pytest.fixture
def without_inductor(monkeypatch):
    """`fuse` then only brings in the C++ kernels."""
    monkeypatch.setattr("attnrewrite.backends.lowering.fused", lambda graph, *_: graph)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def layer(name, spec, **options):
    if name == "native":
        return layer("torch", spec, fuse=True, **options)
    if name in PADDING:
        return single_layer(spec, PADDING[name](), **options)
    backend = load_backend(name, DEVICE)
    if name == "triton" and backend.target.interpreted:
        backend = TritonBackend(Target(None, processors=8))  # As if on a card, so that decoding splits its keys.
    return single_layer(spec, backend, device=DEVICE, **options)


@on_each_backend
@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 2), (9, 3), (14, 2), (8, 1), (71, 1)])
def test_any_group_size(name, heads, kv_heads):
    spec = make_spec(heads, kv_heads)
    qkv = random_qkv(spec, 1, 130 if heads < 71 else 20)
    assert_close(feed(layer(name, spec), qkv, [112, 17, 1] if heads < 71 else [1] * 20), dense(spec, qkv))


def test_heads_that_do_not_divide_are_rejected():
    with pytest.raises(AssertionError, match="do not fit"):
        layer("triton", make_spec(3, 2))


@on_each_backend
@pytest.mark.parametrize("size", [8, 40, 80, 96, 256, 512])
def test_any_head_size(name, size):
    spec = make_spec(size=size)
    qkv = random_qkv(spec, 1, 38)
    assert_close(feed(layer(name, spec), qkv, [33] + [1] * 5), dense(spec, qkv))


@on_each_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_long_decode_with_split_keys(name, dtype, tolerance):
    spec = make_spec(2, 1, 64, sinks=3, spans=(700, FULL))
    qkv, sink_logits = random_qkv(spec, 1, 900, dtype), torch.tensor([0.5, 4.0])
    got = feed(layer(name, spec, dtype=dtype, sink_logits=sink_logits), qkv, [890, 1, 1, 8])
    expected = dense(spec, qkv, sink_logits)
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < tolerance


def test_a_turn_on_a_long_cache_splits_its_keys():
    spec = make_spec(2, 1, sinks=3, spans=(1100, FULL))
    qkv, runner = random_qkv(spec, 1, 1140), layer("triton", spec)
    with mock.patch.object(Target, "splits", autospec=True, side_effect=Target.splits) as splits:
        assert_close(feed(runner, qkv, [1100, 40]), dense(spec, qkv))
    assert Target.splits(*splits.call_args.args) > 1


@pytest.mark.parametrize("magnitude", [1e-7, 1e7])
def test_an_fp8_cache_in_bfloat16_has_more_range_than_float16(magnitude):
    spec = make_spec(2, 1)
    q, k, v = random_qkv(spec, 1, 140).split(widths(spec), -1)
    growth = torch.logspace(-3, 0, 140)[:, None]
    q, k, v = (x.bfloat16().float() for x in (q * magnitude, k / magnitude, v * magnitude * growth))
    got = feed(layer("triton", spec, dtype=torch.bfloat16, fp8=LayerFp8()), torch.cat([q, k, v], -1), [138, 1, 1])
    expected = dense(spec, torch.cat([q, through_fp8(k), through_fp8(v)], -1))
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1))[:, 64:].max() < 0.01


specs = st.builds(
    make_spec,
    value_size=st.sampled_from([16, 24]),
    sinks=st.sampled_from([0, 3, 140]),
    spans=st.tuples(*[st.sampled_from([1, 7, 130, FULL])] * 4),
    softcap=st.sampled_from([None, 1.5]),
    native_window=st.sampled_from([FULL, FULL, 150]),
    slopes=st.sampled_from([(), (0.5, 0.1, 0.01, 0.0)]),
) | st.builds(
    make_spec, native_block=st.sampled_from([5, 200]), sinks=st.sampled_from([0, 3]), span=st.sampled_from([9, 170])
)


@pytest.mark.parametrize("name", ["reference", "torch", "triton"])
def test_any_spec_and_chunking(name):
    @settings(max_examples=60 if name != "triton" else 10)
    @given(specs, st.lists(st.sampled_from([1, 1, 3, 40, 200]), min_size=2, max_size=4))
    def check(spec, sizes):
        qkv = random_qkv(spec, 1, sum(sizes))
        assert_close(feed(layer(name, spec), qkv, sizes), dense(spec, qkv))

    check()


@pytest.mark.parametrize("name", ["torch", "triton", pytest.param("native", marks=needs_cpu), *PADDING])
@pytest.mark.parametrize(
    ("window", "fp8"), [({}, None), ({"sinks": 4, "spans": (9, 124)}, LayerFp8())], ids=["dense", "ring, fp8"]
)
def test_mixed_steps_on_shuffled_pages_in_memory_full_of_nan(name, window, fp8, without_inductor):
    """In the ring, writes are deferred as rows fill the sinks and as they go round, both short rows and wide ones."""
    spec, chance = make_spec(2, 1, **window), random.Random(0)
    qkv = random_qkv(spec, 3, 300)
    q, k, v = qkv.split(widths(spec), -1)
    with running("GAUDI3") if name == "hpu" else nullcontext():
        runner = layer(name, spec, fp8=fp8)
        expected = dense(spec, torch.cat([q, through_fp8(k), through_fp8(v)], -1) if fp8 else qkv)
        (store,) = runner.layout.stores
        stores = unwritten(store, 16 * PAGE, runner.device)
        firsts = chance.sample(range(PAGE, 16 * PAGE, PAGE), 15)
        pages = {store.spec: Pages(runner.layout.capacity(store.spec), [firsts[row::3] for row in range(3)])}
        starts = [0, 0, 0]
        for counts in ([70, 2, 0], [1, 248, 30], [1, 1, 0], [60, 9, 1], [1, 1, 1]):
            own = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
            tokens, wanted = (torch.cat([x[row, part] for row, part in enumerate(own)]) for x in (qkv, expected))
            keep = chance.sample(range(len(tokens)), len(tokens))
            assert_close(runner.step(pool_of(stores, pages), tokens, starts, counts, keep), wanted[keep])
            starts = [part.stop for part in own]


@needs_cpu
@pytest.mark.parametrize(
    ("spec", "options", "tolerance"),
    [
        (
            make_spec(6, 3, 20, 12, sinks=3, spans=(5, 70, 1, 9, 33, 33), softcap=1.5, slopes=(0.1,) * 6),
            {"sink_logits": torch.ones(6)},
            1e-5,
        ),
        (
            make_spec(3, 1, 64, sinks=4, span=60, cache_positions=True, native_window=62),
            {"fp8": LayerFp8(), "rope": "half"},
            1e-5,
        ),
        (
            make_spec(slopes=(0.3, 0.1, 0.03, 0.01), rounded_slopes_gain=0.25),
            {"dtype": torch.bfloat16, "fp8": LayerFp8(v_cache=False, k_scales=(0.01, 0.01, 0.02, 0.02))},
            2e-2,
        ),
    ],
)
def test_the_native_decode_kernel(spec, options, tolerance, without_inductor):
    qkv, outputs = random_qkv(spec, 3, 200, options.get("dtype", torch.float32)), []
    mask = torch.rand(3, 200, generator=torch.Generator().manual_seed(0)) < torch.tensor([[1], [0.7], [0]])
    for runner in (layer("native", spec, **options), single_layer(spec, ReferenceBackend(), **options)):
        cache = runner.new_cache(3)
        outputs.append(torch.cat([runner(qkv[:, [t]], mask[:, [t]], cache) for t in range(200)], 1))
    assert_close(*outputs, tolerance)


def agrees(x, expected):
    if x.kind != "float":
        return x.equals(expected)
    both_nan = ~x.equals(x) & ~expected.equals(expected)
    return x.equals(expected) | both_nan | (apply("abs", x / expected - 1.0) < 2e-6)


@on_each_generated_kernel
def test_every_op_equals_torch(name, without_inductor):
    """After PAIRS tokens each query tries one expression, and sees the keys at whose operands it agrees with torch."""
    index = (K + Q) % PAIRS
    cases = [*each_op_once(index), *special_cases(index)]
    pairs = torch.arange(PAIRS)
    expected = [lookup(Formula(x, torch.device("cpu"))(None, pairs * 0, pairs), index) for x in cases]
    checks = [*map(agrees, cases, expected), agrees(cases[-3], expected[-3] + 0.01)]  # The last one must fail.
    score = SCORE + H
    for place, check in enumerate(checks):
        score = where(Q.equals(PAIRS + place) & ~check, -math.inf, score)
    assert {x.op for x in steps(score)} == set(OPS)

    spec = make_spec(1, 1, 16, PAIRS, score=score)
    qkv = torch.zeros(1, PAIRS + len(checks), 32 + PAIRS)
    qkv[0, :PAIRS, 32:] = torch.eye(PAIRS)
    sizes = [PAIRS] + [1] * len(checks) if name == "native" else [PAIRS + len(checks)]
    seen = feed(layer(name, spec), qkv, sizes)[0, PAIRS:] > 0
    assert [x for x, keys in zip(cases, seen, strict=False) if not keys.all()] == []
    assert not seen[-1].any()


@on_each_generated_kernel
def test_gaps_in_a_mask_are_not_read(name, without_inductor):
    def mask_mod(_, h, q, k):
        return (((q - k) % 3 == 0) & (q - k < 20 + 10 * h) | (k < 6)) & (q % 8 != h)  # Some queries see nothing.

    def score_mod(score, _, h, q, k):
        return score + bias[h, (q - k).clamp(0, 9)] + (q - k).double().sqrt()  # NaN after the query.

    bias = torch.randn(4, 10, generator=torch.Generator().manual_seed(0))
    bias[1, 3] = -math.inf
    mask = (((Q - K) % 3).equals(0) & (Q - K < H * 10 + 20) | (K < 6)) & ~(Q % 8).equals(H)
    learned = lookup(bias.flatten(), H * 10 + apply("minimum", apply("maximum", Q - K, 0), 9))
    spec = make_spec(sinks=2, mask=mask, score=SCORE + learned + apply("sqrt", Q - K))
    qkv = random_qkv(spec, 1, 324)
    runner = layer(name, spec)
    cache = runner.new_cache(1)
    prefilled = feed(runner, qkv[:, :320], [320], cache)
    gap = slice(64, 256) if name == "triton" else slice(6, 270)  # Triton skips whole tiles.
    for tensor in cache._state.stores[0].tensors:
        tensor[:, :, gap] = torch.nan
    decoded = feed(runner, qkv[:, 320:], [1] * 4, cache)
    assert_close(torch.cat([prefilled, decoded], 1), dense(spec, qkv, None, mask_mod, score_mod))


def test_layers_that_differ_in_their_tables_share_a_kernel():
    layers = [
        make_spec(sinks=4, spans=spans, slopes=(0.5, 0.4, 0.3, 0.2, 0.1, 0.05), head_ids=head_ids)
        for spans, head_ids in [((5, 70, 9, 9), (0, 1, 2, 3)), ((300, 8, 8, 41), (2, 3, 4, 5))]
    ]
    assert len({tuple(NativeAttention(spec, Retention(), DEVICE).structs) for spec in layers}) == 1
    side = Side(16)
    stores = [Retention(spec.sinks, spec.reach) for spec in layers]
    others = (side, side, None, [], torch.float32, Target(90), DEVICE)
    assert len({TritonAttention(spec, store, *others).source for spec, store in zip(layers, stores, strict=True)}) == 1


@pytest.mark.parametrize("own", [{}, {"native_window": 70}, {"native_block": 48}])
@pytest.mark.parametrize("plan", [{}, {"sinks": 4, "span": 60, "cache_positions": True}, {"spans": (1, 9, 80, FULL)}])
def test_standard_masks_are_not_searched_for_gaps(own, plan):
    assert not recent_keys(make_spec(**own, **plan)).may_have_gaps


@on_each_backend
@pytest.mark.parametrize("fp8", [None, LayerFp8()])
@pytest.mark.parametrize(
    ("window", "idle"), [(20, slice(70 - 64, 70 - 19)), (FULL, slice(70, 128))], ids=["expired", "unused"]
)
def test_unused_and_expired_slots_are_never_read(name, fp8, window, idle):
    spec, outputs = make_spec(native_window=window), []
    qkv = random_qkv(spec, 1, 80)
    for fill in (0.0, torch.nan):
        runner = layer(name, spec, fp8=fp8, lengths=(128,))
        cache = runner.new_cache(1)
        feed(runner, qkv[:, :70], [70], cache)
        for tensor in cache._state.stores[0].tensors:
            assert tensor.shape[2] >= idle.stop
            tensor[:, :, idle] = fill
        outputs.append(feed(runner, qkv[:, 70:], [1, 9], cache))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_rounds_as_torch_does(dtype):
    spec = make_spec(1, 1, 256)
    values = torch.cat(
        [torch.linspace(-600, 600, 2400), torch.logspace(-12, 9, 2000, base=2), torch.arange(-360, 360) / 1024]
    )
    qkv = values.view(1, 20, 256).repeat(1, 1, 3).to(dtype)
    runner = layer("triton", spec, dtype=dtype, fp8=LayerFp8(v_cache=False, k_scales=(1.0,)))
    feed(runner, qkv, [20], cache := runner.new_cache(1))
    keys, kept = (tensor[0, 0, :20].float().flatten().cpu() for tensor in cache._state.stores[0].tensors)
    assert torch.equal(keys, values.to(dtype).float().clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert torch.equal(kept, values.to(dtype).float())


@needs_cuda
def test_a_cache_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 7 * 2**30:
        pytest.skip("needs 7 GiB of free memory")
    spec = make_spec(8, 8, 128)
    qkv, runner = (
        random_qkv(spec, 17, 40, torch.bfloat16),
        layer("triton", spec, dtype=torch.bfloat16, fp8=LayerFp8(), max_length=131072),
    )
    assert_close(feed(runner, qkv, [38, 1, 1])[-1:], feed(runner, qkv[-1:], [38, 1, 1]), 1e-2)


@needs_cuda
def test_replayed_steps_do_not_wait_for_the_host():
    spec = make_spec(sinks=4, span=20)
    qkv, runner = random_qkv(spec, 2, 90).to(DEVICE), layer("triton", spec)
    cache, outputs = runner.new_cache(2), []
    try:
        for step in range(90):
            torch.cuda.set_sync_debug_mode("error" if step > 5 else "default")
            outputs.append(runner(qkv[:, step : step + 1], None, cache))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(runner.execute.execute.shapes) == 1
    assert_close(torch.cat(outputs, 1), dense(spec, qkv.cpu()))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6)])
def test_cards_without_fp8(capability, monkeypatch):
    monkeypatch.setattr("triton.knobs.runtime.interpret", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: type("Card", (), {"multi_processor_count": 80, "name": "old"})
    )
    with pytest.raises(attnrewrite.BackendUnavailable, match=r"needs an NVIDIA GPU.*TRITON_INTERPRET=1"):
        attnrewrite.compile(shared_model("llama"), {"backend": "triton"})
    monkeypatch.setattr("attnrewrite.backends.triton.target.find_target", lambda _: find_target(torch.device("cuda")))
    monkeypatch.setattr("attnrewrite.runtime.selfcheck.SelfCheck.run", lambda _: None)  # It would need the card.
    if capability < (8, 0):
        with pytest.raises(attnrewrite.BackendUnavailable, match=r'7\.5\. Use backend = "torch"'):
            attnrewrite.compile(shared_model("llama"), {"backend": "triton", "fp8": {}})
        return
    assert (
        "FP8 decoded by bit shifts"
        in attnrewrite.compile(shared_model("llama"), {"backend": "triton", "fp8": {}}).report.layers[0].backend
    )
    with pytest.raises(attnrewrite.BackendUnavailable, match=r"sm_89.*fp8.kv alone works"):
        attnrewrite.compile(shared_model("llama"), {"backend": "triton", "fp8": {"attention": True}})


@pytest.mark.parametrize("name", ["torch", "triton", pytest.param("native", marks=needs_cpu)])
@pytest.mark.parametrize(
    ("spec", "dtype", "tolerance"),
    [
        (with_latent(make_spec(4, 4, 192, 128), 512, 64), torch.float32, 1e-5),
        (with_latent(make_spec(6, 3, 24, 16, sinks=3, span=70, softcap=1.5), 50, 7), torch.bfloat16, 2e-2),
    ],
    ids=["576", "ring"],
)
def test_a_latent_absorbed_and_expanded(name, spec, dtype, tolerance, without_inductor, monkeypatch):
    monkeypatch.setattr("attnrewrite.backends.triton.latent._MOST_EXPANDED_BYTES", 100_000)  # So the heads take turns.
    qkv, sink_logits = random_qkv(spec, 1, 330, dtype), torch.linspace(-1, 3, spec.heads)
    got = feed(layer(name, spec, dtype=dtype, sink_logits=sink_logits), qkv, [100, 1, 18, 206, 1, 3, 1])
    expected = dense(spec, qkv, sink_logits)
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < tolerance
