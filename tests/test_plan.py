import json
from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

import attnrewrite
from attnrewrite import Plan, PlanError
from attnrewrite.ir import ops
from attnrewrite.model import parts_of
from attnrewrite.passes import MaskMod
from attnrewrite.plan.presets import PRESETS
from attnrewrite.plan.spans import moa_span
from tests.helpers import assert_close, dense_logits, kept_tokens_logits, random_ids, shared_model
from tests.tiny_models import tiny_model

KEYS = {"backend": "torch", "window": {"size": ["full", [8, 16]], "sinks": 4}, "fp8": {"kv": True}}
TOML = 'backend = "torch"\n\n[window]\nsize = ["full", [8, 16]]\nsinks = 4\n\n[fp8]\nkv = true\n'


def test_every_form_gives_the_same_plan(tmp_path):
    plan = Plan.load(KEYS)
    (tmp_path / "plan.toml").write_text(TOML)
    (tmp_path / "WINDOWS.TOML").write_bytes(
        b"\xef\xbb\xbf" + TOML.replace("\n", "\r\n").replace("full", "Full").encode()
    )
    plan.save(tmp_path / "plan.json")
    assert all(Plan.load(path) == plan for path in tmp_path.iterdir())
    assert json.loads((tmp_path / "plan.json").read_text()) == {"version": 1, **KEYS}
    assert Plan(**KEYS) == plan and Plan.load(None) == Plan.load({}) == Plan.load("exact")
    assert all(Plan.load(name).to_dict() == keys for name, keys in PRESETS.items())


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"windw": {}}, "Did you mean window"),
        ({"window": {"size": 8, "sink": 1}}, "Did you mean window.sinks"),
        ({"window": 8}, "must be a section"),
        ({"window": {"sinks": 4}}, "either size or file"),
        ({"window": {"size": 0}}, "window.size is 0"),
        ({"window": {"size": True}}, "window.size is True"),
        ({"window": {"size": [8, [4, "all"]]}}, r"window.size\[1\]\[1\]"),
        ({"window": {"size": 8, "sinks": -1}}, "window.sinks is -1"),
        ({"buckets": {"size": 8, "lengths": [8]}}, "not both"),
        ({"fp8": {"kv": "yes"}}, "true or false"),
        ({"backend": "cuda"}, "choose one of auto, torch, triton, hpu"),
        ({"version": 2}, "format version 2"),
        ({"alphas": [], "betas": []}, "MoA plan"),
        ("streming", "nor a preset"),
        ("missing.toml", "cannot read the plan missing.toml"),
    ],
)
def test_a_malformed_plan_names_its_fault(plan, message):
    with pytest.raises(PlanError, match=message):
        Plan.load(plan)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"[window", "not valid TOML"),
        ("a.json", b'{"fuse": true, "fuse": false}', "twice"),
        ("a.toml", TOML.encode("utf-16")[:-1], "Save it as UTF-8"),
    ],
)
def test_a_damaged_plan_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PlanError, match=message):
        Plan.load(tmp_path / name)


@pytest.mark.parametrize(
    ("family", "window", "message"),
    [
        ("llama", {"size": [8]}, "1 layers and the model 2"),
        ("llama", {"size": [8, [1, 2, 3]]}, "2 KV heads or 4 query heads"),
        ("llama", {"size": [8, 16], "positions": "cache"}, "different sizes"),
        ("gpt2", {"size": 8, "positions": "cache"}, "absolute position"),
        ("hunyuan_v1_dense", {"size": 8, "positions": "cache"}, "weighted norm after RoPE"),
    ],
)
def test_a_plan_that_does_not_fit_the_model(family, window, message):
    with pytest.raises(PlanError, match=message):
        attnrewrite.compile(shared_model(family), {"window": window})


def test_warnings_about_sinks():
    with pytest.warns(UserWarning, match="own window of 12 tokens hides the sinks"):
        attnrewrite.compile(shared_model("mistral"), {"window": {"size": 20, "sinks": 4}})
    with pytest.warns(UserWarning, match="trained length of 512"):
        attnrewrite.compile(shared_model("llama"), "streaming")


def test_each_pass_is_visible_and_leaves_a_graph_that_runs():
    model, ids = shared_model("llama"), random_ids(1, 40)
    plan = {"window": {"size": 9, "sinks": 2, "positions": "absolute"}, "fp8": {}}
    stages = parts_of(attnrewrite.compile(model, plan)).planned.stages
    watched = (ops.expand_heads, ops.quantize, ops.append)
    counts = {name: [len(program.calls(op)) for op in watched] for name, program in stages.items()}
    assert counts == {
        "rules": [4, 0, 0],
        "gqa": [0, 0, 0],
        "window": [0, 0, 0],
        "fp8": [0, 4, 0],
        "buckets": [0, 4, 2],
        "rows": [0, 4, 2],
    }
    for name, span in (("rules", None), ("gqa", None), ("window", 9)):
        assert_close(stages[name].module()(ids, torch.arange(40)), dense_logits(model, ids, [[span] * 4] * 2, sinks=2))


@pytest.mark.parametrize(
    ("alpha", "beta", "length", "span"),
    [
        (0, 0.625, 2049, 1280),
        (-1024, 1.0, 1124, 128),
        (2048, 0.5, 1124, 1152),
        (0, 0.125, 2024, 256),
        (1024, 0.0, 8192, 1024),
    ],
)
def test_moa_spans(alpha, beta, length, span):
    assert moa_span(alpha, beta, length) == span


def test_a_moa_file_beside_the_plan(tmp_path):
    moa = {"alphas": [[0, 0, 0, 192], [0, 0, 0, 0]], "betas": [[0, 0, 0.5, 0], [0, 0, 1, 0.3]]}
    (tmp_path / "moa.json").write_text(json.dumps(moa))
    (tmp_path / "plan.toml").write_text('[window]\nfile = "moa.json"\nlength = 500\n')
    model, ids = shared_model("llama"), random_ids(1, 300)
    fast = attnrewrite.compile(model, tmp_path / "plan.toml")
    assert_close(fast(ids).logits, dense_logits(model, ids, [[64, 64, 192, 128], [64, 64, 448, 128]], sinks=64))
    with pytest.raises(PlanError, match=r"takes window\.length"):
        attnrewrite.compile(model, {"window": {"file": tmp_path / "moa.json"}})


@pytest.mark.parametrize(
    ("sparsity", "spans"), [(0.5, [[None, 9], [9, None]]), (0, [[None, None]] * 2), (1, [[9, 9]] * 2)]
)
def test_a_duo_attention_folder(tmp_path, sparsity, spans):
    (tmp_path / "config.json").write_text('{"sink_size": 3, "recent_size": 8}')
    (tmp_path / "full_attention_heads.tsv").write_bytes(b"9.0e-01\t-1e-3\r\n0.4\t1.2\r\n\r\n")
    model, ids = shared_model("llama"), random_ids(1, 40)
    fast = attnrewrite.compile(model, {"window": {"file": tmp_path, "sparsity": sparsity}})
    by_query_head = [[span for span in layer for _ in range(2)] for layer in spans]
    assert_close(fast(ids).logits, dense_logits(model, ids, by_query_head, sinks=3))


@pytest.mark.parametrize(
    ("after", "positions"),
    [
        (lambda x: x.clamp(-8, 8), "absolute"),
        (lambda x: torch.where(x.abs() > 50, 0, x), "absolute"),
        (lambda x: x / x.abs().amax(-1, keepdim=True).clamp(min=9), "absolute"),
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), "cache"),
        (lambda x: torch.nn.functional.normalize(x, dim=-1) * 3, "cache"),
    ],
)
def test_cache_positions_need_ops_after_rope_that_commute_with_it(after, positions):
    model, rotate = tiny_model("llama", num_hidden_layers=1), modeling_llama.apply_rotary_pos_emb
    ids = random_ids(1, 40)
    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda *given: tuple(map(after, rotate(*given)))):
        fast = attnrewrite.compile(model, {"window": {"size": 9, "sinks": 2}})
        assert fast.report.positions == positions
        if positions == "cache":
            assert_close(fast(ids).logits[0, -1], kept_tokens_logits(model, ids[0], 39, 2, 9))
        else:
            assert_close(fast(ids).logits, dense_logits(model, ids, [[9] * 4], sinks=2))


def test_a_mask_that_only_looks_ahead_is_refused():
    with pytest.raises(PlanError, match="attention stays causal"):
        attnrewrite.compile(shared_model("llama"), passes=[MaskMod(lambda b, h, q, k: (k < 10) | (k <= q))])
