import json
from dataclasses import replace

import pytest
import torch

import attnrewrite
from attnrewrite.backends.torch.attention import TiledAttention
from attnrewrite.backends.torch.rows import TorchAppend
from attnrewrite.verification import checks as verification
from tests.helpers import dense_logits, mean_kl, own_logits, random_ids, run_cli, shared_model
from tests.tiny_models import tiny_model

WINDOW = {"window": {"size": 100, "sinks": 4, "positions": "absolute"}}


@pytest.mark.parametrize(
    ("family", "dtype", "plan"),
    [
        ("mistral", torch.float32, {}),
        ("gpt2", torch.bfloat16, {"buckets": {"lengths": [16, 48]}}),
        ("llama", torch.float32, {"backend": "triton", "window": {"size": 12, "sinks": 4}, "fp8": {"attention": True}}),
    ],
)
def test_a_right_lowering_passes(family, dtype, plan):
    result = attnrewrite.verify(tiny_model(family).to(dtype), plan, length=48)
    assert result.ok, result
    assert "a bucket edge" in result.lowering.covered and ("past the window" in result.lowering.covered) == (
        family != "gpt2"
    )


def test_the_cost_is_measured_against_the_original():
    model, ids = shared_model("llama"), random_ids(1, 200)
    result = attnrewrite.verify(model, WINDOW, text=ids)
    assert result.ok and not result.cost.exact_plan
    assert result.cost.kl == pytest.approx(
        mean_kl(own_logits(model, ids), dense_logits(model, ids, [[100] * 4] * 2, 4)), rel=1e-3
    )
    assert result.cost.original_perplexity == pytest.approx(float(model(ids, labels=ids).loss.exp()), rel=1e-4)


def plant_in_spec(monkeypatch, change):
    build = TiledAttention.__init__
    monkeypatch.setattr(
        TiledAttention,
        "__init__",
        lambda self, spec, *rest: build(self, change(spec) if spec.layer == 1 and spec.spans else spec, *rest),
    )


def window_off_by_one(monkeypatch):
    plant_in_spec(monkeypatch, lambda spec: replace(spec, spans=(99,) * 4))


def wrong_scale(monkeypatch):
    plant_in_spec(monkeypatch, lambda spec: replace(spec, scale=spec.scale * 1.01))


def swapped_kv_heads(monkeypatch):
    attend = TiledAttention.__call__

    def swapped(self, q, k, v, step, **extras):
        return attend(
            self, q, *(x.flip(1) if self.spec.layer == 1 and self.spec.spans else x for x in (k, v)), step, **extras
        )

    monkeypatch.setattr(TiledAttention, "__call__", swapped)


def stale_slot(monkeypatch):
    append = TorchAppend.__call__
    monkeypatch.setattr(
        TorchAppend,
        "__call__",
        lambda self, stores, chunks, step: step.starts[0] == 128 or append(self, stores, chunks, step),
    )


@pytest.mark.parametrize(
    ("plant", "layer", "token"),
    [(window_off_by_one, 1, 103), (wrong_scale, 1, 1), (swapped_kv_heads, 1, 0), (stale_slot, 0, 128)],
)
def test_a_planted_fault_names_its_first_layer(monkeypatch, plant, layer, token):
    plant(monkeypatch)
    result = attnrewrite.verify(shared_model("llama"), WINDOW, length=16)
    assert not result.ok and result.lowering.first_layer == layer and token <= result.lowering.first_token <= token + 2
    assert f"layer {layer} is the first to diverge" in str(result)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda logits: logits * torch.nan, "NOT FINITE"), (lambda logits: logits * 1.05, "first 104 tokens should stay")],
    ids=["nan", "another model"],
)
def test_a_lossy_plan_can_fail_against_the_original(monkeypatch, spoil, message):
    original = verification.original_logits
    monkeypatch.setattr(verification, "original_logits", lambda *arguments: spoil(original(*arguments)))
    result = attnrewrite.verify(shared_model("llama"), WINDOW, length=150)
    assert result.lowering.ok and not result.ok and message in str(result)


def test_exit_codes(model_folder, tmp_path, monkeypatch):
    attnrewrite.Plan.load(WINDOW).save(plan := tmp_path / "plan.json")
    passed = run_cli("verify", model_folder, "--plan", plan, "--length", 150, "--json")
    assert passed.code == 0 and json.loads(passed.out)["cost"]["text"] == "the built-in text"
    wrong_scale(monkeypatch)
    failed = run_cli("verify", model_folder, "--plan", plan, "--length", 16)
    assert failed.code == 1 and "layer 1 is the first to diverge" in failed.out
