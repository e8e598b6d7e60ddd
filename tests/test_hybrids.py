"""Hybrids, whose mixers carry a state beside the attention cache. The oracle is the original's uncached forward."""

import json
from functools import cache

import pytest
import torch
from transformers.models.qwen3_next import modeling_qwen3_next

import attnrewrite
from attnrewrite import InputError, PlanError, UnsupportedModel
from attnrewrite.backends.mixers import scans
from attnrewrite.capture.untouched import ModuleState
from attnrewrite.chat.conversation import Chat, Template
from attnrewrite.model import parts_of
from attnrewrite.passes import MaskMod
from attnrewrite.plan.planner import plan_model
from tests.batching import Caller, bytes_for, random_load, tokens
from tests.helpers import (
    assert_close,
    byte_tokenizer,
    in_chunks,
    modded_logits,
    own_logits,
    random_ids,
    run_cli,
    save_with_tokenizer,
)
from tests.sweep import generate_error
from tests.tiny_hybrids import tiny_hybrid

pytestmark = pytest.mark.usefixtures("capture_each_model_once")
DELTA, MAMBA_2 = "qwen3_next", "bamba"
ONE_OF_EACH_KIND = [DELTA, MAMBA_2, "lfm2", "jamba", "kimi_linear"]
"""The last has a decay for each channel, and latent attention."""
BOTH = pytest.mark.parametrize("family", [DELTA, MAMBA_2])
PLAN = {"buckets": {"size": 16, "chunk": 70}}
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


@cache
def model_of(family):
    return tiny_hybrid(family, vocab_size=259)


@cache
def compiled(family):
    return attnrewrite.compile(model_of(family), PLAN)


def assert_goes_on(fast, family, cache, seen):
    more = random_ids(len(seen), 5, seed=9)
    assert_close(
        in_chunks(fast, more, [1], cache=cache), own_logits(model_of(family), torch.cat([seen, more], 1))[:, -5:]
    )


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_mixed_chunks_padded_rows_and_generate(family):
    model, ids = model_of(family), random_ids(3, 120)
    before, fast = ModuleState(model), compiled(family)
    assert before.first_change() is None
    mask = torch.ones_like(ids)
    mask[1, :40] = mask[2, 2:9] = mask[2, 90:] = 0
    got = in_chunks(fast, ids, [3, 1, 1, 80, 2, 1], mask)
    for row, real in enumerate(mask.bool()):
        assert_close(got[row, real], own_logits(model, ids[None, row, real])[0], 2e-4)
    assert generate_error(model, fast) < 2e-4


@BOTH
def test_a_mixer_after_the_last_attention_gets_the_tokens_whose_logits_are_not_wanted(family):
    fast, ids = compiled(family), random_ids(1, 30)
    result = fast(ids, logits_to_keep=1)
    assert_close(result.logits, own_logits(model_of(family), ids)[:, -1:])
    assert_goes_on(fast, family, result.past_key_values, ids)


def test_plans_and_passes_apply_to_the_attention_alone():
    def mask(b, h, q, k):
        return (q - k) % 3 != 1

    model, ids = model_of(DELTA), random_ids(1, 90)
    plan = {"window": {"size": 9, "sinks": 2, "positions": "absolute"}}
    fast = attnrewrite.compile(model, plan, passes=[MaskMod(mask)])
    expected = modded_logits(model, ids, lambda b, h, q, k: mask(b, h, q, k) & ((k < 2) | (q - k < 9)))
    assert_close(in_chunks(fast, ids, [5, 1, 70, 1]), expected)


def test_fuse():
    model = tiny_hybrid(MAMBA_2, num_hidden_layers=2, attn_layer_indices=[0])
    fast, ids = attnrewrite.compile(model, {"fuse": True}), random_ids(2, 30)
    assert_close(in_chunks(fast, ids, [20, 1, 1, 1]), own_logits(model, ids))


def test_triton_in_its_interpreter():
    fast, ids = attnrewrite.compile(model_of(MAMBA_2), {"backend": "triton"}), random_ids(1, 9)
    assert_close(in_chunks(fast, ids, [7, 1]), own_logits(model_of(MAMBA_2), ids))


def test_a_fork_a_reordering_and_a_reset_take_the_state_along():
    fast, ids = compiled(DELTA), random_ids(2, 20)
    cache = fast(ids).past_key_values
    fork = cache.fork()
    assert_goes_on(fast, DELTA, cache, ids)
    fork.reorder_cache([1, 1, 0])
    assert_goes_on(fast, DELTA, fork, ids[[1, 1, 0]])
    cache.reset()
    assert_goes_on(fast, DELTA, cache, ids[:, :0])


def test_a_static_cache_that_is_used_again_starts_from_no_state():
    fast, ids = attnrewrite.compile(model_of(DELTA), {"buckets": {"max_length": 64}}), random_ids(1, 20)
    fast.warmup(1, 64)
    cache = fast(ids).past_key_values
    cache.reset()
    assert_goes_on(fast, DELTA, cache, ids[:, :0])


@BOTH
def test_a_saved_cache_has_the_state(family, tmp_path):
    fast, ids = compiled(family), random_ids(2, 20)
    fast(ids).past_key_values.save(path := tmp_path / "cache.safetensors")
    assert_goes_on(fast, family, fast.load_cache(path), ids)


def test_a_call_that_fails_leaves_the_state_as_it_was(monkeypatch):
    fast, ids, calls = compiled(DELTA), random_ids(1, 20), iter(range(3))
    cache, dense = fast(ids).past_key_values, scans.Scan.dense

    def interrupted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return dense(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scans.Scan, "dense", interrupted)
        fast(random_ids(1, 100, seed=1), cache=cache)
    assert_goes_on(fast, DELTA, cache, ids)


def test_a_crop_needs_a_recording():
    fast, ids = compiled(DELTA), random_ids(2, 40)
    cache = fast(ids[:, :20]).past_key_values
    with pytest.raises(InputError, match=r"cannot crop 3 tokens: the state of model\.layers\.0"):
        cache.crop(-3)
    cache.activate_past_recording()
    in_chunks(fast, ids[:, 20:], [6, 1, 1], cache=cache)
    cache.crop(-15)
    assert_goes_on(fast, DELTA, cache, ids[:, :25])


@BOTH
def test_beams_and_drafts_say_what_the_original_does_without_a_cache(family):
    model, fast, ids = model_of(family), compiled(family), random_ids(1, 6).repeat(1, 3)
    beams = model.generate(ids, num_beams=3, use_cache=False, **GREEDY)
    assert torch.equal(fast.generate(ids, num_beams=3, **GREEDY), beams)
    greedy = model.generate(ids, use_cache=False, **GREEDY)
    assert torch.equal(fast.generate(ids, prompt_lookup_num_tokens=4, **GREEDY), greedy)
    other = compiled(DELTA if family == MAMBA_2 else MAMBA_2)
    assert torch.equal(fast.generate(ids, assistant_model=other, **GREEDY), greedy)


def test_a_second_turn_reuses_the_state_of_a_prefix():
    caller, prompt = Caller(compiled(DELTA)), tokens(150)
    caller.run(prompt, tokens(5, 1))
    assert caller.run(prompt + tokens(30, 2)).cached == 128
    assert caller.run(prompt[:140] + tokens(3, 3)).cached == 128
    caller.check_logits(lambda ids: model_of(DELTA)(ids, use_cache=False))


@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, {"size": 60, "sinks": 4})])
def test_random_loads_in_a_pool_that_is_too_small_for_them(seed, window):
    fast = attnrewrite.compile(model_of(MAMBA_2), PLAN | ({"window": window} if window else {}))
    caller = Caller(fast, 2 * bytes_for(fast, 320), most_running=4)
    random_load(caller, seed, jobs=8, longest=320)
    caller.check_logits()


def test_a_chat_whose_template_rewrites_the_past_reads_it_again():
    forgets_replies = (
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content if m.role == 'user' else '...' }}<end>\n{% endfor %}"
        "<start>assistant\n"
    )
    fast, tokenizer = compiled(DELTA), byte_tokenizer()
    chat = Chat(fast, Template(tokenizer, forgets_replies, None), 6)
    for turn in ("one", "two", "three"):
        list(chat.reply(turn))
        reply = chat.latest[1]
        assert_goes_on(
            fast, DELTA, chat.cache.fork(), torch.tensor([reply.prompt + reply.tokens])[:, : chat.cache.lengths[0]]
        )


def test_verify_sees_a_scan_that_loses_its_state(monkeypatch):
    def forgetful(self, rows, count, state, *others):
        """With two rows, since compiling checks one."""
        own(self, rows, count, state.zero_() if len(rows.starts) > 1 else state, *others)

    assert attnrewrite.verify(model_of(MAMBA_2), PLAN, length=40).ok
    own = scans.Scan.run_alike
    monkeypatch.setattr(scans.Scan, "run_alike", forgetful)
    assert not attnrewrite.verify(model_of(MAMBA_2), PLAN, length=40).lowering.ok


def test_inspect_counts_the_states(tmp_path):
    folder, fast = save_with_tokenizer(model_of(MAMBA_2), tmp_path), compiled(MAMBA_2)
    content = json.loads(run_cli("inspect", folder, "--length", 256, "--batch", 2, "--json").out)
    assert [mixer["op"] for mixer in content["mixers"]] == ["causal_conv", "scan"] * 2
    assert content["mixers"][1]["state_shape"] == [8, 8, 16]
    assert content["cache_bytes"] == fast(random_ids(2, 256), logits_to_keep=1).past_key_values.nbytes


def test_each_command_copes_with_a_model_that_has_no_attention(tmp_path):
    folder = save_with_tokenizer(tiny_hybrid("mamba", vocab_size=259), tmp_path / "model")
    (text := tmp_path / "text").write_text("Some words to read. " * 40)
    assert "causal_conv" in run_cli("inspect", folder).out
    table = run_cli("plan", folder, "--memory", "1MiB", "--length", "1k").out
    assert "chosen" in table and "int8" not in table
    assert run_cli("verify", folder, "--length", 20).code == 0
    for command in (["calibrate"], ["search", "--length", 256]):
        outcome = run_cli(*command, folder, "--text", text, "--out", tmp_path / "out.json")
        assert outcome.code == 2 and "has none" in outcome.err


def test_a_state_cannot_be_split_among_ranks():
    model, mixer = model_of(DELTA), r"causal_conv in model\.layers\.0\.linear_attn"
    planned = parts_of(compiled(DELTA)).planned
    with pytest.raises(PlanError, match=f"{mixer} cannot be split among ranks"):
        plan_model(model, attnrewrite.Plan.load({"parallel": {"tensor": 2}}), planned.rules, 448)


def test_a_function_that_differs_from_its_entry_is_refused(monkeypatch):
    own = modeling_qwen3_next.torch_chunk_gated_delta_rule

    def a_little_off(query, key, value, g, beta, **others):
        return own(query, key, value, 1.01 * g, beta, **others)

    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", a_little_off)
    with pytest.raises(UnsupportedModel, match="entry gated_delta_rule, but "):
        attnrewrite.compile(tiny_hybrid(DELTA))
    assert modeling_qwen3_next.torch_chunk_gated_delta_rule is a_little_off
