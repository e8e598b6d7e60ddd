import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import attnrewrite
from attnrewrite.search.spans import allocate
from tests.helpers import ROOT, byte_tokenizer, run_cli, shared_model
from tests.tiny_models import tiny_config

ALL_PASSES = ROOT / "examples" / "all_passes.toml"


def test_help_does_not_import_torch():
    code = "import sys; from attnrewrite.cli.app import app; app(['--help'], standalone_mode=False)"
    code += "; sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(
        name in done.stdout
        for name in ["generate", "chat", "inspect", "verify", "calibrate", "search", "bench", "export"]
    )


@pytest.mark.parametrize(
    ("flags", "prompt"), [([], "<start>user\n[b]Hi<end>\n<start>assistant\n"), (["--raw"], "[b]Hi")]
)
def test_generate_prints_what_the_model_says(model_folder, tmp_path, flags, prompt):
    tokenizer = byte_tokenizer()
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = shared_model("llama", vocab_size=259).generate(ids, max_new_tokens=8)[0, ids.shape[1] :]
    (path := tmp_path / "prompt.txt").write_text("\ufeff[b]Hi")
    outcome = run_cli(
        "generate", model_folder, "--prompt-file", path, "--max-new-tokens", 8, "--backend", "triton", *flags
    )
    assert (outcome.code, outcome.out) == (0, tokenizer.decode(expected, skip_special_tokens=True) + "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        ([], "either --prompt or --prompt-file"),
        (["--prompt-file", "nowhere.txt"], "cannot read the prompt file"),
        (["--prompt", "Hi", "--plan", "[red]nope"], "'[red]nope' is not a .toml"),
        (["--prompt", "Hi", "--backend", "hpu"], "hpu"),
        (["--prompt", "Hi", "--device", "gpu"], "the device gpu is not available"),
    ],
)
def test_bad_input_exits_2_with_a_message(model_folder, arguments, message):
    outcome = run_cli("generate", model_folder, *arguments)
    assert outcome.code == 2 and message in outcome.err and not outcome.out


def test_the_quick_exit_keeps_the_output_and_the_clean_up(model_folder):
    code = "import atexit, runpy; atexit.register(print, 'cleaned'); runpy.run_module('attnrewrite')"
    # An object that lives to the very end shows whether Python went on to destroy its modules.
    code = "import os; last = type('Last', (), {'__del__': lambda _, w=os.write: w(1, b'destroyed')})(); " + code
    command = [sys.executable, "-c", code, "inspect", model_folder, "--print-plan"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("version = 1") and not done.stderr
    assert done.stdout.endswith("destroyed" if torch.accelerator.is_available() else "cleaned\n")


def test_a_folder_that_lacks_something(tmp_path):
    assert "does not exist" in run_cli("generate", tmp_path / "nowhere", "--prompt", "Hi").err
    tiny_config("llama").save_pretrained(tmp_path)
    assert "--tokenizer" in run_cli("generate", tmp_path, "--prompt", "Hi").err
    byte_tokenizer().save_pretrained(tmp_path)
    assert "cannot load the model" in run_cli("generate", tmp_path, "--prompt", "Hi").err


def test_inspect_needs_only_a_config(tmp_path):
    sizes = {
        "hidden_size": 8192,
        "head_dim": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "intermediate_size": 28672,
    }
    tiny_config("llama", num_hidden_layers=3, vocab_size=128256, **sizes).save_pretrained(tmp_path)
    arguments = ["inspect", tmp_path, "--plan", ALL_PASSES, "--length", 8192, "--batch", 2, "--dtype", "bfloat16"]
    content = json.loads(run_cli(*arguments, "--json").out)
    assert [(layer["heads"], layer["kv_heads"], layer["slots"]) for layer in content["layers"]] == [(64, 8, 256)] * 3
    assert (
        content["cache_bytes"] == 3 * 2 * 8 * 256 * 2 * (128 + 4)
        and content["original_cache_bytes"] == 3 * 2 * 8 * 8192 * 2 * 128 * 2
    )
    shown = run_cli(*arguments).out
    assert "0-2" in shown and "64/8 of 128" in shown and max(map(len, shown.splitlines())) <= 80


def test_inspect_views(model_folder, tmp_path):
    attnrewrite.Plan(window={"size": 2, "sinks": 1}, fp8={}).save(plan := tmp_path / "plan.json")
    views = ["--diff", "--mask", "--kernel", "--svg", tmp_path / "graph.svg", "--layer", 1, "--length", 5]
    content = json.loads(run_cli("inspect", model_folder, "--plan", plan, *views, "--json").out)
    assert [line.split()[1][::2] for line in content["mask"][1:]] == ["█····", "██···", "███··", "█·██·", "█··██"]
    changes = {part.split()[1]: part for part in "\n".join(content["diff"]).split("\n\n# ")[1:]}
    assert "- expand_heads" in changes["gqa"] and "sink_query" in changes["window"]
    assert "+ quantize" in changes["fp8"] and "+ append" in changes["buckets"]
    compile("\n".join(content["kernel"]), "kernel", "exec")
    assert {"attention", "append", "rope"} <= {
        element.text for element in ElementTree.parse(tmp_path / "graph.svg").iter()
    }


def test_search_writes_a_plan_within_its_budget(model_folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(f"{n * n} " for n in range(400)))
    arguments = ["search", model_folder, "--text", text, "--out", tmp_path / "plan.json", "--budget", 0.5]
    outcome = run_cli(*arguments, "--length", 256)
    assert outcome.code == 0 and "4 sinks + 124" in outcome.out
    sizes = attnrewrite.compile(shared_model("llama", vocab_size=259), tmp_path / "plan.json").report.to_dict(
        length=256
    )
    assert 0.4 < sizes["cache_bytes"] / sizes["original_cache_bytes"] <= 0.5
    assert "part is held out" in run_cli(*arguments, "--length", 2048).err


def test_allocation_spends_bytes_where_they_save_most():
    losses = torch.tensor([[9.0, 8.9, 0.0], [3.0, 0.5, 0.0], [1.0, 0.9, 0.0]])
    costs = torch.tensor([[1, 2, 8]] * 3)
    assert allocate(losses, costs, 11) == [2, 1, 0] and allocate(losses, costs, 9) == [1, 1, 1]


@pytest.mark.first_cases(0)
def test_bench_from_a_config_alone(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    flags = [
        "--random-weights",
        "--context",
        "16,300",
        "--steps",
        2,
        "--repeats",
        1,
        "--peers",
        "eager",
        "--plot",
        tmp_path / "plot.png",
    ]
    rows = json.loads(run_cli("bench", tmp_path, "--plan", ALL_PASSES, *flags, "--json").out)["results"]
    cached = {(row["contender"], row["context"]): row["cache_bytes"] for row in rows}
    assert (
        cached["attnrewrite", 300] == 256 * 2 * 2 * 2 * (16 + 4)
        and cached["transformers", 300] == 306 * 2 * 2 * 2 * 16 * 4
    )
    assert len(rows) == 4 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
