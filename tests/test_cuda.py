"""What needs torch's CUDA build. `make gpu-check` runs it on a card, and `make nullgpu-check` on a stand-in."""

import os
import sys
import threading
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn

import attnrewrite
from attnrewrite import Request
from attnrewrite.backends import load_backend
from attnrewrite.backends.choosing.ranking import BatchedChoose
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.backends.triton import tuning
from attnrewrite.backends.triton.moves import Moves
from attnrewrite.backends.triton.replay import CudaGraphs
from attnrewrite.engine.batcher import Batcher
from attnrewrite.engine.page_budget import usual_budget
from attnrewrite.expr.expressions import SCORE, H, K, Q, lookup
from attnrewrite.model import parts_of
from attnrewrite.passes.kv import IntegerCache
from attnrewrite.plan.precision import LayerFp8
from attnrewrite.training.uncached import Uncached
from tests.batching import Caller, tokens
from tests.gradients import gradient_gap, gradients
from tests.helpers import DEVICE, all_at_once, assert_close, byte_tokenizer, in_chunks, mean_kl, own_logits, random_ids
from tests.single_layer import dense, feed, make_spec, random_qkv, single_layer, with_latent
from tests.test_weights import rounded_model
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import VOCAB, tiny_model
from tests.tiny_sparse import tiny_sparse

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type != "cuda", reason="needs torch's CUDA build")]
needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
ON_STAND_IN = "tests.nullgpu.driver" in sys.modules
needs_a_card = pytest.mark.skipif(ON_STAND_IN, reason="Inductor's kernels do not run on the stand-in")
needs_the_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="counts the calls of the driver")
TWO_KINDS = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
LONG = 200 if ON_STAND_IN else 2200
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
    shapes = replay_of(fast).shapes
    assert not any(shape.tries for shape in shapes.values())
    return {key: shape.captured.graph for key, shape in shapes.items() if shape.captured}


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


@pytest.mark.parametrize("name", ["fp8 ring", "int8", "int4"])
def test_real_head_sizes_with_a_rounded_latent(name):
    fields, options = VARIANTS[name]
    assert_agrees_in_bfloat16(with_latent(make_spec(2, 2, 192, 128, **fields), 512, 64), **options)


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
    decoding = {key: graph for key, graph in graphs_of(fast).items() if key[0] == 1}
    assert len({key[1:3] for key in decoding}) == 4 * 2 and decoding.items() <= graphs.items()
    caller.check_logits()


def test_the_engines_thread_answers_as_generate_does():
    model, tokenizer = on_card(vocab_size=259), byte_tokenizer()
    with attnrewrite.Engine(attnrewrite.compile(model), tokenizer, cache_bytes="1MiB") as engine:
        (answer,) = engine.generate([attnrewrite.Request([5, 6, 7], max_tokens=5, temperature=0, ignore_eos=True)])
    expected = model.generate(torch.tensor([[5, 6, 7]], device=DEVICE), max_new_tokens=5, min_new_tokens=5)
    assert list(answer.tokens) == expected[0, 3:].tolist()


MODELS = {
    "ring": (on_card, {"window": {"size": 60, "sinks": 4}}),
    "fp8": (on_card, {"fp8": {}}),
    "int4 with packed experts": (lambda: on_card("mixtral"), {"kv": {"format": "int4"}, "weights": {"format": "int4"}}),
    "int8 latent": (lambda: on_card("deepseek_v3"), {"kv": {"format": "int8"}}),
    "delta rule": (lambda: tiny_hybrid("qwen3_next", **TWO_KINDS).to(DEVICE), {}),
    "mamba": (lambda: tiny_hybrid("mamba").to(DEVICE), {}),
    "quest": (on_card, {"select": {"policy": "quest", "keep": 32, "page": 8, "first": 8, "last": 8}}),
    "h2o": (on_card, {"evict": {"policy": "h2o", "keep": 32, "every": 32, "last": 8, "queries": 8}}),
    "indexer": (lambda: tiny_sparse("deepseek_v32").to(DEVICE), {}),
    "pooled keys": (lambda: tiny_sparse("deepseek_v4").to(DEVICE), {}),
}


def assert_agrees_with_torch(name, **more):
    """Three rows run as four, and the last has its first token in a decode step. The cache grows on the way."""
    (make, plan), ids = MODELS[name], random_ids(3, 68)
    if name in ("indexer", "pooled keys") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("its indexers are written otherwise")
    model, mask = make(), torch.arange(68) >= torch.tensor([[0], [30], [66]])
    fast, plain = (attnrewrite.compile(model, plan | x) for x in (more, {"backend": "torch"}))
    got, expected = (in_chunks(x, ids, [61] + [1] * 6, mask.long())[mask] for x in (fast, plain))
    assert mean_kl(expected, got) < (2e-3 if plan.keys() & {"kv", "fp8"} else 1e-7)
    return fast


@pytest.mark.parametrize("name", MODELS)
def test_each_kernel_agrees_with_torch_and_is_replayed(name):
    with mock.patch.object(BatchedChoose, "_mapped", autospec=True, side_effect=BatchedChoose._mapped) as mapped:
        fast = assert_agrees_with_torch(name, fuse=False)
    assert all(call.args[0].can_map for call in mapped.call_args_list)
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ or any(key[2] == (1, 4) for key in graphs_of(fast))


@needs_a_card
@pytest.mark.parametrize("name", ["ring", "int4 with packed experts", "delta rule", "indexer"])
def test_fused_steps_are_replayed(name):
    assert graphs_of(assert_agrees_with_torch(name, fuse=True))


@pytest.mark.parametrize("name", ["ring", "int8 latent"])
def test_steps_with_drafts_are_replayed(name):
    make, plan = MODELS[name]
    model, replays = make(), []
    caller = Caller(attnrewrite.compile(model, plan), 2**19, 4, drafts=0)
    for job in range(3):
        caller.add(tokens(62 - 9 * job, job), tokens(12, job))
    with mock.patch.object(Moves, "move_to", autospec=True, side_effect=Moves.move_to) as moved:
        while caller.live:
            caller.step()
            replays += [moved.called] if caller.works[-1].drafting else []
            moved.reset_mock()
    assert any(replays)
    caller.check_logits(attnrewrite.compile(model, plan | {"backend": "torch"}))


@pytest.mark.parametrize("uses_flex", [pytest.param(True, marks=needs_a_card), False])
def test_the_backward_pass_gives_the_gradients_of_the_masked_model(uses_flex, monkeypatch):
    model, ids, places = on_card(), random_ids(2, 150), torch.arange(150)
    if not uses_flex:
        monkeypatch.setattr(Uncached, "_uses_flex", lambda *_: False)
    fast = attnrewrite.compile(model, {"window": {"size": 20, "sinks": 2, "positions": "absolute"}}).train()
    seen = (places <= places[:, None]) & ((places > places[:, None] - 20) | (places < 2))
    with torch.enable_grad():
        on_host = on_card(device="cpu")
        expected = on_host(ids, attention_mask=seen.float().log().expand(2, 1, -1, -1), labels=ids).loss
        got = gradients(fast(ids, labels=ids).loss, fast.parameters())
        assert gradient_gap(got, gradients(expected, on_host.parameters())) < 1e-3


@needs_the_stand_in
def test_a_decode_step_of_64_sampled_requests_waits_once_and_copies_no_logits():
    from tests.nullgpu.driver import counter

    fast, counts = attnrewrite.compile(on_card(vocab_size=2048, num_key_value_heads=1)), []
    options = {"max_tokens": 8, "ignore_eos": True, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
    requests = [Request([5 + row], seed=row, frequency_penalty=0.5, logprobs=row % 2, **options) for row in range(64)]

    def counted(batcher, unread, step=Batcher.step):
        counts.append((counter("n_sync").value, counter("bytes_to_host").value, unread and len(unread.places)))
        return step(batcher, unread)

    with attnrewrite.Engine(fast, byte_tokenizer(), "4MiB") as engine, mock.patch.object(Batcher, "step", counted):
        assert all(len(answer.tokens) == 8 for answer in engine.generate(all_at_once(engine, requests)))
    full = [(later[0] - now[0], later[1] - now[1]) for now, later in pairwise(counts) if now[2] == later[2] == 64]
    assert full and all(waits == 1 and 0 < copied <= 64 * 32 for waits, copied in full)


def test_a_stream_puts_no_float64_on_the_card():
    fast = attnrewrite.compile(on_card(), "streaming")
    assert not any(x.is_cuda and x.dtype == torch.float64 for x in parts_of(fast).program.attributes.values())


def test_the_pool_takes_a_share_of_the_free_memory():
    usual, free = usual_budget(DEVICE), torch.cuda.mem_get_info()[0]
    assert 0.6 * free < usual < 0.9 * free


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


@pytest.mark.parametrize("is_an_op", [False, True])
def test_a_step_that_cannot_be_captured_harms_nothing(is_an_op):
    model, ids = on_card(), random_ids(1, 8)
    fast = attnrewrite.compile(model)
    replay = replay_of(fast)
    replay.shapes.clear()

    def waiting(*given, execute=replay.execute):
        given[0].sum().item() if is_an_op else torch.cuda.current_stream().synchronize()
        return execute(*given)

    replay.execute = waiting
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
    replay.shapes.clear()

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


def test_a_capture_that_fails_once_is_tried_again_and_other_threads_may_wait_meanwhile():
    model, ids, read = on_card(), random_ids(1, 8), []
    fast, mine = attnrewrite.compile(model), torch.ones(1, device=DEVICE)
    replay = replay_of(fast)
    replay.shapes.clear()

    def short_of_memory(*given, execute=replay.execute):
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=lambda: read.append(mine.item()))).start(), thread.join()
            replay.execute = execute
            raise torch.OutOfMemoryError
        return execute(*given)

    replay.execute = short_of_memory
    with pytest.warns(UserWarning, match="cannot be a CUDA graph"):
        assert_close(in_chunks(fast, ids, [3, 1, 1, 1, 1]), own_logits(model, ids))
    assert read == [1] and [shape.tries for shape in replay.shapes.values() if shape.captured] == [1]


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
