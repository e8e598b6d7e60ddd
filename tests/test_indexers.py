"""Models whose own attention chooses its keys, against the unmodified model."""

import json
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version

import attnrewrite
from attnrewrite import ContextOverflow, InputError, PlanError, UnsupportedModel
from attnrewrite.passes import MaskMod
from tests.batching import Caller, tokens
from tests.helpers import DEVICE, assert_close, gap, in_chunks, mean_kl, own_logits, random_ids, run_cli
from tests.tiny_sparse import BUDGETS, SPARSE, tiny_sparse

pytestmark = [
    pytest.mark.usefixtures("capture_each_model_once", "only_our_kernels"),
    pytest.mark.skipif(
        Version(transformers.__version__) < Version("5.27"), reason="its indexers are written otherwise"
    ),
]

model_of = cache(tiny_sparse)
KINDS = ("deepseek_v32", "minimax_m3_vl_text", "qwen4_text", "deepseek_v4")
"""Tokens, blocks by their best token, pooled blocks, and pooled keys."""


@pytest.mark.parametrize("family", sorted(SPARSE.keys() - {"kolibri1_1"}))
def test_it_equals_the_model_in_chunks_padded_saved_and_in_the_engine(family, tmp_path):
    model, ids = model_of(family), random_ids(2, 150)
    fast, expected = attnrewrite.compile(model), own_logits(model, ids)
    dense = tiny_sparse(family, **{key: 256 for key in BUDGETS if key in SPARSE[family]})
    assert gap(own_logits(dense, ids), expected) > 0.05 and fast.report.max_tokens is None
    assert_close(fast(ids).logits, expected)

    mask, held = torch.ones_like(ids), fast.new_cache(2)
    mask[1, :7] = 0
    begun = in_chunks(fast, ids[:, :45], [9, 1, 1, 30, 1, 1], mask[:, :45], held)
    held.save(tmp_path / "cache")
    got = torch.cat(
        [begun, in_chunks(fast, ids[:, 45:], [1, 1, 1, 90, 1, 1], cache=fast.load_cache(tmp_path / "cache"))], 1
    )
    assert_close(got[0], expected[0])
    assert_close(got[1, 7:], own_logits(model, ids[1:, 7:])[0])

    caller = Caller(fast, 2**21, drafts=1)
    caller.run(tokens(70), tokens(12, 1))
    jobs = caller.add(tokens(70) + tokens(3, 2), tokens(9, 3)), caller.add(tokens(30, 4), tokens(9, 5))
    caller.finish()
    assert jobs[0].cached == 64
    caller.check_logits(lambda ids: model(ids, use_cache=False))


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "c++") for family in KINDS[::3]), *((family, "triton") for family in (KINDS[0], KINDS[1], KINDS[3]))],
)
def test_the_kernels_equal_the_model(family, backend):
    model = model_of(family) if backend == "c++" or DEVICE.type == "cpu" else tiny_sparse(family).to(DEVICE)
    fast = attnrewrite.compile(model, {"backend": "triton"} if backend == "triton" else {"fuse": True})
    ids = random_ids(1, 100 if backend == "c++" else 37)
    assert_close(in_chunks(fast, ids, [26, 1, 1, 1, 1, 1, 1, 1, 60]), own_logits(model, ids))


def test_a_latent_stays_a_latent_beside_the_indexer_s_keys():
    report = attnrewrite.compile(model_of("glm_moe_dsa")).report.to_dict(128)
    latent, index = 128 * 4 * (16 + 8), 128 * 4 * 16
    assert [layer["cache_bytes"] for layer in report["layers"]] == [latent + index, latent, latent + index]
    assert report["original_cache_bytes"] == report["cache_bytes"]
    assert report["layers"][1]["mask"] == "indexer chooses 16 tokens"


@pytest.mark.parametrize("family", KINDS[::3])
def test_with_a_codec_beams_and_drafts(family):
    model, ids = model_of(family), random_ids(1, 15).repeat(1, 4)
    rounded = attnrewrite.compile(model, {"kv": {"format": "int8"}})
    assert mean_kl(own_logits(model, ids), in_chunks(rounded, ids, [30, 1, 1])) < 0.01
    fast, settings = attnrewrite.compile(model), {"max_new_tokens": 12, "eos_token_id": None, "do_sample": False}
    assert torch.equal(fast.generate(ids, num_beams=2, **settings), model.generate(ids, num_beams=2, **settings))
    assert torch.equal(fast.generate(ids, prompt_lookup_num_tokens=5, **settings), model.generate(ids, **settings))


def test_eager_attention_and_expanded_heads(tmp_path):
    model, ids = tiny_sparse("deepseek_v32"), random_ids(1, 60)
    model.set_attn_implementation("eager")
    expanded = attnrewrite.compile(model, {"latent": {"mode": "expand"}})
    expanded(ids[:, :40], cache=(held := expanded.new_cache()))
    held.save(tmp_path / "cache")
    fast = attnrewrite.compile(model)
    assert_close(
        fast(ids[:, 40:], cache=fast.load_cache(tmp_path / "cache")).logits, own_logits(model, ids)[:, 40:], 2e-3
    )
    with pytest.raises(InputError, match="another choice of keys"):
        attnrewrite.compile(tiny_sparse("deepseek_v32", index_topk=32)).load_cache(tmp_path / "cache")


def test_a_choice_in_two_stages_holds_only_while_it_takes_every_key():
    model, ids = model_of("kolibri1_1"), random_ids(1, 23)
    fast = attnrewrite.compile(model)
    assert_close(fast(ids[:, :22]).logits, own_logits(model, ids[:, :22]))
    with pytest.raises(ContextOverflow):
        fast(ids)


@pytest.mark.parametrize("family", KINDS[:2])
def test_an_indexer_that_takes_other_keys_is_refused(family):
    model = tiny_sparse(family)
    home = __import__(type(model).__module__, fromlist=[""])
    own = home.select_topk_indices

    def lowest(scores, budget, deterministic=False):
        return own(torch.where(scores.isinf(), scores, -scores), budget)

    with (
        mock.patch.object(home, "select_topk_indices", lowest),
        pytest.raises(UnsupportedModel, match="takes other keys"),
    ):
        attnrewrite.compile(model)


@pytest.mark.parametrize(
    ("family", "plan", "passes", "words"),
    [
        ("deepseek_v32", {"select": {"policy": "top", "keep": 8}}, [], "already chooses its keys"),
        ("deepseek_v4", {"window": {"size": 8}}, [], "no one position"),
        ("deepseek_v4", {}, [MaskMod(lambda b, h, q, k: k != 3)], "no one position"),
    ],
)
def test_what_cannot_combine_is_refused(family, plan, passes, words):
    with pytest.raises(PlanError, match=words):
        attnrewrite.compile(model_of(family), plan, passes=passes)


def test_inspect_and_plan_count_the_indexer_s_keys(tmp_path):
    (model := model_of("deepseek_v32")).config.save_pretrained(tmp_path)
    held = attnrewrite.compile(model)(random_ids(1, 1024), logits_to_keep=1).cache.nbytes
    config = model.config
    assert held == 1024 * 4 * 2 * (config.kv_lora_rank + config.qk_rope_head_dim + config.index_head_dim)
    assert json.loads(run_cli("inspect", tmp_path, "--length", 1024, "--json").out)["cache_bytes"] == held
    shown = run_cli("plan", tmp_path, "--memory", held - 1, "--length", 1024)
    assert shown.code == 0 and "some precision" in shown.out and f"{held // 1024}.0 KiB" in shown.out
