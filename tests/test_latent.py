"""A cache of the latent gives the model's logits, and a layer that cannot have one stays expanded and says why."""

import json
import os
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import attnrewrite
from attnrewrite import InputError, PlanError
from attnrewrite.analysis.recognize import all_rules
from attnrewrite.ir import latent
from attnrewrite.model import parts_of
from attnrewrite.passes import MaskMod, ScoreMod
from attnrewrite.plan.planner import plan_model
from tests.batching import Caller, tokens
from tests.data import latent_caches
from tests.helpers import (
    DEVICE,
    assert_close,
    in_chunks,
    kept_tokens_logits,
    modded_logits,
    own_logits,
    random_ids,
    run_cli,
)
from tests.hpu.standin import running
from tests.tiny_hybrids import HYBRIDS, tiny_hybrid
from tests.tiny_models import VOCAB, tiny_config, tiny_model

pytestmark = pytest.mark.usefixtures("capture_each_model_once")

RANK = 40
"""Wider than a head's key, as in real models, so that long chunks are cheaper expanded."""
LATENT, EXPANDED = (RANK + 8) * 4, 4 * (24 + 16) * 4
"""Bytes for one token of one layer."""
CHUNKS = [40, 1, 5, 70, 1]
EXPAND = {"latent": {"mode": "expand"}}
FAMILIES = ["minicpm3"]
if "ATTNREWRITE_SWEEP" in os.environ:
    FAMILIES += ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "youtu", "axk1", "sarvam_mla", "longcat_flash"]
    FAMILIES += ["mistral4", "kimi_linear", "bailing_hybrid"]


@cache
def deepseek(device="cpu"):
    return tiny_model("deepseek_v3", kv_lora_rank=RANK, num_hidden_layers=1).to(device)


def bytes_a_token(fast):
    fast(random_ids(1, 64), cache=(held := fast.new_cache()))
    return held.nbytes / 64


def notes(fast):
    return " ".join(note for note in fast.report.notes if "latent" in note)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.gpu), "hpu"])
def backend(request):
    with running("GAUDI2") if request.param == "hpu" else nullcontext():
        yield request.param


def on(backend):
    return deepseek("cuda") if backend == "triton" and DEVICE.type == "cuda" else deepseek()


def of_family(family):
    if family == "mistral4":  # transformers lists it among the vision-language models only.
        torch.manual_seed(0)
        return transformers.Mistral4ForCausalLM(tiny_config(family)).eval()
    if family == "longcat_flash":
        return tiny_model(family, head_dim=8, num_layers=1, zero_expert_num=2)
    return (tiny_hybrid if family in HYBRIDS else tiny_model)(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_with_a_cache_as_large_as_its_latent(family):
    model, ids = of_family(family), random_ids(2, 128)
    fast, config = attnrewrite.compile(model), model.config
    assert_close(
        in_chunks(fast, ids[:, :64], [30, 1, 1], cache=(held := fast.new_cache(2))), own_logits(model, ids[:, :64])
    )
    before = held.nbytes
    assert_close(in_chunks(fast, ids[:, 64:], [1, 9], cache=held), own_logits(model, ids)[:, 64:])
    assert (
        held.nbytes - before == 2 * 64 * len(fast.report.layers) * (config.kv_lora_rank + config.qk_rope_head_dim) * 4
    )
    assert family in HYBRIDS or held.nbytes == 2 * before


def test_rows_that_expand_beside_rows_that_absorb(backend, monkeypatch):
    model, ids = on(backend), random_ids(3, 117)
    mask = torch.ones_like(ids)
    mask[1, 46:115], mask[2, 50:113] = 0, 0  # In the chunk of 70, these rows have 1 and 7 tokens.
    fast, expand, expanded = attnrewrite.compile(model, {"backend": backend}), latent.expand, set()
    monkeypatch.setattr(latent, "expand", lambda *args: expanded.add(held.get_seq_length()) or expand(*args))
    logits = in_chunks(fast, ids, CHUNKS, mask, held := fast.new_cache(3))
    for row, real in enumerate(mask.bool()):
        assert_close(logits[row, real], own_logits(model, ids[row, real][None])[0])
    assert expanded == {0, 46}


def test_a_window_with_sinks_at_cache_positions(backend):
    model, ids = on(backend), random_ids(1, 150)
    fast = attnrewrite.compile(model, {"backend": backend, "window": {"size": 50, "sinks": 4}})
    logits = in_chunks(fast, ids, [60, 1, 18, 70])
    assert fast.report.positions == "cache" and "latent" in fast.report.passes
    for step in (0, 53, 54, 59, 60, 61, 78, 79, 120, 148, 149):
        assert_close(logits[0, step], kept_tokens_logits(model, ids[0], step, 4, 50))


def test_masks_and_score_functions_that_differ_by_head(backend):
    def mask(b, h, q, k):
        return (q - k < 9 + 20 * h) | (k % 8 == h)

    def score(score, b, h, q, k):
        return (score * (h + 1)).tanh() - torch.log1p(q - k) / (h + 2)

    model, ids = on(backend), random_ids(1, 72)
    fast = attnrewrite.compile(model, {"backend": backend}, passes=[MaskMod(mask), ScoreMod(score)])
    assert_close(in_chunks(fast, ids, [66, 1]), modded_logits(model, ids, mask, score))
    assert "latent" in fast.report.passes


def test_the_pool_holds_latents_and_reuses_them(backend):
    plan = {"window": {"size": 70, "sinks": 2}, "buckets": {"chunk": 100}}
    caller = Caller(attnrewrite.compile(on(backend), plan | {"backend": backend}))
    caller.add(tokens(70), tokens(3, 1))
    caller.add(tokens(3, 2), tokens(3))
    again = caller.add(tokens(70) + tokens(90, 3), tokens(2))
    caller.finish()
    assert again.cached == 64
    assert {tuple(x.shape[1::2]) for x in caller.pool.tensors} == {(1, RANK + 8)}
    caller.check_logits(alone=attnrewrite.compile(deepseek(), plan | EXPAND))


def test_verify_holds_the_backend_to_the_reference():
    assert attnrewrite.verify(deepseek(), {"window": {"size": 20, "sinks": 2}}, length=64)


def test_half_precision_is_as_close_as_the_model_itself():
    model, ids = tiny_model("youtu", kv_lora_rank=RANK, num_hidden_layers=1).bfloat16(), random_ids(1, 90)
    logits, own = in_chunks(attnrewrite.compile(model), ids, [40] + [1, 9] * 5), own_logits(model, ids)
    exact = own_logits(model.float(), ids)
    assert (logits - exact).norm() < 1.5 * (own - exact).norm()


def test_the_graph_reads_the_models_own_weights():
    model, ids = Spelled(usual).eval(), random_ids(1, 20)
    fast = attnrewrite.compile(model)
    before = in_chunks(fast, ids, [9, 1])
    model.up.weight.data.neg_()
    assert_close(in_chunks(fast, ids, [9, 1]), model(ids))
    assert not torch.allclose(before, model(ids), atol=0.01)
    assert set(map(id, parts_of(fast).program.attributes.values())) <= set(map(id, model.parameters()))


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (EXPAND, 'latent.mode = "expand"'),
        ({"gqa": {"mode": "expand"}}, 'gqa.mode = "expand"'),
        ({"fp8": {"attention": True}}, "FP8 matmuls"),
    ],
)
def test_a_plan_that_needs_the_heads_says_what_they_cost(plan, cause):
    planned = plan_model(deepseek(), attnrewrite.Plan(**plan), all_rules(()))
    assert all([name for name, *_ in store.parts][:2] == ["k", "v"] for store in planned.program.stores)
    assert cause in planned.notes[-1]
    assert f"{EXPANDED} bytes a token, which is 3.3 times the latent's {LATENT}" in planned.notes[-1]


@pytest.mark.parametrize(
    ("plan", "slot_bytes"),
    [
        ({"fp8": {}}, [RANK + 8 + 2 * 4]),
        ({"window": {"size": [["full", 64, 9, 9]]}}, [LATENT]),
        ({"parallel": {"tensor": 2}}, [LATENT]),
        (EXPAND | {"window": {"size": [["full", 64, 9, 9]]}}, [EXPANDED // 4, 3 * EXPANDED // 4]),
    ],
)
def test_a_latent_stays_a_latent_unless_the_plan_says_otherwise(plan, slot_bytes):
    planned = plan_model(deepseek(), attnrewrite.Plan(**plan), all_rules(()))
    assert [store.slot_bytes for store in planned.program.stores] == slot_bytes


def test_the_mode_is_checked():
    with pytest.raises(PlanError, match=r"latent\.mode"):
        attnrewrite.Plan(latent={"mode": "absorb"})


def test_calibration_and_export_take_the_heads(tmp_path):
    attnrewrite.calibrate(deepseek(), random_ids(1, 32), tmp_path / "scales.json")
    assert len(set(json.loads((tmp_path / "scales.json").read_text())["layers"][0]["v"])) == 4
    attnrewrite.export(deepseek(), {}, tmp_path / "out", format="pt2", max_length=16)
    assert "latent" not in (tmp_path / "out" / "manifest.json").read_text()


def test_inspect_needs_no_weights(tmp_path):
    """One layer of DeepSeek-V3. All 61 take 70,272 bytes a token."""
    transformers.AutoConfig.for_model("deepseek_v3", num_hidden_layers=1).save_pretrained(tmp_path)
    content = json.loads(run_cli("inspect", tmp_path, "--dtype", "bfloat16", "--json").out)
    assert content["cache_bytes"] == content["original_cache_bytes"] == 4096 * 70_272 // 61
    assert "1,152 bytes a token in bfloat16, where expanded heads would take 81,920" in content["notes"][0]


class Spelled(nn.Module):
    """One layer of latent attention, in which `heads` makes the keys and values from the latent and the shared part."""

    def __init__(self, heads, bias=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCAB, 64), nn.Linear(64, VOCAB)
        self.q, self.down, self.up = nn.Linear(64, 96), nn.Linear(64, 24), nn.Linear(20, 128, bias)
        self.other, self.heads = nn.Parameter(torch.randn(20, 64) / 4), heads

    def forward(self, ids):
        x = self.embed(ids)
        down = self.down(x)
        k, v = self.heads(self, down[..., :20].tanh(), down[:, None, :, 20:].expand(-1, 4, -1, -1))
        q = split(self.q(x))[..., : k.shape[-1]]
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] < 4)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


def split(x, heads=4):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def usual(model, latent, shared, between=lambda x: x):
    k, v = split(between(model.up(latent))).chunk(2, -1)
    return torch.cat([k, shared], -1), v


def shared_first_and_all_keys_before_all_values(model, latent, shared):
    k, v = map(split, model.up(latent).chunk(2, -1))
    return torch.cat([shared[..., 2:], shared[..., :2], k], -1), v


def two_weights_and_nothing_shared(model, latent, shared):
    return split(latent @ model.other), split(model.up(latent))[..., 9:25]


def two_kv_heads(model, latent, shared):
    both = split(model.up(latent), 2)
    return torch.cat([both[..., 40:60], shared[:, :2]], -1), both[..., :16]


def shared_in_the_middle(model, latent, shared):
    k, v = usual(model, latent, shared)
    return torch.cat([k[..., :8], k[..., 16:], k[..., 8:16]], -1), v


def heads_out_of_order(model, latent, shared):
    k, v = usual(model, latent, shared)
    return k, torch.cat([v[:, 1:2], v[:, :1], v[:, 2:]], 1)


@pytest.mark.parametrize(
    ("model", "found"),
    [
        (Spelled(shared_first_and_all_keys_before_all_values), 24),
        (Spelled(two_weights_and_nothing_shared), 20),
        (Spelled(two_kv_heads), 24),
        (Spelled(usual, bias=True), "aten.linear in up has a bias"),
        (
            Spelled(lambda *given: usual(*given, lambda x: x.clamp(max=50))),
            "aten.clamp in the top module, which is not",
        ),
        (Spelled(shared_in_the_middle), "not one run of each head's own channels"),
        (Spelled(heads_out_of_order), "not evenly spaced"),
    ],
    ids=["shared first", "two weights", "groups", "bias", "linear on trial inputs", "middle", "out of order"],
)
def test_other_spellings_are_proved_or_stay_expanded(model, found):
    fast, ids = attnrewrite.compile(model.eval()), random_ids(1, 140)
    assert_close(in_chunks(fast, ids, CHUNKS), model(ids))
    if isinstance(found, int):
        assert bytes_a_token(fast) == found * 4
    else:
        assert bytes_a_token(fast) == 4 * (20 + 16) * 4 and found in notes(fast)


def test_an_adapter_keeps_its_own_layer_expanded():
    peft = pytest.importorskip("peft")
    targets = ["0.self_attn.kv_a_proj_with_mqa", "1.self_attn.kv_b_proj"]
    config = peft.LoraConfig(target_modules=targets, r=2, init_lora_weights=False)
    model, ids = peft.get_peft_model(tiny_model("youtu", kv_lora_rank=RANK), config).eval(), random_ids(1, 30)
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids, [20, 1]), model(ids, use_cache=False).logits)
    assert bytes_a_token(fast) == LATENT + EXPANDED and "In layer 1, its heads come from aten.add" in notes(fast)


def test_a_quantised_projection_stays_expanded(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # It would compute in bfloat16.
    tiny_model("youtu", num_hidden_layers=1).save_pretrained(tmp_path)
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": "cpu"}}
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options), random_ids(1, 30)
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids, [20, 1]), own_logits(model, ids), 2e-3)
    assert "model.layers.0.self_attn.kv_b_proj, which is an opaque call" in notes(fast)


fixed_model = cache(latent_caches.fixed_model)


@cache
def reader(name):
    return attnrewrite.compile(fixed_model(), latent_caches.CACHES[name][0])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", latent_caches.CACHES)
def test_released_caches_of_expanded_heads_go_on_with_the_same_logits(name, version, tmp_path):
    fast, columns = reader(name), latent_caches.CACHES[name][1]
    released = latent_caches.path_of(name, version)
    assert "0.k" in load_file(released)
    fast.load_cache(released).save(tmp_path / "again")
    assert "0.latent" in load_file(tmp_path / "again")
    for path in (released, tmp_path / "again"):
        logits = latent_caches.go_on(fast, fast.load_cache(path), columns)
        assert_close(logits, load_file(latent_caches.path_of("logits", version))[name], 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_expanded_heads_open_though_the_weights_lose_part_of_the_latent(dtype, tmp_path):
    model, ids = Spelled(usual).eval(), random_ids(2, 40)
    left, scales, right = torch.linalg.svd(model.up.weight, full_matrices=False)
    model.up.weight.copy_(left * scales * torch.logspace(0, -12, 20) @ right)
    expanded, fast = attnrewrite.compile(model.to(dtype), EXPAND), attnrewrite.compile(model)
    expanded(ids[:, :30], cache=(held := expanded.new_cache(2)))
    held.save(tmp_path / "cache")
    logits = fast(ids[:, 30:], cache=(opened := fast.load_cache(tmp_path / "cache"))).logits.float()
    expected = expanded(ids[:, 30:], cache=held).logits.float()
    assert (logits - expected).norm() < max(1e-5, 2 * torch.finfo(dtype).eps) * expected.norm()
    opened.save(tmp_path / "cache")
    with pytest.raises(InputError, match=r"latent\.mode"):
        expanded.load_cache(tmp_path / "cache")


def test_heads_that_no_latent_gives_are_refused():
    """Version 1 knows a model by a sample of its weights, which misses this change."""
    model = latent_caches.fixed_model()
    model.model.layers[0].self_attn.kv_b_proj.weight[1, 1:9] += 1
    with pytest.raises(InputError, match="do not make from any latent"):
        attnrewrite.compile(model).load_cache(latent_caches.path_of("dense", 1))
