"""optimum-habana's way to FP8: measure, quantize, generate."""

import json
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface

import attnrewrite
from tests.contract import FP8_KL
from tests.helpers import in_chunks, mean_kl, own_logits, random_ids, shared_model
from tests.hpu.gaudi import CHIPS, DEVICE, compilations, gaudi, needs_standin
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Not applied from")
BUCKETS = {"size": 128, "max_length": 256, "chunk": 128}
ALIGNED = {"GAUDI2": [2**-8, 2**-4, 1, 16], "GAUDI3": [2**power for power in range(-55, 8)]}
CALIBRATION, IDS = random_ids(2, 100, seed=1), random_ids(2, 140)


@pytest.fixture
def compiled(tmp_path):
    def compile(model, backend, mode="QUANTIZE", blocked=(), **keys):
        config = {"mode": mode, "dump_stats_path": str(tmp_path / "out"), "blocklist": {"names": blocked}, **keys}
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        return attnrewrite.compile(model, {"backend": backend, "buckets": BUCKETS, "fp8": {"quant_config": path}})

    return compile


@pytest.fixture
def measured(tmp_path):
    return lambda: json.loads((tmp_path / "out_attnrewrite.json").read_text())["layers"]


def fused_fp8_logits(model, ids, layers, chip):
    """The model with Intel's recipe for `maxabs_hw` written out in float64, and how many of q, k and v saturated."""
    largest, clipped = CHIPS[chip], []

    def attend(module, q, k, v, attention_mask, scaling, **_):
        def rounded(x, name):
            scale = min(s for s in ALIGNED[chip] if s >= max(layers[module.layer_idx][name]) / (largest / 4))
            clipped.append(int((x.abs() > largest * scale).sum()))
            return (x / scale).clamp(-largest, largest).to(torch.float8_e4m3fn).double() * scale

        keys, values = (rounded(x.cpu(), name).repeat_interleave(2, 1) for x, name in ((k, "k"), (v, "v")))
        scores = rounded(q.cpu(), "q") @ keys.mT * scaling
        weights = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1)
        return (rounded(weights, "probabilities") @ values).bfloat16().to(q).transpose(1, 2), None

    AttentionInterface.register("fused_fp8_oracle", attend)
    with mock.patch.object(model.config, "_attn_implementation_internal", "fused_fp8_oracle"):
        return own_logits(model, ids), sum(clipped)


def generate(fast, prompt, tokens):
    ids, mask = IDS[:, :prompt].to(DEVICE), torch.ones(2, prompt, dtype=torch.long, device=DEVICE)
    mask[1, : prompt // 3] = 0
    return fast.generate(ids, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens)


def test_mixtral_measures_quantizes_and_generates(chip, compiled, measured):
    with gaudi(chip) as card:
        model = shared_model("mixtral").to(DEVICE)
        compiled(model, "hpu", "MEASURE")(CALIBRATION)
        fast = compiled(model, "hpu", scale_method="maxabs_hw")
        assert {layer.backend for layer in fast.report.layers} == {"hpu (fp8_fused_sdpa, FP8 matmuls)"}
        expected, _ = fused_fp8_logits(model, IDS, measured(), chip)
        on_torch, exact = compiled(model, "torch")(IDS).logits, own_logits(model, IDS)

        fast.warmup(batch_size=2)
        warm = compilations()
        logits = in_chunks(fast, IDS, [127, 1, 1])
        for prompt, tokens in [(1, 3), (37, 5), (120, 12), (129, 2), (140, 7)]:
            assert generate(fast, prompt, tokens).shape == (2, prompt + tokens)
        assert mean_kl(expected, logits) < FP8_KL
        # The stand-in rounds probabilities after it normalises them and torch before, so each has noise of its own.
        assert mean_kl(on_torch, logits) < mean_kl(exact, on_torch)
        if card:  # A card also counts the small ops around the model, whose shapes follow the prompt.
            assert compilations() == warm

        cache_only = [compiled(model, backend, blocked=["matmul_qk", "matmul_av"]) for backend in ("hpu", "torch")]
        assert torch.equal(*(generate(each, 120, 12) for each in cache_only))
        assert mean_kl(*(each(IDS).logits for each in cache_only)) < FP8_KL


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_measuring_sees_what_the_torch_backend_sees(card, family, compiled, measured):
    model, mask, tables = shared_model(family).to(DEVICE), torch.ones_like(CALIBRATION), []
    mask[0, :30] = 0
    for backend in ("hpu", "torch"):
        in_chunks(compiled(model, backend, "MEASURE"), CALIBRATION, [70, 1, 1], mask)
        tables.append(torch.tensor([value for layer in measured() for values in layer.values() for value in values]))
    torch.testing.assert_close(*tables, atol=1e-4, rtol=0)


@pytest.mark.parametrize("blocked", [["matmul_qk"], ["matmul_av", "k_cache"], ["k_cache", "matmul_qk"]])
def test_fp8_in_one_matmul_agrees_with_the_torch_backend(blocked, compiled):
    with gaudi("GAUDI2"):
        model = shared_model("llama").to(DEVICE)
        fast, on_torch = (compiled(model, x, blocked=blocked, scale_method="unit_scale") for x in ("hpu", "torch"))
        assert "FP8 in only one matmul" in fast.report.layers[0].backend
        assert mean_kl(on_torch(IDS).logits, in_chunks(fast, IDS, [100, 1, 1])) < FP8_KL


def test_scales_for_each_head_agree_with_the_torch_backend(compiled, tmp_path):
    with gaudi("GAUDI3"):
        model = shared_model("llama").to(DEVICE)
        compiled(model, "hpu", "MEASURE")(CALIBRATION)
        plan = {"fp8": {"attention": True, "scales": tmp_path / "out_attnrewrite.json"}}
        fast, on_torch = (attnrewrite.compile(model, plan | {"backend": backend}) for backend in ("hpu", "torch"))
        assert mean_kl(on_torch(IDS).logits, in_chunks(fast, IDS, [100, 1, 1])) < FP8_KL


def test_values_saturate_at_the_chips_maximum_and_only_real_ones_count(chip, compiled, measured, tmp_path):
    with gaudi(chip, dynamo=True):
        model, ids = shared_model("llama", num_hidden_layers=1).to(DEVICE), IDS[:, :40]
        compiled(model, "hpu", "MEASURE")(ids)
        stats = json.loads((path := tmp_path / "out_attnrewrite.json").read_text())
        stats["layers"][0] |= {"q": [0.2] * 4, "k": [0.2] * 2}
        path.write_text(json.dumps(stats))
        fast = compiled(model, "hpu", blocked=["v_cache"])
        expected, clipped = fused_fp8_logits(model, ids, measured(), chip)
        assert mean_kl(expected, fast(ids).logits) < FP8_KL
        assert fast.report.clipped == clipped > 0


@needs_standin
def test_layers_that_differ_in_their_scales_share_their_regions(compiled):
    model, counts = tiny_model("llama", num_hidden_layers=4), set()
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.v_proj.weight.mul_(4.0**index), layer.self_attn.o_proj.weight.div_(4.0**index)
    with gaudi() as card:
        compiled(model, "hpu", "MEASURE")(CALIBRATION)
        for method in ("unit_scale", "maxabs_pow2"):
            before = card.compilations
            compiled(model, "hpu", scale_method=method)
            counts.add(card.compilations - before)
    assert len(counts) == 1
