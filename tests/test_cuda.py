"""What needs torch's CUDA build. `make gpu-check` runs it on a card, and `make nullgpu-check` on a stand-in."""

import os
import sys

import pytest
import torch
from torch import nn

import attnrewrite
from attnrewrite.backends import load_backend
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.backends.triton import tuning
from attnrewrite.backends.triton.replay import CudaGraphs
from attnrewrite.engine.batcher import Batcher
from attnrewrite.expr.expressions import SCORE, H, K, Q, lookup
from attnrewrite.model import parts_of
from attnrewrite.passes.kv import IntegerCache
from attnrewrite.plan.precision import LayerFp8
from tests.batching import Caller, tokens
from tests.helpers import DEVICE, assert_close, byte_tokenizer, in_chunks, mean_kl, own_logits, random_ids
from tests.single_layer import dense, feed, make_spec, random_qkv, single_layer, with_latent
from tests.test_weights import rounded_model
from tests.tiny_models import VOCAB, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type != "cuda", reason="needs torch's CUDA build")]
needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
LONG = 200 if os.environ.get("TRITON_INTERPRET") else 2200
"""Enough for a turn's keys to be split, on a card."""
RING = {"sinks": 4, "span": 124}
VARIANTS = {
    "causal": ({}, {}),
    "sinks": (RING | {"cache_positions": True}, {"rope": "half"}),
    "spans and softcap": ({"sinks": 4, "spans": (20, 900), "softcap": 5.0}, {"sink_logits": torch.ones(2)}),
    "dilated with a bias": ({"mask": ((Q - K) % 3).equals(0), "score": SCORE + lookup([0.1, 0.02], H) * (K - Q)}, {}),
    "fp8 ring": (RING, {"fp8": LayerFp8()}),
    "fp8 matmuls": ({}, {"fp8": LayerFp8(True, True, True, True)}),
    "int8": ({}, {"kv": IntegerCache(8, 0)}),
    "int4": ({}, {"kv": IntegerCache(4, 32)}),
}


@pytest.fixture(autouse=True)
def _the_stand_in_saw_nothing_wrong():
    yield
    assert not getattr(sys.modules.get("tests.nullgpu.driver"), "problems", None)


def on_card(family="llama", device=DEVICE, **overrides):
    return tiny_model(family, **{"num_hidden_layers": 1} | overrides).to(device)


def replay_of(fast):
    replay = parts_of(fast).runner.execute.execute
    assert isinstance(replay, CudaGraphs)
    return replay


def graphs_of(fast):
    assert not replay_of(fast).has_failed
    return {key: captured.graph for key, captured in replay_of(fast).captured.items() if captured}


def assert_agrees_in_bfloat16(spec, **options):
    """With the ops' definitions, through a prompt, a short turn, and decode steps of which the last are replayed."""
    qkv, sizes = random_qkv(spec, 1, LONG + 44, torch.bfloat16), [LONG, 40, 1, 1, 1, 1]
    got = feed(single_layer(spec, load_backend("triton", DEVICE), torch.bfloat16, DEVICE, **options), qkv, sizes)
    expected = feed(single_layer(spec, ReferenceBackend(), torch.bfloat16, **options), qkv, sizes).float()
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (0.1 if "fp8" in options else 0.02)


@pytest.mark.parametrize("size", [128, 64, 256])
@pytest.mark.parametrize("name", VARIANTS)
def test_real_head_sizes(name, size):
    fields, options = VARIANTS[name]
    if name == "fp8 matmuls" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 products")
    assert_agrees_in_bfloat16(make_spec(2, 1, size, **fields), **options)


@pytest.mark.parametrize(
    "spec", [make_spec(2, 1, 512), with_latent(make_spec(2, 2, 192, 128), 512, 64)], ids=["512", "576"]
)
def test_real_head_sizes_that_are_wide(spec):
    assert_agrees_in_bfloat16(spec)


@pytest.mark.parametrize("format", [None, "int8", "int4", "fp8"])
def test_real_head_sizes_with_experts_and_packed_weights(format):
    model, ids = on_card("mixtral", head_dim=128).bfloat16(), random_ids(2, 44)
    fast = attnrewrite.compile(model, {"weights": {"format": format}})
    expected = own_logits(rounded_model(model, fast), ids)
    errors = (in_chunks(fast, ids, [40, 1, 1, 1]) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.03 and graphs_of(fast)  # A router may tip either way.


def test_a_prompt_with_experts_never_waits():
    fast, ids = attnrewrite.compile(on_card("mixtral")), random_ids(1, 40)
    runner = parts_of(fast).runner
    state, given = runner.new_cache(1)._prepare([40]), ids[0].to(DEVICE)
    arguments = state, given, [0], [40], [39]
    expected = runner.step(*arguments)
    try:
        torch.cuda.set_sync_debug_mode("error")
        got = runner.step(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, expected)


@pytest.mark.parametrize("plan", [{}, {"window": {"size": 60, "sinks": 4}, "fp8": {}}, {"kv": {"format": "int4"}}])
def test_the_graphs_of_a_warm_up_serve_any_cache_and_beams(plan):
    model, ids = on_card(), random_ids(3, 68)
    fast, plain = attnrewrite.compile(model, plan), attnrewrite.compile(model, plan | {"backend": "torch"})
    fast.warmup(3, 128)
    graphs, mask = graphs_of(fast), torch.arange(68) >= torch.tensor([[0], [30], [63]])
    for _ in range(2):
        got, expected = (in_chunks(x, ids, [62] + [1] * 5, mask.long())[mask] for x in (fast, plain))
        assert mean_kl(expected, got) < (2e-3 if plan else 1e-8)
    beams = [x.generate(ids[:1, :9].to(DEVICE), max_new_tokens=4, num_beams=3) for x in (fast, plain)]
    assert graphs and graphs_of(fast) == graphs and (plan or torch.equal(*beams))


def test_the_engine_replays_any_number_of_rows_from_its_warm_up():
    fast = attnrewrite.compile(on_card(), {"buckets": {"max_length": 128}})
    caller = Caller(fast, batcher=Batcher(parts_of(fast), 2**19, 6))
    caller.batcher.warm_up()
    graphs = graphs_of(fast)
    for job in range(6):
        caller.add(tokens(60 - 9 * job, job), tokens(7 - job, job))
    caller.finish()
    assert len(graphs) == 4 * 2 and graphs_of(fast) == graphs
    caller.check_logits()


def test_the_engines_thread_answers_as_generate_does():
    model, tokenizer = on_card(vocab_size=259), byte_tokenizer()
    with attnrewrite.Engine(attnrewrite.compile(model), tokenizer, cache_bytes="1MiB") as engine:
        (answer,) = engine.generate([attnrewrite.Request([5, 6, 7], max_tokens=5, temperature=0, ignore_eos=True)])
    expected = model.generate(torch.tensor([[5, 6, 7]], device=DEVICE), max_new_tokens=5, min_new_tokens=5)
    assert list(answer.tokens) == expected[0, 3:].tolist()


class Plain(nn.Module):
    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.qkv, self.head = nn.Embedding(VOCAB, 64), nn.Linear(64, 192), nn.Linear(64, VOCAB)
        self.change, self.table = change, torch.randn(256, 64)

    def forward(self, ids):
        x = self.change(self, self.embed(ids))
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return self.head(
            x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda self, x: x + self.table[: x.shape[1]].to(x.device),
        lambda self, x: x + (torch.arange(x.shape[1])[:, None] * torch.linspace(0, 1, 64)).sin().to(x.device),
        lambda self, x: x.masked_fill(x > 1, torch.full((), 1.0)),
    ],
    ids=["table", "positions", "number"],
)
def test_what_a_model_keeps_on_the_cpu_is_replayed_too(change):
    model, ids = Plain(change).to(DEVICE).eval(), random_ids(1, 8).to(DEVICE)
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids, [3, 1, 1, 1, 1]), model(ids))
    assert graphs_of(fast)


@pytest.mark.parametrize("passes_the_trial", [False, True])
def test_a_step_that_cannot_be_captured_harms_nothing(passes_the_trial):
    model, ids = on_card(), random_ids(1, 8)
    fast = attnrewrite.compile(model)
    replay = replay_of(fast)

    def waiting(*given, execute=replay.execute):
        torch.cuda.current_stream().synchronize()
        return execute(*given)

    replay.execute, replay.never_waits = waiting, passes_the_trial
    with pytest.warns(UserWarning, match="cannot be a CUDA graph"):
        assert_close(in_chunks(fast, ids, [3, 1, 1, 1, 1]), own_logits(model, ids))
    assert torch.rand(3, device=DEVICE).isfinite().all() and torch.cuda.current_stream() == torch.cuda.default_stream()
    other = attnrewrite.compile(model)
    assert_close(in_chunks(other, ids, [3, 1, 1, 1, 1]), own_logits(model, ids))
    assert graphs_of(other)


def test_an_interrupted_capture_is_made_again():
    model, ids = on_card(), random_ids(1, 8)
    fast = attnrewrite.compile(model)
    replay = replay_of(fast)

    def interrupted(*given, execute=replay.execute):
        if torch.cuda.is_current_stream_capturing():
            replay.execute = execute
            raise KeyboardInterrupt
        return execute(*given)

    replay.execute = interrupted
    with pytest.raises(KeyboardInterrupt):
        in_chunks(fast, ids, [3, 1, 1, 1, 1])
    assert_close(in_chunks(fast, ids, [3, 1, 1, 1, 1]), own_logits(model, ids))
    assert graphs_of(fast)


def test_a_weight_that_has_moved_is_refused():
    model, ids = on_card(), random_ids(1, 8)
    fast = attnrewrite.compile(model)
    in_chunks(fast, ids, [3, 1, 1, 1, 1])
    model.lm_head.weight.data = model.lm_head.weight.data * 2
    with pytest.raises(attnrewrite.InputError, match="moved to other memory"):
        fast(ids)


def test_a_product_with_a_wider_result_is_known():
    model, ids = on_card().bfloat16(), random_ids(1, 8)
    weight = model.lm_head.weight
    model.lm_head.forward = lambda x: torch.mm(x[0], weight.T, out_dtype=torch.float32)[None]
    logits = attnrewrite.compile(model)(ids).logits
    assert logits.dtype == torch.float32 and mean_kl(own_logits(model, ids), logits) < 1e-3


@needs_two_cards
def test_everything_runs_on_the_models_own_card(tmp_path):
    model, ids = on_card(device="cuda:1"), random_ids(1, 8)
    attnrewrite.calibrate(model, ids, tmp_path / "scales.json")
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids, [3, 1, 1, 1, 1]), own_logits(model, ids))
    assert graphs_of(fast) and replay_of(fast).capturer.stream.device == model.device


def test_verify_allows_for_tf32():
    usual, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        result = attnrewrite.verify(on_card(), length=32)
    finally:
        torch.backends.cuda.matmul.fp32_precision = usual
    assert result.ok and result.lowering.kl_tolerance > 1e-4


def test_tuned_tiles_are_checked_and_kept(monkeypatch, tmp_path):
    spec = make_spec(2, 1, 64)
    qkv, clock = random_qkv(spec, 1, 71, torch.bfloat16), iter(range(100, 0, -5))
    monkeypatch.setenv("ATTNREWRITE_DISK_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_seconds", lambda _: next(clock))
    monkeypatch.setattr(tuning, "_known", {})
    runner = single_layer(spec, load_backend("triton", DEVICE), torch.bfloat16, DEVICE)
    with tuning.tuning() as found:
        feed(runner, qkv, [70, 1])
    chosen, tuning._known = tuning._known, {}
    assert_close(feed(runner, qkv, [70, 1]), dense(spec, qkv), 0.03)
    assert len(found) == 2 and tuning._known == chosen and {tiles.registers for tiles in chosen.values()} == {128}
