import runpy
import sys

import pytest
import torch

import attnrewrite
from tests.helpers import ROOT, assert_close, dense_logits, in_chunks, random_ids, run_cli


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name))

    return run


def test_quickstart(run_example, model_folder, capsys):
    run_example("quickstart.py", model_folder)
    assert "4 sinks + window 252" in (printed := capsys.readouterr().out) and "capital of France" in printed


def test_new_family_is_refused_then_accepted_through_a_short_rule(run_example, capsys):
    run_example("new_family.py")
    refusal, acceptance = capsys.readouterr().out.split("\n\n")
    assert "nearest rule was softmax_attention" in refusal and "found aten.div in 1" in refusal
    assert acceptance.startswith("Accepted")
    assert len((ROOT / "examples" / "custom_rule.py").read_text().splitlines()) <= 20


@pytest.mark.first_cases(0)
def test_lm_eval_scores_the_same_under_the_empty_plan(run_example, model_folder):
    pytest.importorskip("lm_eval")
    names = run_example("lm_eval_local.py", model_folder)
    assert names["compiled"] == pytest.approx(names["original"], rel=1e-3)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_example_plans_load(path):
    assert attnrewrite.Plan.load(path) != attnrewrite.Plan()


@pytest.mark.first_cases(0)
def test_lora_is_served_as_it_was_trained(run_example, model_folder, tmp_path):
    with torch.enable_grad():
        names = run_example("train_lora.py", tmp_path, model_folder, 3)
    assert names["served"] == pytest.approx(names["after"], rel=1e-4) and names["after"] < names["before"]
    assert "size = 60" in run_cli("generate", tmp_path, "--print-plan").out


def test_gates_mix_two_attentions_and_end_as_a_plan(run_example, model_folder, tmp_path):
    with torch.enable_grad():
        names = run_example("train_gates.py", tmp_path / "plan.toml", model_folder, 2)
    assert str(attnrewrite.Plan.load(tmp_path / "plan.toml").to_dict()).count("full") == 1
    fast, model, ids = names["fast"].eval(), names["model"], random_ids(1, 90)
    names["gates"].gates.data.copy_(torch.tensor([[1, 0], [0, 1]]))
    assert_close(
        in_chunks(fast, ids, [70, 1]), dense_logits(model, ids, [[None, None, 28, 28], [28, 28, None, None]], 4)
    )
