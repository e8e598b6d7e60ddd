"""Calibration, static scales and optimum-habana's QUANT_CONFIG files."""

import json
import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnrewrite
from attnrewrite import PlanError
from attnrewrite.ir import ops
from attnrewrite.model import parts_of
from attnrewrite.plan.quant_config import read_quant_config
from tests.helpers import DEVICE, dense_logits, in_chunks, mean_kl, own_logits, random_ids, run_cli, shared_model
from tests.tiny_models import tiny_model

FP8_SHOWS = 1e-4
"""A KL that float32 rounding does not reach. It gives about 1e-12, which is above zero too."""


@pytest.fixture(scope="module")
def scales(tmp_path_factory):
    path = tmp_path_factory.mktemp("scales") / "scales.json"
    attnrewrite.calibrate(shared_model("llama"), random_ids(1, 128, seed=5), path, length=64)
    return path


@pytest.fixture
def quant_config(tmp_path):
    def write(mode="QUANTIZE", **keys):
        path = tmp_path / f"{mode}.json"
        path.write_text(
            json.dumps({"method": "HOOKS", "mode": mode, "dump_stats_path": str(tmp_path / "out" / "measure"), **keys})
        )
        return path

    return write


def test_calibration_records_the_largest_magnitudes(scales):
    seen = []
    dense_logits(
        shared_model("llama"),
        random_ids(1, 128, seed=5).view(2, 64),
        [[None] * 4] * 2,
        store=lambda x: seen.append(x) or x,
    )
    content = json.loads(scales.read_text())
    recorded = [layer[name] for layer in content["layers"] for name in "kv"]
    torch.testing.assert_close(torch.tensor(recorded), torch.stack([x.abs().amax((0, 2, 3)) for x in seen]))
    assert content["version"] == 1 and content["model"] == "LlamaForCausalLM"
    assert [len(values) for values in content["layers"][0].values()] == [4, 2, 2, 4]


@pytest.mark.gpu
def test_calibration_on_triton_equals_that_on_torch(tmp_path):
    model, recorded = tiny_model("llama").to(DEVICE), []
    for backend in ("torch", "triton"):
        plan = {"backend": backend, "window": {"size": 60, "sinks": 4}, "buckets": {"chunk": 50}}
        attnrewrite.calibrate(model, random_ids(1, 100), path := tmp_path / backend, plan=plan)
        recorded.append(json.loads(path.read_text())["layers"])
    torch.testing.assert_close(*recorded, rtol=1e-4, atol=0)


def test_probabilities_stay_below_one_under_sink_logits(tmp_path):
    attnrewrite.calibrate(shared_model("gpt_oss"), random_ids(1, 32), tmp_path / "scales.json")
    assert all(
        0 < p < 1
        for layer in json.loads((tmp_path / "scales.json").read_text())["layers"]
        for p in layer["probabilities"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"attention": True}, {"kv": False, "attention": True}], ids=str)
def test_static_scales_on_both_backends(scales, keys):
    model, ids = tiny_model("llama").to(DEVICE), random_ids(2, 80)
    window = {"window": {"size": [[8, "full"], 30], "sinks": 2}}
    mask, plan = torch.arange(80) >= torch.tensor([[0], [9]]), window | {"fp8": {"scales": scales, **keys}}
    fasts = [attnrewrite.compile(model, plan | {"backend": backend}) for backend in ("torch", "triton")]
    whole, chunked = in_chunks(fasts[0], ids, [80], mask)[mask], in_chunks(fasts[1], ids, [70, 1, 1], mask)[mask]
    assert mean_kl(whole, chunked) < 2e-3
    assert FP8_SHOWS < mean_kl(in_chunks(attnrewrite.compile(model, window), ids, [80], mask)[mask], whole) < 0.05
    assert [fast.report.clipped for fast in fasts] == [0, 0]
    assert fasts[0].report.layers[0].cache_dtype == ("float32" if keys.get("kv") is False else "float8_e4m3fn")


@pytest.mark.gpu
def test_values_past_their_range_saturate_and_are_counted(scales):
    model, counts = tiny_model("llama").to(DEVICE), []
    model.model.layers[1].self_attn.k_proj.weight[3] *= 1000
    for backend in ("torch", "triton"):
        fast = attnrewrite.compile(model, {"backend": backend, "fp8": {"scales": scales, "attention": True}})
        assert in_chunks(fast, random_ids(1, 20), [18, 1]).isfinite().all()
        counts.append(fast.report.clipped)
    assert 20 <= counts[0] == counts[1] <= 40 and "clipped" in str(fast.report)


def test_the_cache_takes_little_more_than_a_byte_a_value():
    model = tiny_model("llama", head_dim=64).bfloat16()
    wide, narrow = (
        attnrewrite.compile(model, plan)(random_ids(1, 100)).past_key_values.nbytes for plan in ("exact", "fp8")
    )
    assert narrow / wide == 68 / 128


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and not op._schema.is_mutable:
            self.bytes = max([self.bytes, *(x.nbytes for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_a_long_prompt_makes_no_square_mask_and_no_wide_copy_of_the_cache():
    fast = attnrewrite.compile(
        tiny_model("mixtral", sliding_window=None),
        {"fp8": {}, "buckets": {"size": 128, "max_length": 6016, "chunk": 64}},
    )
    cache = fast.new_cache()
    fast(random_ids(1, 5900), cache=cache, logits_to_keep=1)
    with LargestTensor() as prefill:
        fast(random_ids(1, 100), cache=cache, logits_to_keep=1)
    with LargestTensor() as decode:
        fast(random_ids(1, 1), cache=cache)
    wide_store = 6000 * 2 * 16 * 4
    assert prefill.bytes < wide_store / 2 and decode.bytes < wide_store / 4


def test_scales_that_do_not_fit_are_refused(scales, tmp_path):
    for other in (tiny_model("llama", seed=1), tiny_model("llama", num_key_value_heads=1)):
        with pytest.raises(PlanError, match="another model"):
            attnrewrite.compile(other, {"fp8": {"scales": scales}})
    attnrewrite.compile(tiny_model("llama").bfloat16(), {"fp8": {"scales": scales}})
    text, path = scales.read_text(), tmp_path / "damaged.json"
    damages = {
        text[:-40]: "damaged",
        text.replace('"k": [', '"k": [-'): "damaged",
        text.replace('"version": 1', '"version": 9'): "version 9",
    }
    for damaged, message in damages.items():
        path.write_text(damaged)
        with pytest.raises(PlanError, match=message):
            attnrewrite.compile(shared_model("llama"), {"fp8": {"scales": path}})


def test_measure_then_quantize(quant_config):
    model, ids = shared_model("llama"), random_ids(1, 40)
    listed = {"blocklist": {"types": ["Linear"], "names": ["matmul_av", r"layers\.1.*k_cache", "lm_head", "typo"]}}
    plan = {"fp8": {"quant_config": quant_config(scale_method="ACT_MAXABS_POW2_WEIGHTS_PCS_OPT_POW2", **listed)}}
    with pytest.warns(UserWarning), pytest.raises(PlanError, match="nothing has been measured"):
        attnrewrite.compile(model, plan)
    measuring = attnrewrite.compile(model, {"fp8": {"quant_config": quant_config("MEASURE")}})
    assert torch.equal(measuring.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))

    with pytest.warns(
        UserWarning,
        match=r"concerns weights.*Linear.*lm_head \(concerns weights\); blocklist name typo \(matches nothing",
    ):
        fast = attnrewrite.compile(model, plan)
    specs = [ops.spec_of(node) for node in parts_of(fast).program.attentions()]
    assert [(spec.fp8_scores, spec.fp8_values) for spec in specs] == [(True, False)] * 2
    assert [layer.cache_dtype for layer in fast.report.layers] == ["float8_e4m3fn", "float32/float8_e4m3fn"]
    assert FP8_SHOWS < mean_kl(own_logits(model, ids), fast(ids).logits) < 0.05


@pytest.mark.parametrize(
    ("method", "fp8_max", "expected"),
    [
        ("maxabs_hw", 240.0, [1 / 16, 1 / 16, 1]),
        ("maxabs_hw", 448.0, [1 / 64, 1 / 32, 1 / 8]),
        ("maxabs_pow2", 240.0, [1 / 32, 1 / 16, 1 / 4]),
        ("maxabs_arbitrary", 240.0, [1 / 60, 3 / 60, 10 / 60]),
        ("hw_aligned_single_scale", 448.0, [128] * 3),
        ("unit_scale", 240.0, [1] * 3),
    ],
)
def test_scale_methods(quant_config, method, fp8_max, expected):
    config = read_quant_config(quant_config(scale_method=method))
    assert [config.scale(largest, fp8_max) for largest in (1, 3, 10)] == pytest.approx(expected)


def test_allow_lists(quant_config):
    config = read_quant_config(quant_config(whitelist={"types": ["KVCache"], "names": ["0.attn.matmul_qk"]}))
    admitted = [
        (module, op) for module in ("0.attn", "1.attn") for op in ("k_cache", "matmul_qk") if config.admits(module, op)
    ]
    assert admitted == [("0.attn", "k_cache"), ("0.attn", "matmul_qk"), ("1.attn", "k_cache")]
    assert not replace(config, blocked=config.allowed).admits("0.attn", "k_cache")


@pytest.fixture(scope="module")
def planned():
    return parts_of(attnrewrite.compile(shared_model("llama"))).planned


@pytest.fixture
def decided(planned, quant_config):
    """What a file makes of the first layer, or None if it stays wide, and the notes for the user."""

    def decide(keys, fp8_max=448.0, **fp8):
        plan = attnrewrite.Plan(fp8={"quant_config": quant_config(**keys), **fp8})
        with warnings.catch_warnings(action="ignore"):
            passes = plan.fp8.choose_passes(fresh := replace(planned, fp8_max=fp8_max, notes=[]))
        return passes[0].layers[0] if passes else None, " ".join(fresh.notes)

    return decide


@pytest.mark.parametrize("backoff", [0.25, 1, 0.1])
def test_the_backoff_sets_the_scales(decided, scales, backoff):
    params = {"input_backoff": backoff, "weight_backoff": 0.5}
    layer, notes = decided({"scale_method": "maxabs_arbitrary", "scale_params": params}, scales=scales)
    largest = max(json.loads(scales.read_text())["layers"][0]["k"])
    assert layer.k_scales == pytest.approx([largest / (448 * backoff)] * 4)
    assert "scale_params.weight_backoff" in notes and "input_backoff" not in notes


@pytest.mark.parametrize(("method", "spelling"), [("maxabs_pcs_pow2", True), ("maxabs_pow2", "TRUE")])
def test_dynamic_quantization_leaves_attention_wide(decided, method, spelling):
    layer, notes = decided({"scale_method": method, "dynamic_quantization": spelling})
    assert layer is None and "leaves the cache and attention wide" in notes


def test_keys_that_change_nothing_are_taken(decided):
    usual = {"scale_method": "unit_scale"}
    same = {"hp_dtype": "FP32", "fake_quant": "False", "use_qdq": False, "scale_format": "CONST", "mod_dict": {}}
    same |= {"recalc_scales": True, "measure_exclude": "NONE", "scale_params": {}, "device_for_scales": "GAUDI3"}
    assert decided(usual | same) == decided(usual)
    assert "the key colour" in decided(usual | {"colour": "blue"})[1]


@pytest.mark.parametrize(
    ("lists", "attention", "quantized"),
    [
        ({"blocklist": {"types": ["Matmul"]}}, None, False),
        ({"blocklist": {"types": ["Matmul", "ModuleFusedSDPA"]}}, None, False),
        ({"blocklist": {"types": ["ModuleFusedSDPA"]}}, True, True),
        ({"blocklist": {"types": ["ModuleFusedSDPA"]}}, False, False),
        ({"allowlist": {"types": ["KVCache", "ModuleFusedSDPA"]}}, True, True),
        ({"blacklist": {"types": ["Matmul"]}, "blocklist": {"names": ["lm_head"]}}, None, False),
    ],
)
def test_lists_that_name_one_form_of_attention(decided, lists, attention, quantized):
    layer, _ = decided({"scale_method": "unit_scale"} | lists, attention=attention)
    assert (layer.k_cache, layer.matmul_qk, layer.matmul_av) == (True, quantized, quantized)


@pytest.mark.parametrize(
    ("keys", "fp8", "message"),
    [
        ({}, {"attention": False}, "fp8.attention = false conflicts"),
        ({}, {"scales": "dynamic"}, "conflicts with scale_method"),
        ({"mode": "MEASURE"}, {"kv": True}, "mode MEASURE"),
        ({"fp8_config": "E5M2"}, {}, "E5M2"),
        ({"scale_method": "best"}, {}, "scale_method 'best'"),
        ({"blocklist": {"names": ["("]}}, {}, "not a regular expression"),
        ({"mode": "LOAD"}, {}, "mode 'LOAD'"),
        ({"scale_method": {"default": "maxabs_hw"}}, {}, "scale_method {'default'"),
        ({"scale_method": "maxabs_pcs_pow2"}, {}, "needs dynamic_quantization"),
        ({"dynamic_quantization": "yes"}, {}, "use true or false"),
        ({"dynamic_quantization": True}, {"kv": True}, "leaves out KVCache"),
        ({"hp_dtype": "BF16"}, {}, "hp_dtype of torch.bfloat16, and the model computes in torch.float32"),
        ({"fake_quant": "True"}, {}, "fake_quant is not supported"),
        ({"use_qdq": True}, {}, "use_qdq is not supported"),
        ({"row_parallel_linear_allreduce_quantization": True}, {}, "between ranks"),
        ({"measure_exclude": "INPUT"}, {}, "measure_exclude 'INPUT'"),
        ({"mod_dict": {"MyCache": "kv_cache"}}, {}, "mod_dict is not supported"),
        ({"scale_params": {"alpha": 0.5}}, {}, "scale_params.alpha"),
        ({"scale_params": {"input_backoff": 0}}, {}, "input_backoff is 0"),
        ({"device_for_scales": "GAUDI3"}, {"fp8_max": 240.0}, "this card's end at 240"),
        ({"blocklist": {"types": ["ModuleFusedSDPA"]}}, {}, "blocks ModuleFusedSDPA and not the Matmul"),
        ({"block_list": {"types": ["KVCache"]}}, {}, "no key block_list"),
        ({"dump_stats_path": None}, {}, "give a path"),
    ],
)
def test_a_quant_config_that_cannot_be_honoured(decided, keys, fp8, message):
    with pytest.raises(PlanError, match=message):
        decided(keys, **fp8)


def test_calibrate_and_quantize_from_the_command_line(model_folder, quant_config, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text(" \n")
    assert "is empty" in run_cli("calibrate", model_folder, "--text", text, "--out", tmp_path / "scales.json").err
    text.write_text("The quick brown fox. " * 9)
    assert "also the input" in run_cli("calibrate", model_folder, "--text", text, "--out", text).err
    assert run_cli("calibrate", model_folder, "--text", text, "--quant-config", quant_config("MEASURE")).code == 0
    monkeypatch.setenv("QUANT_CONFIG", str(quant_config()))
    outcome = run_cli("generate", model_folder, "--prompt", "Hi", "--max-new-tokens", 2)
    assert outcome.code == 0 and "Not applied" in outcome.err
    assert "FP8 matmuls" in json.loads(run_cli("inspect", model_folder, "--json").out)["layers"][0]["backend"]
