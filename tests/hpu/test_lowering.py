"""Which lowering a layer gets, and what is refused."""

import json
import math
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import attnrewrite
from attnrewrite.backends import load_backend
from attnrewrite.backends.angles import angle_tables, angles
from attnrewrite.backends.hpu.experts import routed_linear
from attnrewrite.support.devices import choose_device
from tests.hard_variants import HARD_VARIANTS, check_variant
from tests.helpers import ROOT, assert_close, in_chunks, mean_kl, own_logits, random_ids, run_cli, shared_model
from tests.hpu.gaudi import DEVICE, gaudi, needs_standin
from tests.single_layer import make_spec, single_layer
from tests.tiny_models import tiny_model

UNFUSED = "matmul and softmax for "


@pytest.mark.parametrize(
    ("family", "plan", "lowering"),
    [
        ("mixtral", {"window": {"size": 6, "sinks": 2, "positions": "absolute"}, "fp8": {"kv": True}}, "FusedSDPA"),
        ("bloom", {}, "FusedSDPA"),
        ("gemma2", {}, UNFUSED + "softcap"),
        ("gpt_oss", {}, UNFUSED + "sink logits"),
        (
            "llama",
            {"window": {"size": 6, "sinks": 2}, "fp8": {"attention": True}},
            UNFUSED + "sinks at cache positions and FP8 scales for each token or head, FP8 matmuls",
        ),
    ],
)
@pytest.mark.first_cases(3)
def test_the_report_names_the_lowering_and_dynamo_takes_each_region_whole(family, plan, lowering):
    with gaudi("GAUDI3", dynamo=True) as card:
        model, ids = tiny_model(family).to(DEVICE), random_ids(1, 20)
        model.set_attn_implementation("eager")  # In transformers 5.17, the default leaves Gemma 2's cap out.
        fast = attnrewrite.compile(model, plan | {"backend": "hpu"})
        assert {layer.backend for layer in fast.report.layers} == {f"hpu ({lowering})"}
        if card:
            card.calls.clear()
        if plan:
            assert mean_kl(attnrewrite.compile(model, plan | {"backend": "torch"})(ids).logits, fast(ids).logits) < 2e-3
        else:
            assert_close(fast(ids).logits, own_logits(model, ids))
        if card:
            assert card.calls["sdpa"] == (2 if lowering == "FusedSDPA" else 0)


def test_alibi_stays_out_of_a_bfloat16_mask():
    with gaudi():
        model, ids = tiny_model("bloom").to(DEVICE, torch.bfloat16), random_ids(1, 70)
        fast = attnrewrite.compile(model, {"backend": "hpu"})
        assert UNFUSED + "ALiBi" in fast.report.layers[0].backend
        logits, own = in_chunks(fast, ids, [60, 1, 1]), own_logits(model, ids)
        exact = own_logits(model.float(), ids)
        assert (logits - exact).norm() < 1.5 * (own - exact).norm()


@pytest.mark.parametrize("name", HARD_VARIANTS)
def test_hard_variants_match_and_any_bias_takes_habanas_kernel(name):
    with gaudi() as card:
        check_variant(name, load_backend("hpu", torch.device(DEVICE)), DEVICE)
        if card:
            assert bool(card.calls["sdpa"]) == ("scores" not in name)


@pytest.mark.parametrize(
    ("name", "lowering"),
    [
        ("a bias that hides", "FusedSDPA"),
        ("a bias that is NaN for hidden keys", UNFUSED + "a bias, which a bfloat16 mask would round"),
        ("clamped scores with gaps", UNFUSED + "a score function that is not a bias"),
    ],
)
def test_the_report_gives_the_reason_for_any_score_function_in_bfloat16(card, name, lowering):
    backend = load_backend("hpu", torch.device(DEVICE))
    with mock.patch.object(backend, "lower") as lower:
        single_layer(make_spec(**HARD_VARIANTS[name][0]), backend, torch.bfloat16, DEVICE)
    assert [backend.describe(node) for node in lower.call_args.args[0].attentions()] == [lowering]


def test_angles_stay_precise_without_float64():
    frequencies = 10_000 ** -torch.linspace(0, 1, 8, dtype=torch.float64)
    positions = torch.tensor([0, 1, 1023, 1024, 4_000_001, 2**30 - 1])
    with gaudi():
        got = angles(positions.to(DEVICE), angle_tables(frequencies).to(DEVICE)).cpu()
    assert got.dtype == torch.float32
    error = torch.remainder(got - positions[:, None] * frequencies + math.pi, math.tau) - math.pi
    assert error.abs().max() < 2e-6


@pytest.mark.parametrize("experts", [[2, -1], [3, 0, -1, 3, 1]])
def test_experts_with_few_rows_and_many(experts):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(len(experts), 6, generator=generator), torch.randn(4, 5, 6, generator=generator)
    expected = torch.stack([weight[expert] @ row * (expert >= 0) for row, expert in zip(x, experts, strict=True)])
    assert_close(routed_linear(x, weight, torch.tensor(experts)), expected)


def test_auto_chooses_it_for_a_model_on_the_card(card):
    assert load_backend("auto", torch.device("hpu")).name == "hpu"
    assert load_backend("auto", torch.device("cpu")).name == "torch"


def test_the_example_plan_is_valid():
    plan = attnrewrite.Plan.load(ROOT / "examples/mixtral_hpu.toml")
    assert (plan.backend, plan.buckets.size) == ("hpu", 128)


def test_without_habanas_packages_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.core", None)
    with pytest.raises(attnrewrite.BackendUnavailable, match="habana-torch-plugin"):
        attnrewrite.compile(shared_model("llama"), {"backend": "hpu"})


@needs_standin
@pytest.mark.parametrize(("chip", "message"), [("", "no Gaudi card"), ("GAUDI", "Gaudi2 or Gaudi3")])
def test_no_card_or_an_old_one_is_refused(chip, message):
    from tests.hpu.standin import installed

    with installed(chip), pytest.raises(attnrewrite.BackendUnavailable, match=message):
        load_backend("hpu", torch.device("hpu"))


@needs_standin
def test_the_command_line_says_when_there_is_no_card():
    from tests.hpu.standin import installed

    with installed(""), pytest.raises(attnrewrite.Error, match="no Gaudi card"):
        choose_device("hpu")


def test_a_model_where_habanas_operators_do_not_run_is_refused(card, monkeypatch):
    def only_for_the_card(*_):
        raise NotImplementedError("Could not run 'hpu::cast_from_fp8' with arguments from the 'CPU' backend")

    if card:
        monkeypatch.setattr(torch.ops.hpu, "cast_from_fp8", only_for_the_card)
    with pytest.raises(attnrewrite.BackendUnavailable, match=r'model\.to\("hpu"\)'):
        load_backend("hpu", torch.device("cpu"))


class InFloat64(nn.Module):
    def forward(self, x):
        return x.double().tanh().to(x.dtype)


def test_float16_and_float64_are_refused():
    with gaudi():
        model = tiny_model("llama", num_hidden_layers=1).to(DEVICE)
        model.model.norm = InFloat64()
        with pytest.raises(attnrewrite.BackendUnavailable, match=r"float64.*model\.norm"):
            attnrewrite.compile(model, {"backend": "hpu"})
        with pytest.raises(attnrewrite.BackendUnavailable, match=r"dtype=torch\.bfloat16"):
            attnrewrite.compile(model.half(), {"backend": "hpu"})


class ByData(nn.Module):
    def forward(self, x):
        out = x.clone()
        for row in (x[..., 1] > 0).nonzero().tolist():
            out[tuple(row)] *= 2
        return out


def test_a_module_that_runs_its_own_python_is_refused():
    with gaudi():
        model = tiny_model("llama", num_hidden_layers=1).to(DEVICE)
        model.model.layers[0].mlp = ByData()
        with pytest.raises(attnrewrite.BackendUnavailable, match=r"mlp.* runs as the model's own Python"):
            attnrewrite.compile(model, {"backend": "hpu"})


def test_inspect_shows_the_lowering(model_folder):
    with gaudi():
        outcome = run_cli("inspect", model_folder, "--backend", "hpu", "--device", DEVICE, "--json")
    assert [layer["backend"] for layer in json.loads(outcome.out)["layers"]] == ["hpu (FusedSDPA)"] * 2


@needs_standin
def test_lazy_mode_is_refused_with_the_way_out(monkeypatch):
    from tests.hpu.standin import installed

    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    with installed(), pytest.raises(attnrewrite.BackendUnavailable, match="Set PT_HPU_LAZY_MODE=0"):
        attnrewrite.compile(shared_model("llama"), {"backend": "hpu"})
