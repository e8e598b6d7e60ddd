"""Traced functions against the same functions run by torch, and what is concluded from them against every pair."""

import math

import pytest
import torch

from attnrewrite.capture.functions import trace_mask, trace_score
from attnrewrite.expr.expressions import FULL, SCORE, TRUE, from_json, steps, to_json
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals, for_heads
from attnrewrite.expr.key_ranges import key_range, reach_of, sinks_and_reach
from attnrewrite.expr.variants import Standard, split_bias
from attnrewrite.ir.domain import domain_of
from tests.random_mods import HEADS, random_mods

CPU = torch.device("cpu")
LENGTH = 200
H, Q, K = torch.arange(HEADS)[:, None, None], torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL = (K <= Q).expand(HEADS, -1, -1)
SCORES = torch.randn(HEADS, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0))
HALVES = torch.tensor([0.3, 1.7, -2.1, 9.9]).bfloat16()


def computed(expression):
    return Formula(expression, CPU)(H, Q, K, SCORES).expand_as(SCORES)


def test_random_masks_and_their_ranges():
    solved = with_sinks = 0
    for seed in range(150):
        function = random_mods(seed)[0]
        mask = for_heads(trace_mask(function).result, HEADS)
        seen = function(None, H, Q, K).expand_as(CAUSAL)
        assert torch.equal(computed(mask), seen), seed
        first_seen, first_open = map(computed, key_range(mask, HEADS))
        reach = reach_of(mask, HEADS)
        assert not (CAUSAL & seen & ((first_seen > K) | (reach <= Q - K))).any(), seed
        assert seen[CAUSAL & (first_open <= K)].all(), seed
        solved += reach < FULL
        sinks, recent = sinks_and_reach(mask, HEADS)
        assert not (CAUSAL & seen & (sinks <= K) & (recent <= Q - K)).any(), seed
        assert sinks + recent <= reach or reach > FULL // 4, seed
        with_sinks += sinks > 0
    assert solved > 30
    assert with_sinks > 10


def test_random_scores_and_their_intervals():
    for seed in range(80):
        function = random_mods(seed)[1]
        score = trace_score(function).result
        expected = function(SCORES, None, H, Q, K).expand_as(SCORES)[CAUSAL]
        torch.testing.assert_close(computed(score)[CAUSAL], expected)
        torch.testing.assert_close(sum(map(computed, split_bias(score)))[CAUSAL], expected)
        assert from_json(to_json(score)) is score
        intervals = Intervals(HEADS, LENGTH)
        for step in steps(score):
            values, (least, most) = computed(step)[CAUSAL].double(), intervals(step)
            assert (least, most) == (-math.inf, math.inf) or (least <= values.min() and values.max() <= most), seed


@pytest.mark.parametrize(
    "function",
    [
        lambda s, d, h: d // -3 + d % -5 + torch.fmod(d, 4) + torch.div(d, -7, rounding_mode="trunc"),
        lambda s, d, h: (d / 4) // 0.75 + (d / 4) % -1.5 + (d / 2).round() + (d / 3).ceil() + (d / 3).trunc(),
        lambda s, d, h: (d & 5) + (d | 2) + (d ^ h) + ~d + (d >> 2) + (d << 1) + d.sign() + (d / 3).long(),
        lambda s, d, h: d**2 + 2**h + 2.0**-h + d.abs() ** 1.5 + (s.abs() + 1) ** -2 + (s * s + 1).rsqrt(),
        lambda s, d, h: HALVES[h] * (d * 7) + HALVES[-1 - h].half(),
        lambda s, d, h: torch.add(s, d, alpha=2) + torch.rsub(s, d, alpha=3) + s.masked_fill(d > 3, 0.5) + s.relu(),
        lambda s, d, h: (d > 2) * s + ((d > 2) + (h > 1)) + ((d > 2) ^ (h > 1)) + d.bool().float() + (d < 2.5),
    ],
)
def test_torchs_own_rules(function):
    traced = trace_score(lambda s, b, h, q, k: function(s, q - k, h)).result
    torch.testing.assert_close(computed(traced), function(SCORES, Q - K, H).float().expand_as(SCORES))


@pytest.mark.parametrize(
    ("function", "reach"),
    [
        (lambda b, h, q, k: q - k < 256, 256),
        (lambda b, h, q, k: (q >= k) & (q - k <= 256), 257),
        (lambda b, h, q, k: torch.abs(q - k) < 9, 9),
        (lambda b, h, q, k: ~(k + 9 <= q), 9),
        (lambda b, h, q, k: q // 64 - k // 64 <= 1, 128),
        (lambda b, h, q, k: torch.where(h < 2, q - k < 5, q - k < 30), 30),
        (lambda b, h, q, k: (q - k < 99) & ((q - k) % 3 == 0), 99),
        (lambda b, h, q, k: (q - k < 64) | (k < 4), FULL),
    ],
)
def test_a_window_is_found_however_it_is_spelled(function, reach):
    assert reach_of(trace_mask(function).result, HEADS) == reach


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, h, q, k: (q - k < 256) | (k < 4), (4, 256)),
        (lambda b, h, q, k: ~((k + 256 <= q) & (k > 3)), (4, 256)),
        (lambda b, h, q, k: torch.where(k // 4 == 0, True, (q - k).abs() <= 255), (4, 256)),
        (lambda b, h, q, k: torch.minimum(q - k - 256, k - 4) < 0, (4, 256)),
        (lambda b, h, q, k: (q - k) * (k >= 4) < 256, (4, 256)),
        (lambda b, h, q, k: (q - k < 9) | (k == 0), (1, 9)),
        (lambda b, h, q, k: (q - k < torch.tensor([3, 70, 9, 1])[h]) | (k < torch.tensor([5, 0, 2, 1])[h]), (5, 70)),
        (lambda b, h, q, k: (q // 64 == k // 64) | (k < 4), (4, 64)),
        (lambda b, h, q, k: ((q - k < 256) | (k < 4)) & (q - k < 4096), (4, 256)),
        (lambda b, h, q, k: ((q - k < 256) | (k < 4)) & (q - k < 100), (0, 100)),
        (lambda b, h, q, k: ((q - k < 256) | (k < 4)) & (q // 128 == k // 128), (0, 128)),
        (lambda b, h, q, k: ((q - k < 256) | (k < 4)) & (q // 8192 == k // 8192), (4, 256)),
        (lambda b, h, q, k: (q - k < 9) | ((k < 5000) & (q - k < 30)), (0, 30)),
        (lambda b, h, q, k: (q - k < 9) | (k % 64 == 0), (0, FULL)),
        (lambda b, h, q, k: (q - k < 9) | (k < 4) | (h == 3), (0, FULL)),
        (lambda b, h, q, k: k >= 5, (0, FULL)),
    ],
)
def test_sinks_are_found_however_they_are_spelled(function, expected):
    assert sinks_and_reach(for_heads(trace_mask(function).result, HEADS), HEADS) == expected


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (lambda q, k: q - k, (50, True)),
        (lambda q, k: k - q, (51, True)),
        (lambda q, k: (q + k) // 2, (50, True)),
        (lambda q, k: (q - k).clamp(max=49), (FULL, False)),
        (lambda q, k: (q + k) - (q + k) // 50 * 50, (FULL, False)),
        (lambda q, k: (q * k) // (q * k + 1), (300, False)),
    ],
)
def test_the_context_in_which_an_index_fits(index, expected):
    *_, fits = trace_score(lambda s, b, h, q, k: s + torch.arange(50.0)[index(q, k)]).conditions
    assert domain_of(fits.holds, TRUE, HEADS, FULL, trial_length=300) == expected


@pytest.mark.parametrize(
    "standard",
    [Standard(), Standard(12, 40, 1.0, (0.5, 0.25)), Standard(slopes=(0.5, 0.5), rounded_slopes_gain=0.125)],
)
def test_standard_variants_are_read_back(standard):
    assert Standard.among(standard.mask, standard.score, 2) == standard
    assert Standard.among(~standard.mask, standard.score * SCORE, 2) == Standard()
