"""Tensor parallelism, with two CPU ranks on loopback."""

import json
import os
import subprocess
import sys

import pytest

import attnrewrite
from tests.helpers import ROOT, run_cli, shared_model
from tests.tiny_models import tiny_config, tiny_model


def torchrun(*arguments, ranks=2, stdin=""):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
    command = [*launcher, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", *arguments]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    done = subprocess.run(
        [*map(str, command)], cwd=ROOT, env=environment, input=stdin, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_equal_one_process(tmp_path):
    torchrun("tests.parallel_ranks", "numbers", tmp_path)
    assert (tmp_path / "shared.json").exists()


@pytest.mark.first_cases(0)
def test_each_rank_loads_its_shard_and_notices_the_death_of_another(tmp_path):
    for family in ("mixtral", "gpt2", "minicpm3"):
        tiny_model(family).save_pretrained(tmp_path / family)
    assert torchrun("tests.parallel_ranks", "loading_then_death", tmp_path).count("another rank has stopped") == 2


def test_the_command_line_prints_once(model_folder, tmp_path):
    attnrewrite.Plan(parallel={"tensor": 2}).save(plan := tmp_path / "plan.json")
    arguments, turns = ["chat", model_folder, "--max-new-tokens", 6], "Hi\nAgain\n"
    alone = run_cli(*arguments, "--plan", "exact", stdin=turns).out
    assert torchrun("attnrewrite", *arguments, "--plan", plan, stdin=turns) == alone.replace("\r\n", "\n").replace(
        "\r", "\n"
    )


def test_a_world_unlike_the_plan(model_folder, monkeypatch):
    with pytest.raises(attnrewrite.PlanError, match=r"world size is 1.*--nproc-per-node 2"):
        attnrewrite.compile(shared_model("llama"), {"parallel": {"tensor": 2}})
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "world size is 2" in run_cli("generate", model_folder, "--prompt", "Hi").err


@pytest.mark.parametrize(
    ("family", "ranks", "message"),
    [
        ("llama", 3, "do not divide among 3 ranks. Set parallel.tensor to one of [1, 2, 4]"),
        ("bitnet", 2, "cannot be split by heads"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, family, ranks, message):
    tiny_config(family).save_pretrained(tmp_path)
    attnrewrite.Plan(parallel={"tensor": ranks}).save(plan := tmp_path / "plan.json")
    assert message in run_cli("inspect", tmp_path, "--plan", plan).err


def test_kv_heads_are_replicated_among_more_ranks(model_folder, tmp_path):
    attnrewrite.Plan(parallel={"tensor": 4}).save(plan := tmp_path / "plan.json")
    assert [
        layer["kv_heads"]
        for layer in json.loads(run_cli("inspect", model_folder, "--plan", plan, "--json").out)["layers"]
    ] == [1, 1]
