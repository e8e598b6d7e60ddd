"""Version 1 of each format. The first release wrote the files in tests/released, from `fixed_model()`."""

import json

import pytest
import torch

import attnrewrite
from tests.helpers import ROOT, dense_logits, mean_kl, run_cli, save_with_tokenizer
from tests.tiny_models import tiny_model

RELEASED = ROOT / "tests" / "released"
IDS = (3 + torch.arange(64) ** 2 % 200)[None]
SPANS = {"size": [[8, "full"], 20], "sinks": 2, "positions": "absolute"}
COMMANDS = {
    "inspect": ["--length", 100, "--batch", 2],
    "verify": ["--length", 32],
    "bench": ["--context", 8, "--steps", 1, "--repeats", 1, "--peers", "eager"],
}


def fixed_model():
    """With weights that no change to a random generator can alter."""
    model = tiny_model("llama", vocab_size=259).requires_grad_(False)
    for index, (_, weight) in enumerate(sorted(model.named_parameters())):
        pattern = torch.arange(weight.numel()) ** 2 * (37 + 2 * index) % 1009 - 504
        weight.copy_(pattern.view_as(weight) / 2048 + (weight.dim() == 1))
    return model


def test_a_released_plan_runs_with_its_calibration_file():
    plan = attnrewrite.Plan.load(RELEASED / "plan.json")
    fp8 = {"kv": True, "scales": str(RELEASED / "scales.json")}
    buckets = {"lengths": [64, 256], "chunk": 32}
    assert plan == attnrewrite.Plan(backend="torch", gqa={"mode": "expand"}, window=SPANS, buckets=buckets, fp8=fp8)

    stored = json.loads((RELEASED / "scales.json").read_text())["layers"]
    scales = (2 * torch.tensor(layer[name])[:, None, None] / 448 for layer in stored for name in "kv")

    def rounded(x):
        scale = next(scales)
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    model, spans = fixed_model(), [[8, 8, None, None], [20] * 4]
    logits = attnrewrite.compile(model, plan)(IDS).logits
    fp8_cost = mean_kl(dense_logits(model, IDS, spans, 2), logits)
    assert mean_kl(dense_logits(model, IDS, spans, 2, rounded), logits) < fp8_cost / 10


def test_calibration_replaces_a_released_file_with_the_same_figures(tmp_path):
    (path := tmp_path / "scales.json").write_bytes((RELEASED / "scales.json").read_bytes().replace(b"Llama", b"Old"))
    attnrewrite.calibrate(fixed_model(), IDS, path)
    now, released = (json.loads(file.read_text()) for file in (path, RELEASED / "scales.json"))
    torch.testing.assert_close(now.pop("layers"), released.pop("layers"), atol=1e-4, rtol=0)
    assert now == released


def missing(released, now, place=""):
    """The places in a released document that are gone, or hold another type."""
    if type(released) is not type(now):
        return [place]
    if isinstance(released, dict):
        return [gone for key in released for gone in missing(released[key], now.get(key, ...), f"{place}.{key}")]
    if isinstance(released, list):
        pairs = enumerate(zip(released, now, strict=True))
        return [gone for index, pair in pairs for gone in missing(*pair, f"{place}[{index}]")]
    return []


@pytest.mark.parametrize("command", COMMANDS)
def test_json_output_keeps_every_released_key(command, tmp_path):
    folder = save_with_tokenizer(fixed_model(), tmp_path)
    now = json.loads(run_cli(command, folder, *COMMANDS[command], "--device", "cpu", "--json").out)
    released = json.loads((RELEASED / f"{command}.json").read_text())
    for row in (*released.get("results", ()), *now.get("results", ())):
        row["compile_seconds"] = float(row["compile_seconds"])
        row["peak_bytes"] = row["peak_bytes"] or 0  # Not every system tells.
    assert now["version"] == 1 and not missing(released, now)
    if command == "inspect":
        assert all(now[key] == released[key] for key in ("cache_bytes", "original_cache_bytes", "layers"))
