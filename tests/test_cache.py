"""Buckets, rings, rollback and saved caches."""

import copy
import json
import operator
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache as memoized
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnrewrite
from attnrewrite import ContextOverflow, InputError
from attnrewrite.chat.cache import ChatCache
from attnrewrite.model import parts_of
from tests.batching import Caller, bytes_for, random_load
from tests.helpers import (
    ROOT,
    assert_close,
    dense_logits,
    in_chunks,
    kept_tokens_logits,
    own_logits,
    random_ids,
    shared_model,
)
from tests.plain_gpt import PlainGPT
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model

RING = {"window": {"size": 60, "sinks": 4}, "buckets": {"chunk": 50}}
"""It fills its 64 slots exactly, so every new token overwrites one."""


@memoized
def ring_model():
    return attnrewrite.compile(shared_model("llama"), RING)


def test_a_million_tokens_later_it_still_equals_the_model_on_the_kept_tokens():
    model = tiny_model("llama", num_hidden_layers=1)
    fast, ids = (
        attnrewrite.compile(model, {"window": {"size": 28, "sinks": 4}, "buckets": {"chunk": 4096}}),
        random_ids(1, 1_000_000),
    )
    cache = fast.new_cache()
    fast(ids[:, :100], cache=cache)
    early = cache.nbytes
    fast(ids[:, 100:-1], cache=cache, logits_to_keep=1)
    last = fast(ids[:, -1:], cache=cache).logits[0, 0]
    assert_close(last, own_logits(model, torch.cat([ids[:, :4], ids[:, -28:]], 1))[0, -1], 2e-4)
    assert cache.nbytes == early == 64 * 2 * 2 * 16 * 4


@pytest.mark.parametrize("prompt", [2, 32, 100])
def test_every_step_of_a_stream_equals_the_model_on_the_kept_tokens(prompt):
    model, ids = shared_model("llama", num_hidden_layers=1), random_ids(1, 500)
    logits = in_chunks(attnrewrite.compile(model, {"window": {"size": 28, "sinks": 4}}), ids, [prompt] + [1] * 500)
    assert_close(logits[0], torch.stack([kept_tokens_logits(model, ids[0], step, 4, 28) for step in range(500)]))


@pytest.mark.first_cases(0)
def test_generate_outlives_the_trained_length_in_constant_memory():
    fast = attnrewrite.compile(tiny_model("llama", max_position_embeddings=128), {"window": {"size": 28, "sinks": 4}})
    ids, cache, sizes = random_ids(1, 8), fast.new_cache(), []

    def watch(_, scores):
        sizes.append(cache.nbytes)
        return scores

    out = fast.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        max_new_tokens=2000,
        eos_token_id=None,
        logits_processor=[watch],
    )
    assert out.shape == (1, 2008) and sizes[100] == sizes[-1]
    assert torch.equal(torch.stack(list(islice(fast.stream(ids), 200)), 1), out[:, 8:208])


def test_a_native_window_at_the_step_where_it_fills():
    model, ids = tiny_model("mistral", sliding_window=8), random_ids(1, 37)
    fast, expected = attnrewrite.compile(model), own_logits(model, ids)
    for prompt in (6, 7, 8, 9, 17):
        assert_close(in_chunks(fast, ids, [prompt] + [1] * 20), expected)


def test_global_layers_do_not_forget_with_the_local_ones():
    model, ids = tiny_model("gemma3_text", sliding_window=8), random_ids(1, 150)
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids, [64, 1, 1]), own_logits(model, ids))
    assert [layer["slots"] for layer in fast.report.to_dict(length=256)["layers"]] == [64, 256]


def test_each_kv_head_stores_only_its_longest_span():
    fast = attnrewrite.compile(
        shared_model("llama"), {"window": {"size": [[8, 60, 61, 5], [9, 9, 9, "full"]], "sinks": 4}}
    )
    cache = fast.new_cache()
    fast(random_ids(1, 500), cache=cache)
    assert cache.nbytes == (64 + 128 + 64 + 512) * 2 * 16 * 4 == fast.report.to_dict(length=500)["cache_bytes"]


@settings(max_examples=15)
@given(
    st.integers(1, 70), st.integers(0, 70), st.lists(st.sampled_from([1, 1, 2, 31, 64, 150]), min_size=1, max_size=8)
)
def test_any_ring_and_chunking_equals_a_dense_mask(size, sinks, chunks):
    model, ids = shared_model("llama", num_hidden_layers=1), random_ids(1, 300)
    plan = {"window": {"size": size, "sinks": sinks, "positions": "absolute"}, "buckets": {"size": 24, "chunk": 100}}
    assert_close(
        in_chunks(attnrewrite.compile(model, plan), ids, chunks), dense_logits(model, ids, [[size] * 4], sinks)
    )


def test_one_bucket_is_allocated_once_and_reused():
    fast, ids = (
        attnrewrite.compile(shared_model("llama"), {"buckets": {"lengths": [256], "max_length": 256}}),
        random_ids(1, 32),
    )
    fast.generate(ids, max_new_tokens=16)
    shapes, spare = fast.compiled_shapes, parts_of(fast).layout.spares[0][0][0]
    fast.generate(ids, min_new_tokens=128, max_new_tokens=128)
    assert fast.compiled_shapes == shapes and parts_of(fast).layout.spares[0][0][0] is spare
    assert fast.report.to_dict(length=32)["layers"][0]["slots"] == 256


@pytest.mark.parametrize("plan", [{"buckets": {"size": 16, "max_length": 96}}, RING])
def test_no_new_shape_after_warm_up(plan):
    fast = attnrewrite.compile(shared_model("llama"), plan)
    shapes = fast.warmup(batch_size=2)
    for length in (1, 15, 17, 60):
        fast.generate(random_ids(2, length), min_new_tokens=30, max_new_tokens=30)
    assert fast.compiled_shapes == shapes > 0


def test_every_step_across_buckets_equals_the_model():
    model, ids = tiny_model("llama", num_key_value_heads=1), random_ids(2, 117)
    fast, expected = attnrewrite.compile(model, {"buckets": {"lengths": [16, 32, 64, 128]}}), own_logits(model, ids)
    for prompt in (15, 16, 17):
        assert_close(in_chunks(fast, ids, [prompt] + [1] * 100), expected)


def test_a_full_cache_is_an_error_that_loses_nothing():
    model, ids = shared_model("llama"), random_ids(1, 65)
    fast = attnrewrite.compile(model, {"buckets": {"lengths": [64]}})
    with pytest.raises(ContextOverflow, match="65 tokens are needed and the cache holds 64"):
        fast(ids)
    cache = fast.new_cache()
    fast(ids[:, :8], cache=cache)
    with pytest.raises(ContextOverflow, match="holds 64"):
        fast.generate(ids[:, :60], cache=cache, min_new_tokens=10, max_new_tokens=10)
    assert cache.lengths == (8,)
    assert_close(fast(ids[:, 8:16], cache=cache).logits, own_logits(model, ids[:, :16])[:, 8:])


@pytest.mark.parametrize(("held", "added", "steps"), [(100, 1, 0), (100, 130, 2), (10, 130, 2), (63, 2, 0)])
def test_an_interrupted_call_leaves_a_ring_as_it_was(held, added, steps, monkeypatch):
    fast, ids = ring_model(), random_ids(1, 240)
    cache, execute, calls = fast.new_cache(), parts_of(fast).runner.execute, iter(range(9))
    fast(ids[:, :held], cache=cache)

    def interrupted(*arguments):
        logits = execute(*arguments)
        if next(calls) == steps:
            raise KeyboardInterrupt
        return logits

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts_of(fast).runner, "execute", interrupted)
        fast(random_ids(1, added, seed=1), cache=cache)
    assert_close(fast(ids[:, held:], cache=cache).logits, fast(ids).logits[:, held:])


def test_fork_reset_and_crop():
    fast, ids = ring_model(), random_ids(1, 200)
    expected, cache = fast(ids).logits, fast.new_cache()
    fast(ids[:, :50], cache=cache)
    cache.crop(-10)
    fast(ids[:, 40:150], cache=cache)
    for other in (cache.fork(), copy.deepcopy(cache)):
        fast(random_ids(1, 70, seed=1), cache=other)
    with pytest.raises(InputError, match="forgotten"):
        cache.crop(-1)
    assert_close(fast(ids[:, 150:], cache=cache).logits, expected[:, 150:])
    cache.reset()
    assert_close(fast(ids, cache=cache).logits, expected)


@pytest.mark.parametrize("added", [[5], [70, 1, 1], [600], [1] * 3 + [230] * 3])
def test_a_recording_takes_a_ring_back_and_does_not_widen_it(added):
    fast, ids = ring_model(), random_ids(2, 30 + sum(added))
    cache, removed, more = fast(ids[:, :30]).past_key_values, min(sum(added) - 1, 256), random_ids(2, 3, 1)
    cache.activate_past_recording()
    in_chunks(fast, ids[:, 30:], added, cache=cache)
    assert cache.nbytes == fast.report.to_dict(length=1000, batch=2)["cache_bytes"]
    if sum(added) > 512:
        with pytest.raises(InputError, match="remove up to 256"):
            cache.crop(-590)
    cache.crop(-removed)
    expected = fast(torch.cat([ids[:, :-removed], more], 1)).logits[:, -3:]
    assert_close(in_chunks(fast, more, [1], cache=cache), expected)


@pytest.mark.parametrize("hybrid", [False, True])
def test_beams_share_their_pages_until_they_write(hybrid, tmp_path):
    model = tiny_hybrid("bamba", num_hidden_layers=2) if hybrid else shared_model("llama")
    plan = {"buckets": {"size": 512}} | ({} if hybrid else {"window": {"size": [124, "full"], "sinks": 4}})
    fast, ids, chance = attnrewrite.compile(model, plan), random_ids(3, 440), random.Random(0)
    cache = fast(ids).past_key_values
    for step, count in enumerate([1, 1, 9, 1, 60, 1, 1, 1]):  # The rows outgrow their bucket.
        tensors, nbytes = cache._state.pool.tensors, cache.nbytes
        cache.reorder_cache(order := chance.choices(range(3), k=3))
        assert all(map(operator.is_, tensors, cache._state.pool.tensors)) and cache.nbytes == nbytes
        if step == 3:
            cache.save(tmp_path / "cache")
            cache = fast.load_cache(tmp_path / "cache")
        ids = torch.cat([ids[order], random_ids(3, count, step)], 1)
        got = fast(ids[:, -count:], cache=cache, logits_to_keep=1).logits
        assert_close(got, fast(ids, logits_to_keep=1).logits, 2e-4)


def test_a_model_without_attention(tmp_path):
    model, ids = tiny_hybrid("mamba", vocab_size=259), random_ids(2, 40)
    fast, expected = attnrewrite.compile(model), own_logits(model, ids)
    shapes, cache = fast.warmup(2), fast.new_cache(2)
    assert_close(in_chunks(fast, ids[:, :30], [20, 1], cache=cache), expected[:, :30])
    assert fast.compiled_shapes == shapes and cache.nbytes == fast.new_cache(2).nbytes > 0
    cache.save(tmp_path / "cache")
    assert_close(fast(ids[:, 30:], cache=fast.load_cache(tmp_path / "cache")).logits, expected[:, 30:])
    prompt, options = ids[:1, :6].repeat(1, 3), {"max_new_tokens": 6, "do_sample": False}
    for way in ({"num_beams": 2}, {}):
        own = model.generate(prompt, use_cache=False, **options, **way)
        assert torch.equal(fast.generate(prompt, **options, **way or {"prompt_lookup_num_tokens": 3}), own)

    talk = ChatCache(fast)
    for said in (ids[0].tolist(), [*ids[0, :20].tolist(), 5, 6]):
        rest = torch.tensor([said[talk.turn_to(said, []) :]])
        assert_close(fast(rest, cache=talk.cache).logits[0, -1], own_logits(model, torch.tensor([said]))[0, -1])

    caller = Caller(fast, 4 * bytes_for(fast, 10**6), most_running=3, drafts=0)
    caller.batcher.warm_up()
    random_load(caller, seed=1, jobs=6, longest=250)
    caller.check_logits(lambda ids: model(ids, use_cache=False))
    assert any(job.cached for job in caller.scripts)


def test_a_mask_must_say_of_cached_tokens_what_it_said_before():
    model, ids = shared_model("llama"), random_ids(2, 20)
    fast, mask = ring_model(), torch.ones_like(ids)
    mask[0, :3], mask[1, 6:11] = 0, 0
    cache = fast.new_cache(2)
    for first, stop in ((0, 8), (8, 9), (9, 16)):
        fast(ids[:, first:stop], mask[:, :stop], cache=cache)
    cache.crop(-2)
    cache.reorder_cache([1, 0])
    ids, mask = ids.flip(0), mask.flip(0)
    hides, shows = mask.clone(), mask.clone()
    hides[1, 12], shows[0, 10] = 0, 1
    for wrong, message in ((hides, "hides column 12 of row 1"), (shows, "shows column 10 of row 0")):
        for first in (0, 9):
            with pytest.raises(InputError, match=message):
                fast(ids[:, 14:], wrong[:, first:], cache=cache)
        with pytest.raises(InputError, match=message):
            fast.generate(ids, attention_mask=wrong, cache=cache, max_new_tokens=1)
    for row, logits in enumerate(fast(ids[:, 14:], mask, cache=cache).logits):
        assert_close(logits, own_logits(model, ids[row, mask[row] == 1][None])[0, -6:])


def test_huge_sizes_are_refused_before_anything_is_allocated():
    plans = ({"buckets": {"max_length": 2**28}}, {"buckets": {"size": 1}})
    fixed, fine = (attnrewrite.compile(shared_model("llama", num_hidden_layers=1), plan) for plan in plans)
    cache = fine.new_cache(2)
    calls = {
        "batch_size is 1000000000000": lambda: fine.new_cache(10**12),
        "batch_size is 0": lambda: fine.warmup(0),
        "length is 1000000000000": lambda: fine.warmup(1, 10**12),
        "length is 2.5": lambda: fine.warmup(1, 2.5),
        "more than 4,096 buckets": lambda: fine.warmup(1, 2**28),
        "60,000 rows of 268,435,456 tokens need": lambda: fixed.new_cache(60_000),
        "1,000 rows of 268,435,456 tokens need": lambda: fixed.warmup(1000),
        "crop is a number of over 30 digits": lambda: cache.crop(-(10**5000)),
        "crop is nan": lambda: cache.crop(float("nan")),
        "a row in beam_idx is 2": lambda: cache.reorder_cache([0, 2]),
        "rows in beam_idx is 1000000000000": lambda: cache.reorder_cache(torch.zeros(1).long().expand(10**12)),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


def test_embeddings_are_measured_as_their_tokens_are(tmp_path):
    model, ids, seen = shared_model("llama", num_hidden_layers=1), random_ids(1, 40), []
    (config := tmp_path / "measure.json").write_text(
        json.dumps({"mode": "MEASURE", "dump_stats_path": str(tmp_path / "stats")})
    )
    fast, embed = attnrewrite.compile(model, {"fp8": {"quant_config": config}}), model.get_input_embeddings()
    for stop, inputs in ((5, {"inputs_embeds": embed(ids[:, :5])}), (40, {"input_ids": ids})):
        fast(**inputs)
        layer = model.model.layers[0]
        values = layer.self_attn.v_proj(layer.input_layernorm(embed(ids[0, :stop]))).view(stop, 2, 16)
        seen.append(json.loads((tmp_path / "stats_attnrewrite.json").read_text())["layers"][0]["v"])
        assert_close(torch.tensor(seen[-1]), values.abs().amax((0, 2)))
    assert seen[0] != seen[1]


def test_a_cache_works_on_both_sides_of_inference_mode():
    fast, ids = ring_model(), random_ids(1, 20)
    with torch.inference_mode():
        cache = fast.new_cache()
        fast(ids[:, :10], cache=cache)
    assert_close(fast(ids[:, 10:], cache=cache).logits, fast(ids).logits[:, 10:])


def test_two_threads_with_separate_caches():
    fast, inputs = ring_model(), [random_ids(1, 150, seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda ids: in_chunks(fast, ids, [20] + [1] * 80), inputs))
    for ids, logits in zip(inputs, results, strict=True):
        assert_close(logits, fast(ids).logits)


@pytest.mark.parametrize("held", [0, 30, 150])
def test_a_saved_cache_continues_under_other_buckets(tmp_path, held):
    plan = {"window": {"size": [60, [8, "full"]], "sinks": 4}, "fp8": {"kv": True}}
    fast, ids = attnrewrite.compile(shared_model("llama"), plan), random_ids(2, 170)
    cache = fast.new_cache(2)
    if held:
        fast(ids[:, :held], attention_mask=torch.arange(held) >= torch.tensor([[0], [9]]), cache=cache)
    cache.save(tmp_path / "cache")
    other = attnrewrite.compile(tiny_model("llama"), plan | {"buckets": {"max_length": 300}})
    loaded = other.load_cache(tmp_path / "cache")
    assert_close(other(ids[:, held:], cache=loaded).logits, fast(ids[:, held:], cache=cache).logits)
    assert loaded.get_seq_length() == 170


def test_a_cache_that_does_not_belong_is_refused(tmp_path):
    fast, path = ring_model(), tmp_path / "cache"
    cache = fast.new_cache()
    fast(random_ids(1, 30), cache=cache)
    cache.save(path)
    strangers = {
        "another model": attnrewrite.compile(tiny_model("llama", seed=1), RING),
        "another window": attnrewrite.compile(shared_model("llama"), {"window": {"size": 59, "sinks": 4}}),
        "another gqa": attnrewrite.compile(shared_model("llama"), RING | {"gqa": {"mode": "expand"}}),
    }
    for message, other in strangers.items():
        with pytest.raises(InputError, match=message):
            other.load_cache(path)
    with pytest.raises(InputError, match="does not come from this compiled model"):
        other(random_ids(1, 1), cache=cache)
    whole = path.read_bytes()
    for damaged, message in (
        (whole[:-100], "cut off"),
        (whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:], "checksum"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            fast.load_cache(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(tensors, path, header):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    ring_model().new_cache(2).save(path := tmp_path / "cache")
    old = path.read_bytes()
    monkeypatch.setattr("attnrewrite.support.tensor_files.save_file", full_disk)
    with pytest.raises(InputError, match="No space"):
        ring_model().new_cache().save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("cache", old)]


def test_a_cache_of_format_1_still_opens():
    model, ids = PlainGPT(), torch.arange(3, 93)[None]
    for index, weight in enumerate(model.parameters()):  # Weights that no change to a random generator can alter.
        weight.copy_((torch.arange(weight.numel()) * (37 + 2 * index) % 101 - 50).view_as(weight) / 256)
    fast = attnrewrite.compile(model, {"window": {"size": 12, "sinks": 4}})
    cache = fast.load_cache(ROOT / "tests" / "data" / "cache_v1.safetensors")
    assert_close(fast(ids[:, 80:], cache=cache).logits, fast(ids).logits[:, 80:])
