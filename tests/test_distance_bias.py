"""A bias that each query computes for each distance, and a sink logit for each query, as in Inkling."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch import nn

import attnrewrite
from attnrewrite import PlanError, UnsupportedModel
from attnrewrite.passes import ScoreMod
from tests.gradients import assert_same_gradients, next_token_loss
from tests.helpers import DEVICE, assert_close, in_chunks, mean_kl, random_ids
from tests.hpu.gaudi import gaudi
from tests.tiny_models import VOCAB

pytestmark = pytest.mark.usefixtures("capture_each_model_once", "only_our_kernels")
HEADS, SIZE, REACH = 4, 16, 20
SPANS = [9, 9, 1000, 30]


class Relative(nn.Module):
    def __init__(self, index=lambda distance: distance.clamp(0, REACH - 1), reach=REACH):
        super().__init__()
        torch.manual_seed(0)
        self.index, self.reach, self.embed = index, reach, nn.Embedding(VOCAB, 64)
        self.project, self.head = nn.Linear(64, HEADS * (3 * SIZE + REACH + 1)), nn.Linear(64, VOCAB)

    def forward(self, ids, hidden=None, added=0.0):
        """The two other arguments make it the oracle for a window and for a score function."""
        parts = 3 * self.project(self.embed(ids)).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        q, k, v, by_distance, sinks = parts.split([SIZE, SIZE, SIZE, REACH, 1], -1)
        positions = torch.arange(ids.shape[1], device=ids.device)
        distance = positions[:, None] - positions
        bias = by_distance.gather(-1, self.index(distance).expand(*q.shape[:2], -1, -1))
        bias = bias.masked_fill((distance < 0) | (distance >= self.reach), 0.0)
        mask = torch.where(distance < 0 if hidden is None else hidden | (distance < 0), -torch.inf, added)
        weights = torch.cat([q @ k.mT / 8 + bias + mask, sinks], -1).softmax(-1)[..., :-1]
        return self.head((weights @ v).transpose(1, 2).flatten(2))


@cache
def model_on(device="cpu"):
    return Relative().to(device).eval()


def outside_the_spans(length):
    q, k = torch.arange(length)[:, None], torch.arange(length)
    return (q - k >= torch.tensor(SPANS)[:, None, None]) & (k >= 2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton", "hpu", "fused"])
@pytest.mark.first_cases(3)
def test_padded_chunks_under_spans_equal_the_model(backend):
    ids, mask = random_ids(2, 80), torch.ones(2, 80, dtype=torch.long)
    mask[1, :5] = 0
    plan = {"window": {"size": [SPANS], "sinks": 2}} | ({"fuse": True} if backend == "fused" else {"backend": backend})
    with gaudi() if backend == "hpu" else nullcontext():
        fast = attnrewrite.compile(model_on(DEVICE if backend == "triton" else "cpu"), plan)
        got = in_chunks(fast, ids.to(fast.device), [60, 1, 9, 1], mask.to(fast.device))
    assert_close(got[0], model_on()(ids[:1], outside_the_spans(80))[0])
    assert_close(got[1, 5:], model_on()(ids[1:, 5:], outside_the_spans(75))[0])


def test_a_score_function_may_only_add_and_the_gradient_is_the_models():
    model, ids = model_on(), random_ids(1, 140)
    fast = attnrewrite.compile(model, passes=[ScoreMod(lambda score, b, h, q, k: score + (k % 3) / 2)])
    with torch.enable_grad():
        expected = model(ids, added=torch.arange(140) % 3 / 2)
        assert_close(in_chunks(fast, ids, [70, 1]), expected.detach())
        assert_same_gradients(fast, next_token_loss(fast.train()(ids).logits, ids), next_token_loss(expected, ids))
    with pytest.raises(PlanError, match="does more than add to a score"):
        attnrewrite.compile(model, passes=[ScoreMod(lambda score, b, h, q, k: score.tanh())])


def test_rounding_verifying_and_calibrating_keep_the_bias(tmp_path):
    model, ids = model_on(), random_ids(1, 80)
    attnrewrite.calibrate(model, ids[0], tmp_path / "scales.json")
    for plan, most in (({"kv": {"format": "int8"}}, 1e-3), ({"fp8": {"scales": tmp_path / "scales.json"}}, 0.02)):
        assert 0 < mean_kl(model(ids), in_chunks(attnrewrite.compile(model, plan), ids, [40, 1])) < most
    assert attnrewrite.verify(model).ok


@pytest.mark.first_cases(0)
@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_an_export_passes_its_check(kind, tmp_path):
    assert attnrewrite.export(model_on(), {"window": {"size": 30, "sinks": 2}}, tmp_path, format=kind)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({"evict": {"policy": "h2o", "keep": 64}}, "a bias for each distance"),
        ({"window": {"size": 30, "positions": "cache"}}, "computes a bias for the distances"),
    ],
)
def test_what_does_not_combine_is_refused(plan, reason):
    with pytest.raises(PlanError, match=reason):
        attnrewrite.compile(model_on(), plan)


@pytest.mark.parametrize("changed", [{"index": lambda distance: (distance // 2).clamp(0, REACH - 1)}, {"reach": 500}])
def test_another_way_to_read_the_bias_is_refused(changed):
    with pytest.raises(UnsupportedModel, match="not read at the distance from query to key"):
        attnrewrite.compile(Relative(**changed).eval())
