"""A huge number, in an option, a plan or a file that a plan names, gets a message that gives its limit."""

import inspect
import json
from typing import get_args

import pytest
import torch

import attnrewrite
from attnrewrite import InputError, Plan, PlanError
from attnrewrite.cli.app import app
from attnrewrite.cli.source import Source
from attnrewrite.plan.spans import moa_span
from tests.helpers import ROOT, random_ids, run_cli, shared_model
from tests.plain_gpt import PlainGPT

HUGE = 10**30
REQUIRED = {
    "generate": ["--prompt", "Hi"],
    "calibrate": ["--text", "text.txt", "--out", "out.json"],
    "search": ["--text", "text.txt", "--out", "out.json"],
    "export": ["--out", "out"],
}
# Only the model can say how many layers there are.
NUMBERS = [("bench", "--context"), ("bench", "--batch")] + [
    (command.callback.__name__, "--" + name.replace("_", "-"))
    for command in app.registered_commands
    for name, option in inspect.signature(command.callback).parameters.items()
    if get_args(option.annotation)[0] in (int, float, int | None, float | None) and name != "layer"
]


@pytest.mark.parametrize(("command", "option"), NUMBERS)
def test_each_option_refuses_before_it_looks_for_the_model(command, option, tmp_path):
    outcome = run_cli(command, tmp_path / "no model", *REQUIRED.get(command, ()), option, HUGE)
    assert outcome.code == 2 and option.removeprefix("--") in outcome.err and "does not exist" not in outcome.err


def test_a_batch_of_long_prompts_has_a_limit_of_its_own(tmp_path):
    outcome = run_cli("bench", tmp_path, "--batch", "1,4096", "--context", 8192)
    assert outcome.code == 2 and "33,554,432 tokens; use at most 16,777,216" in outcome.err


def test_an_allocation_that_fails_is_a_message(model_folder, monkeypatch):
    monkeypatch.setattr(Source, "load_model", lambda _: torch.empty(2**60, dtype=torch.uint8))
    outcome = run_cli("bench", model_folder)
    assert outcome.code == 2 and "out of memory" in outcome.err


@pytest.mark.parametrize(
    "keys",
    [
        "window.size = N",
        "window.size = [8, [N, 8]]",
        "window = {size = 8, sinks = N}",
        "window = {file = 'moa.json', length = N}",
        "buckets.size = N",
        "buckets.lengths = [8, N]",
        "buckets.max_length = N",
        "buckets.chunk = N",
        "parallel.tensor = N",
    ],
)
@pytest.mark.parametrize("number", [str(2**29 + 1), "0x" + "f" * 5000, "1e300", "nan"], ids=lambda text: text[:9])
def test_each_key_of_a_plan(tmp_path, keys, number):
    (path := tmp_path / "plan.toml").write_text(keys.replace("N", number))
    with pytest.raises(PlanError, match=r"use a whole number from \d to (536,870,912|1,024)"):
        Plan.load(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plan.toml", "window.size = " + "9" * 5000),
        ("plan.json", '{"window": {"size": ' + "9" * 5000 + "}}"),
        ("plan.toml", "window.size = " + "[" * 5000),
        ("plan.json", '{"window": ' + "[" * 100_000),
    ],
    ids=lambda text: text[:20],
)
def test_what_the_parsers_cannot_hold(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(PlanError, match=r"not valid TOML|not JSON"):
        Plan.load(tmp_path / name)


def test_numbers_in_the_files_that_a_plan_names(tmp_path):
    def refusal(name, content, plan):
        (tmp_path / name).write_text(json.dumps(content))
        with pytest.raises(PlanError) as caught:
            attnrewrite.compile(shared_model("llama"), plan)
        return str(caught.value)

    (tmp_path / "full_attention_heads.tsv").write_text("1 0\n0 1\n")
    duo = {"window": {"file": tmp_path, "sparsity": 0.5}}
    assert "to 536,870,912" in refusal("config.json", {"sink_size": 4, "recent_size": HUGE}, duo)
    moa = {"window": {"file": tmp_path / "moa.json", "length": 500}}
    assert "table of numbers" in refusal("moa.json", {"alphas": [[10**400]], "betas": [[0]]}, moa)
    assert (moa_span(0, 1e308, 1000), moa_span(0, -1e308, 1000)) == (1024, 128)
    scales = json.loads((ROOT / "tests" / "released" / "scales.json").read_text())
    scales["layers"][0]["k"][0] = 1e300
    assert "damaged" in refusal("scales.json", scales, {"fp8": {"scales": tmp_path / "scales.json"}})


def test_the_functions_have_the_limits_of_their_commands(tmp_path):
    model = shared_model("llama")
    for option in ("length", "samples"):
        with pytest.raises(InputError, match=f"{option} is .* from 1 to"):
            attnrewrite.calibrate(model, random_ids(1, 9), tmp_path / "scales.json", **{option: HUGE})
    with pytest.raises(InputError, match="from 1 to 262,144"):
        attnrewrite.verify(model, length=HUGE)


def test_an_export_whose_check_would_never_end_is_refused(tmp_path):
    with pytest.raises(attnrewrite.PlanError, match="checking this export would take"):
        attnrewrite.export(PlainGPT(), {"window": {"size": 2**28, "positions": "absolute"}}, tmp_path, format="pt2")
