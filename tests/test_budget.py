"""`attnrewrite plan`, and the options that change a plan on the command line."""

import json
import re
import tomllib

import pytest
import torch

import attnrewrite
from attnrewrite import ContextOverflow, Plan
from attnrewrite.analysis.recognize import all_rules
from attnrewrite.backends import load_backend
from attnrewrite.backends.base import Step
from attnrewrite.backends.torch import TorchBackend
from attnrewrite.cli.options import whole_number
from attnrewrite.search.budget import Budget, Options
from tests.helpers import ROOT, random_ids, run_cli, shared_model
from tests.hpu.gaudi import gaudi

DENSE = 2 * 2 * 2 * 16 * 4
"""The bytes of one token in the tiny Llama."""


def printed_plan(*arguments):
    outcome = run_cli(*arguments, "--print-plan")
    assert outcome.code == 0, outcome.err
    return tomllib.loads(outcome.out)


def test_set_goes_over_a_preset_or_a_file_in_order(tmp_path):
    changes = ["--set", "window.size=1k", "--set", "kv.format=INT4", "--set", "window.size = [2044, 'full']"]
    expected = {"version": 1, "window": {"size": [2044, "full"], "sinks": 4}, "kv": {"format": "int4"}}
    assert printed_plan("generate", "no/model", "--plan", "streaming", *changes) == expected
    (path := tmp_path / "plan.toml").write_text('[fp8]\nscales = "s.json"\n[buckets]\nmax_length = "32k"\n')
    found = printed_plan("verify", "no/model", "--plan", path, "--set", "fuse=True", "--set", "fp8.attention=true")
    fp8 = {"attention": True, "scales": str(tmp_path / "s.json")}
    assert found == {"version": 1, "fuse": True, "buckets": {"max_length": 32768}, "fp8": fp8}
    assert "fp8" not in printed_plan("bench", "no/model", "--plan", path, "--set", "fp8=")


def test_the_printed_plan_has_what_a_command_adds(model_folder):
    assert printed_plan("chat", "no/model", "--set", "window.size=2k")["window"] == {"size": 2048, "sinks": 4}
    assert printed_plan("chat", model_folder, "--system", "Be brief.")["window"]["sinks"] > len("Be brief.")
    assert "fuse" not in printed_plan("serve", "no/model")
    assert printed_plan("serve", "no/model", "--no-fuse")["fuse"] is False


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("window.sise=8", "Did you mean window.size?"),
        ("windw.size=8", "Did you mean window?"),
        ("window.size=-1", "window.size is -1"),
        ("window.size=1.3k", "window.size is '1.3k'"),
        ("window.size=8\nsinks = 2", "window.size is '8"),
        ("fuse=yes", "use true or false"),
        ("kv=int4", "it must be a section"),
        ("window", "KEY=VALUE"),
        ("fp8.kv=", "does not have it"),
    ],
)
def test_a_bad_setting_gets_the_error_that_a_file_would(setting, message):
    outcome = run_cli("inspect", "no/model", "--set", setting)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(
    "arguments",
    [
        "generate --max-new-tokens",
        "chat --max-new-tokens",
        "plan --memory 1GiB --length",
        "inspect --length",
        "verify --length",
        "calibrate --text t --length",
        "search --text t --out o --length",
        "export --out o --max-length",
    ],
)
def test_every_option_for_a_length_takes_k(arguments):
    command, *options = arguments.split()
    assert run_cli(command, "no/model", *options, "32K", "--print-plan").code == 0
    assert "use a whole number" in run_cli(command, "no/model", *options, "32kb", "--print-plan").err


def test_k_is_1024():
    assert [whole_number(text) for text in ("32k", "1.5K", "2m", "77", "k", "0.3k")] == [
        32768,
        1536,
        2**21,
        77,
        None,
        None,
    ]


LENGTH = 4096


def model():
    return shared_model("llama", max_position_embeddings=LENGTH)


def options_for(nbytes, batch=1, backend=None):
    budget, device = Budget(nbytes, LENGTH, batch), torch.device("cpu")
    return Options(model(), Plan(), budget, backend or TorchBackend(), device, all_rules(())).all()


def peak_of_a_run(fast, batch, monkeypatch):
    """The cache, the chunks that wait for it, and what is saved of it, at the end of each step."""
    cache, held, finish = fast.new_cache(batch), [], Step.finish

    def weigh(step):
        waiting = [chunk for _, _, chunk in step._deferred.values()]
        saves = [part for checkpoint in cache._sharing_checkpoints() for part in checkpoint.undo.overwritten]
        saved = [tensor for part in saves for store in part.stores for tensor in store]
        held.append(cache.nbytes + sum(tensor.nbytes for tensor in waiting + saved))
        finish(step)

    monkeypatch.setattr(Step, "finish", weigh)
    for ids in random_ids(batch, LENGTH).split([LENGTH - 65, 64, 1], 1):
        fast(ids, cache=cache, logits_to_keep=1)
    return max(held), cache


@pytest.mark.usefixtures("capture_each_model_once")
@pytest.mark.parametrize(
    ("share", "kind", "forgets"),
    [(1, "dense", False), (0.5, "int8", False), (0.27, "int4", False), (0.15, "int4", True)],
)
def test_the_least_cost_that_fits_and_a_real_run_peaks_inside_it(share, kind, forgets, monkeypatch):
    nbytes = int(share * 2 * LENGTH * DENSE)
    chosen = next(option for option in options_for(nbytes, batch=2) if option.peak <= nbytes)
    assert (chosen.format, bool(chosen.window)) == (kind, forgets)
    peak, cache = peak_of_a_run(fast := attnrewrite.compile(model(), chosen.plan), 2, monkeypatch)
    assert nbytes / 2 < cache.nbytes == chosen.nbytes <= peak <= chosen.peak
    if not forgets:
        with pytest.raises(ContextOverflow):
            fast(random_ids(2, 1), cache=cache)


@pytest.mark.usefixtures("capture_each_model_once")
def test_gaudi_gets_the_integer_formats_too():
    with gaudi():
        options = options_for(LENGTH * DENSE // 2, backend=load_backend("hpu", torch.device("cpu")))
    assert [option.format for option in options if not option.window] == ["dense", "int8", "int4"]


def test_the_command_writes_a_plan_that_inspect_agrees_with(model_folder, tmp_path):
    out, limits = tmp_path / "plan.toml", ["--memory", "100KiB", "--length", "0.5k"]
    outcome = run_cli("plan", model_folder, *limits, "--set", "fuse=true", "--out", out)
    assert outcome.code == 0 and max(map(len, outcome.out.splitlines()[1:])) <= 80
    assert [line.split()[0] for line in outcome.out.splitlines() if "chosen" in line] == ["int8"]
    assert tomllib.loads(out.read_text()) == {
        "version": 1,
        "fuse": True,
        "buckets": {"max_length": 512},
        "kv": {"format": "int8"},
    }
    content = json.loads(run_cli("inspect", model_folder, "--plan", out, "--length", "0.5k", "--json").out)
    assert content["cache_bytes"] == 80 * 1024


def test_if_nothing_fits_it_says_what_would(model_folder, tmp_path):
    arguments = ["plan", model_folder, "--length", 512, "--batch", 4, "--out", out := tmp_path / "plan.json"]
    outcome = run_cli(*arguments, "--memory", "64KiB")
    assert outcome.code == 2 and not out.exists() and "lower --batch to 2" in outcome.err
    assert run_cli(*arguments, "--memory", re.search(r"Raise --memory to (\w+)", outcome.err)[1]).code == 0
    assert Plan.load(out).window.size == 60


def test_with_a_text_each_option_is_measured(model_folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(f"{n * n} " for n in range(100)))
    outcome = run_cli("plan", model_folder, "--memory", "1MiB", "--length", 256, "--text", text)
    dense, int8, int4 = map(float, re.findall(r" (\d\.\d{4}) ", outcome.out))
    assert dense == 0 < int8 < int4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plan", "streaming"], "plan chooses window itself"),
        (["--out", "plan.yaml"], "end the name in .toml or .json"),
        (["--out", ROOT / "pyproject.toml"], "is not a plan"),
        (["--memory", "lots"], "--memory is 'lots'"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_read(arguments, message):
    memory = [] if "--memory" in arguments else ["--memory", "1GiB"]
    outcome = run_cli("plan", "no/model", *memory, "--length", "4k", *arguments)
    assert outcome.code == 2 and message in outcome.err


def test_codes_are_not_chosen_for_biased_keys_without_the_weights(tmp_path):
    shared_model("qwen2").save_pretrained(tmp_path)
    command = "plan", tmp_path, "--memory", 400 * DENSE, "--length", 512
    blind, seeing = run_cli(*command), run_cli(*command, "--weights")
    assert "int" not in blind.out.partition("option")[2] and "Pass --weights" in blind.err
    assert re.search("int8 .* chosen", seeing.out)


def test_an_option_of_one_value_is_not_given_twice(model_folder):
    outcome = run_cli("inspect", model_folder, "--plan", "int8", "--plan=streaming")
    assert outcome.code == 2 and "--plan is given twice" in outcome.err
