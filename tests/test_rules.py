"""Mutants of a model that matches must be right or refused, and refusals must teach."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnrewrite
from attnrewrite.expr.formula import Formula
from attnrewrite.ir import ops
from attnrewrite.model import parts_of
from attnrewrite.patterns import op, rule, tensor
from tests.helpers import ROOT, assert_close, in_chunks, random_ids, run_cli
from tests.plain_gpt import PlainGPT, future


def distance(length):
    return torch.arange(length)[:, None] - torch.arange(length)


def late(length, after):
    return torch.arange(length)[:, None] > after


class OddEntry:
    """A stored causal mask with one entry changed."""

    mask = future(1500)
    mask[1234, 77] = True

    def __call__(self, length):
        return self.mask[:length, :length]


class CappedExperts(nn.Module):
    """Routes on the host, and drops the tokens past an expert's capacity."""

    def forward(self, x):
        rows, out = x.view(-1, 32), torch.zeros_like(x).view(-1, 32)
        chosen = torch.tensor((rows[:, 0] > 0).cpu().numpy().nonzero()[0][:100])
        return out.index_copy(0, chosen, rows[chosen]).view(x.shape)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, x):
        self.mean.add_(x.mean((0, 1)))
        return x - self.mean


REFUSED = {
    "softmax over queries": (
        {"softmax": lambda s: s.softmax(-2)},
        r"attention.*softmax_attention.*expected -1, found -2",
    ),
    "no mask": ({"hidden": lambda n: future(n) & False}, "an earlier query sees key 1"),
    "one key ahead": ({"hidden": lambda n: distance(n) < -1}, "sees key"),
    "one odd stored entry": ({"hidden": OddEntry()}, "a tensor of 2,250,000 entries"),
    "mask follows the length": ({"hidden": lambda n: future(n) | (distance(n) > n // 2)}, "depends on the length"),
    "bias from the tokens": ({"scores": lambda s: s + s.mean(-1, keepdim=True)}, r"found aten\.mean"),
    "scale by the length": ({"scores": lambda s: s / s.shape[-1]}, "depends on the length"),
    "token shift": ({"before": lambda x: x + F.pad(x, (0, 0, 1, -1))}, r"aten.pad in attention: it mixes tokens"),
    "roll": ({"before": lambda x: x + x.roll(7, 1)}, r"aten.roll in attention"),
    "running sum": ({"before": lambda x: x.cumsum(1)}, r"aten.cumsum in attention"),
    "mean over tokens": ({"before": lambda x: x - x.mean(1, keepdim=True)}, r"aten.mean in attention"),
    "reshape across tokens": ({"before": lambda x: x.reshape(len(x), 32, -1).mT}, r"aten.reshape in attention"),
    "divided by the length": ({"before": lambda x: x / x.shape[1]}, "depends on their number"),
    "positions from the end": ({"before": lambda x: x + torch.arange(x.shape[1]).flip(0)[:, None]}, "position alone"),
    "positions scaled by the length": (
        {"before": lambda x: x + torch.arange(x.shape[1])[:, None] / x.shape[1]},
        "position alone",
    ),
    "branch on a short length": ({"before": lambda x: x if x.shape[1] > 8 else -x}, "as the length grows"),
    "branch on the tokens": ({"before": lambda x: x if x.sum() > -1e9 else -x}, "Python branches on it"),
    "noise": ({"before": lambda x: x + torch.rand_like(x)}, "rand_like"),
    "expert capacity": ({"mlp": CappedExperts}, r"mlp: it cannot be traced.*none can stay opaque"),
    "state between calls": ({"mlp": RunningMean}, "keeps state"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_mutant_is_refused(name):
    hooks, message = REFUSED[name]
    with pytest.raises(attnrewrite.UnsupportedModel, match=message):
        attnrewrite.compile(PlainGPT(**hooks))


def overwrite_through_a_view(x):
    x = x.clone()
    early = x[..., :16]
    x.transpose(1, 2)[:, :8].mul_(2)
    x[..., 20] = 1.0
    return x + early.repeat(1, 1, 2)


ACCEPTED = {
    "window of 1,000": ({"hidden": lambda n: future(n) | (distance(n) >= 1000)}, "own window 1000"),
    "window of 1": ({"hidden": lambda n: distance(n) != 0}, "own window 1"),
    "transposed mask": ({"hidden": lambda n: torch.ones(n, n, dtype=torch.bool).tril(-1).T}, "causal"),
    "chunks of 300": (
        {"hidden": lambda n: future(n) | (torch.arange(n)[:, None] // 300 != torch.arange(n) // 300)},
        "own chunks 300",
    ),
    "linear bias": ({"scores": lambda s: s - 0.01 * distance(s.shape[-1])}, "causal"),
    "softcap": ({"scores": lambda s: 2 * (s / 2).tanh()}, "causal, softcap 2"),
    "peak subtracted": ({"softmax": lambda s: (s - s.amax(-1, keepdim=True)).softmax(-1)}, "causal"),
    "late change by position": ({"before": lambda x: x * (1 + late(x.shape[1], 1000))}, "causal"),
    "writes in place": ({"before": overwrite_through_a_view}, "causal"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_mutant_is_right(name):
    hooks, mask = ACCEPTED[name]
    model, ids = PlainGPT(**hooks), random_ids(1, 1100)
    fast = attnrewrite.compile(model)
    assert fast.report.layers[0].mask == mask
    assert_close(in_chunks(fast, ids, [998, 1, 1, 1, 1]), model(ids))


LIFTED = {
    "mask changes late": {"hidden": lambda n: future(n) | (late(n, 1000) & (distance(n) == 5))},
    "late bias": {"scores": lambda s: s + 0.5 * (distance(s.shape[-1]) > 1000)},
    "scale by position": {"scores": lambda s: s * (1 + late(s.shape[-1], 700).float())},
}


@pytest.mark.parametrize("name", LIFTED)
def test_a_custom_mutant_is_right_past_its_threshold(name):
    model = PlainGPT(**LIFTED[name])
    ids = random_ids(1, 1100)
    assert_close(in_chunks(attnrewrite.compile(model), ids, [998, 1, 1, 1, 1]), model(ids))


@pytest.mark.parametrize(
    ("is_late", "first"),
    [(lambda n: late(n, 300_000), 300_001), (lambda n: torch.arange(n)[:, None] // 100 > 50, 5100)],
    ids=["by comparison", "by arithmetic"],
)
def test_a_very_late_change_is_in_the_mask(is_late, first):
    fast = attnrewrite.compile(PlainGPT(hidden=lambda n: future(n) | (is_late(n) & (distance(n) == 5))))
    seen = Formula(ops.spec_of(parts_of(fast).planned.found.attentions()[0]).mask, torch.device("cpu"))
    queries = torch.tensor([first - 1, first])
    assert seen(None, queries, queries - 5).tolist() == [True, False]


def test_a_branch_on_a_long_length_limits_the_context():
    model, ids = PlainGPT(before=lambda x: x if x.shape[1] <= 50 else -x), random_ids(1, 51)
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids[:, :50], [30]), model(ids[:, :50]))
    with pytest.raises(attnrewrite.ContextOverflow, match="allows 50"):
        in_chunks(fast, ids, [30])


def by_hand(scores):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def test_rules_from_an_entry_point(monkeypatch):
    added = runpy.run_path(str(ROOT / "examples" / "custom_rule.py"))["softmax_by_hand"]
    points = {"attnrewrite.rules": [SimpleNamespace(load=lambda: added)]}
    monkeypatch.setattr("attnrewrite.analysis.recognize.entry_points", lambda group: points[group])
    model, ids = PlainGPT(softmax=by_hand), random_ids(1, 30)
    assert_close(attnrewrite.compile(model)(ids).logits, model(ids))


def test_a_wrong_rule_is_caught_by_the_self_check():
    @rule(op.sigmoid(tensor("x")))
    def wrong(match):
        return match.emit(torch.ops.aten.softmax.int, match["x"], -1)

    with pytest.raises(attnrewrite.UnsupportedModel, match="an added rule is wrong"):
        attnrewrite.compile(PlainGPT(softmax=torch.sigmoid), rules=[wrong])


def test_rules_from_a_file(model_folder, tmp_path):
    (path := tmp_path / "rules.py").write_text(
        "import torch\nfrom attnrewrite.patterns import op, rule, tensor\n"
        "@rule(op.silu(tensor('x')))\ndef swap(match): return match.emit(torch.ops.aten.relu.default, match['x'])"
    )
    applied = run_cli("generate", model_folder, "--prompt", "Hi", "--rules", path)
    assert applied.code == 2 and "an added rule is wrong" in applied.err
    path.write_text("x = 1")
    assert "defines no rule" in run_cli("inspect", model_folder, "--rules", path).err
