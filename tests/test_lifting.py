"""A model's own mask and bias become expressions. The oracle is the unmodified model."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnrewrite
from attnrewrite.analysis.recognize import all_rules, recognize
from attnrewrite.capture.trace import TraceRequest
from attnrewrite.expr.expressions import FULL, SCORE
from attnrewrite.ir import ops
from attnrewrite.model import parts_of
from tests.helpers import assert_close, in_chunks, random_ids
from tests.tiny_models import VOCAB, tiny_model

HEADS = 4
LOWEST = torch.finfo(torch.float32).min


class Model(nn.Module):
    """`logits(m, s, t, j)` makes what enters the softmax. `mask(m, t, j)` is given to torch's own attention instead."""

    def __init__(self, logits=None, mask=None, **stored):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, 32)
        self.qkv = nn.Linear(32, 96)
        self.head = nn.Linear(32, VOCAB)
        self.bias = nn.Embedding(16, HEADS)
        self.logits = logits
        self.mask = mask
        for name, tensor in stored.items():
            self.register_buffer(name, tensor)
        self.eval().requires_grad_(False)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(3 * x).unflatten(-1, (3, HEADS, 8)).permute(2, 0, 3, 1, 4)
        j = torch.arange(ids.shape[1])
        if self.mask:
            attended = F.scaled_dot_product_attention(q, k, v, self.mask(self, j[:, None], j))
        else:
            attended = self.logits(self, q @ k.mT / 3, j[:, None], j).softmax(-1).to(v.dtype) @ v
        return self.head(x + attended.transpose(1, 2).flatten(2))


def showing(seen, **stored):
    return Model(lambda m, s, t, j: s.masked_fill(~seen(m, t, j), -math.inf), **stored)


def causal(scores, **stored):
    return Model(lambda m, s, t, j: scores(m, s, t, j).masked_fill(j > t, -math.inf), **stored)


def dilated(t, j):
    return (j <= t) & ((t - j) % 3 == 0) & (t - j < 40)


def by_head(*values):
    return torch.tensor(values)[:, None, None]


def square(size):
    return torch.arange(size)[:, None], torch.arange(size)


def cut(table, j):
    return table[..., : j.shape[0], : j.shape[0]]


def bucketed(m, t, j):
    """As in T5."""
    distance = -torch.min(j - t, torch.zeros_like(j - t))
    far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).to(torch.long)
    return m.bias(torch.where(distance < 8, distance, torch.min(far, torch.full_like(far, 15)))).permute(2, 0, 1)[None]


def written_in_place(m, t, j):
    seen = torch.ones(j.shape[0], j.shape[0], dtype=torch.bool).triu(-9)
    seen[:, 1:2] = True
    seen[:, 0] = True
    return seen.tril()


def from_a_line_of_distances(m, s, t, j):
    length = j.shape[0]
    return s + torch.arange(1 - length, length).float().cos()[t - j + length - 1]


def in_floats(m, t, j):
    distance = t.float() - j.float()
    return (distance >= 0) & (distance % 2 == 0) & (distance < 30)


def scattered(size):
    chosen = torch.rand(size, size, generator=torch.Generator().manual_seed(0)) < 0.5
    return (chosen | torch.eye(size, dtype=torch.bool)).tril()


def stored_bias(size):
    t, j = square(size)
    return (by_head(1.0, 2, 3, 4) * (t - j).cos()).masked_fill(~dilated(t, j), -math.inf)


# Each is a model, the reach of its mask, and the limit on its context.
LIFTED = {
    "dilated": (lambda: showing(lambda m, t, j: dilated(t, j)), 40, None),
    "dilated, through sdpa": (lambda: Model(mask=lambda m, t, j: dilated(t, j)), 40, None),
    "dilated, by an old fill": (lambda: Model(lambda m, s, t, j: s + (1 - dilated(t, j).float()) * -1e4), 40, None),
    "dilated, by a product": (
        lambda: Model(lambda m, s, t, j: s * dilated(t, j) - 1e9 * (1 - dilated(t, j).long())),
        40,
        None,
    ),
    "dilated, in floats": (lambda: showing(in_floats), 30, 2**24 + 1),
    "dilated, stored": (
        lambda: showing(lambda m, t, j: cut(m.own, j) != 0, own=dilated(*square(1100)) * 1.0),
        40,
        1100,
    ),
    "powers of two": (
        lambda: showing(lambda m, t, j: (j == t) | ((j < t) & (t - j < 100) & ((t - j).log2() % 1 == 0))),
        65,
        None,
    ),
    "strided": (lambda: showing(lambda m, t, j: (j <= t) & ((t - j < 8) | (j % 8 == 7))), FULL, None),
    "written in place": (lambda: showing(written_in_place), FULL, None),
    "a window for each head": (lambda: showing(lambda m, t, j: (j <= t) & (t - j < by_head(3, 9, 27, 81))), 81, None),
    "a mask for each head": (
        lambda: showing(lambda m, t, j: torch.stack([dilated(t, j), t == j]).repeat_interleave(2, 0)),
        40,
        None,
    ),
    "all but the query's own key": (lambda: showing(lambda m, t, j: (j < t) | (j == 0)), FULL, None),
    "only the start of the block": (lambda: showing(lambda m, t, j: j == t // 8 * 8), 8, 4096),
    "stored whole": (lambda: showing(lambda m, t, j: cut(m.own, j), own=scattered(200)), FULL, 200),
    "stored, cut from its end": (
        lambda: showing(lambda m, t, j: m.own[-j.shape[0] :, -j.shape[0] :], own=dilated(*square(200))),
        40,
        200,
    ),
    "stored bias and mask": (lambda: Model(mask=lambda m, t, j: cut(m.own, j), own=stored_bias(600)), FULL, 600),
    "logarithmic bias": (
        lambda: Model(lambda m, s, t, j: s - by_head(0.5, 1, 2, 4) * (t - j).abs().log1p() + (j > t) * LOWEST),
        FULL,
        None,
    ),
    "learned buckets": (lambda: causal(lambda m, s, t, j: s + bucketed(m, t, j)), FULL, None),
    "learned buckets, through sdpa": (
        lambda: Model(mask=lambda m, t, j: bucketed(m, t, j).masked_fill(j > t, LOWEST)),
        FULL,
        None,
    ),
    "buckets without end": (
        lambda: causal(lambda m, s, t, j: s - ((t - j).abs() + 1).log2().floor()),
        FULL,
        4096,
    ),
    "table that runs out": (
        lambda: causal(lambda m, s, t, j: s + m.own[(t - j).abs()], own=torch.arange(170.0).sin()),
        FULL,
        170,
    ),
    "line of distances": (lambda: causal(from_a_line_of_distances), FULL, None),
    "clamped": (lambda: causal(lambda m, s, t, j: s.clamp(-1.5, 2)), FULL, None),
    "negated": (lambda: causal(lambda m, s, t, j: -s), FULL, None),
    "cancelled": (lambda: causal(lambda m, s, t, j: s - s), FULL, None),
    "two caps and a bias": (
        lambda: causal(lambda m, s, t, j: 3 * (4 * (s / 4).tanh() + (j - t) / 9).tanh()),
        FULL,
        None,
    ),
    "score used twice": (lambda: causal(lambda m, s, t, j: torch.where(s > 0, s * s / 4, s * s.exp())), FULL, None),
    "scales by head and query": (
        lambda: causal(lambda m, s, t, j: s * by_head(0.5, 1, -1, 2) * (t + 2).log()),
        FULL,
        None,
    ),
}


def spec_of(fast):
    return ops.spec_of(parts_of(fast).planned.found.attentions()[0])


@pytest.mark.parametrize("name", LIFTED)
def test_lifted_model_matches_in_chunks(name):
    build, reach, limit = LIFTED[name]
    model = build()
    fast = attnrewrite.compile(model)
    ids = random_ids(2, 170)
    assert_close(in_chunks(fast, ids, [37, 1, 1, 90, 1]), model(ids))
    assert spec_of(fast).mask_reach == reach
    assert fast.report.max_tokens == limit
    assert spec_of(fast).score is SCORE or not name.startswith("dilated")


REFUSED = {
    "clamp after the mask": (
        lambda: Model(lambda m, s, t, j: s.masked_fill(j > t, -math.inf).clamp(min=-80)),
        "an earlier query sees key 1",
    ),
    "square after the mask": (
        lambda: Model(lambda m, s, t, j: s.masked_fill(j > t, -1e4) ** 2),
        "an earlier query sees key 1",
    ),
    "fill scaled away": (
        lambda: Model(lambda m, s, t, j: s.masked_fill(~dilated(t, j), -1e4) / 1000),
        "an earlier query sees key 1",
    ),
    "one later key, far out": (
        lambda: showing(lambda m, t, j: dilated(t, j) | ((j == 70_001) & (t == 70_000))),
        "an earlier query sees key 70,001",
    ),
    "positions that round": (
        lambda: showing(lambda m, t, j: (j.bfloat16() <= t.bfloat16()) & (t - j != 2)),
        "an earlier query sees key 257",
    ),
    "a blind query": (lambda: showing(lambda m, t, j: dilated(t, j) & (t != 900)), "query 900 sees no key"),
    "a blind head": (lambda: showing(lambda m, t, j: t - j >= by_head(0, 0, 1, 0)), "query 0 sees no key"),
    "a bias as low as the fill": (
        lambda: Model(lambda m, s, t, j: (s - 999 * t).masked_fill(~dilated(t, j), -1e4)),
        "no key whose score is far above the hidden ones",
    ),
    "stride from the end": (
        lambda: showing(lambda m, t, j: (j == t) | ((j < t) & ((j.shape[0] - j) % 3 == 0))),
        "depends on the length",
    ),
    "repeated positions": (
        lambda: causal(lambda m, s, t, j: s + torch.cat([j, j])[j + 30 * (j > 40)].sin()),
        "depends on the length",
    ),
    "an op with no expression": (lambda: causal(lambda m, s, t, j: s + (t - j).erf()), r"aten\.erf"),
    "a border that the last bit decides": (
        lambda: causal(lambda m, s, t, j: s + ((t - j).abs() + 1).log10().floor()),
        r"last bit of aten\.log10",
    ),
    "too large a table": (lambda: showing(lambda m, t, j: cut(m.own, j), own=scattered(1100)), "1,210,000 entries"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_near_miss_is_refused(name):
    build, cause = REFUSED[name]
    with pytest.raises(attnrewrite.UnsupportedModel, match=cause):
        attnrewrite.compile(build())


@pytest.mark.parametrize(
    "logits",
    [
        lambda m, s, t, j: s + (j - t).clamp(min=0) * 50 - 1e4 * ~dilated(t, j),
        lambda m, s, t, j: (s - 50 * t).masked_fill(~dilated(t, j), -1e4),
        lambda m, s, t, j: torch.where(j <= t, s, s * t * 8 - 1e6),
    ],
    ids=["hidden keys rise", "seen keys sink", "hidden scores grow"],
)
def test_the_context_ends_before_a_finite_fill_stops_hiding(logits):
    model = Model(logits)
    fast = attnrewrite.compile(model)
    assert 50 < fast.report.max_tokens < 200
    ids = random_ids(1, fast.report.max_tokens)
    assert_close(in_chunks(fast, ids, [30, 1]), model(ids), 1e-3)


def test_a_window_beside_a_custom_score_stays_standard():
    fast = attnrewrite.compile(Model(lambda m, s, t, j: s.clamp(max=2) + ((j > t) | (j <= t - 12)) * LOWEST))
    assert spec_of(fast).standard.window == 12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bias_keeps_its_rounding(dtype):
    def logits(m, s, t, j):
        bias = (j.to(dtype) * 8.1 + 3000) % 7
        return s + (bias + (~dilated(t, j)).to(dtype) * torch.finfo(dtype).min)

    model = Model(logits)
    fast = attnrewrite.compile(model)
    ids = random_ids(1, 400)
    assert_close(in_chunks(fast, ids, [300, 1]), model(ids))
    assert spec_of(fast).mask_reach == 40


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_large_constant_hides_no_float32_bias_in_a_bfloat16_model(is_stored):
    table = 300 + 2 * torch.arange(200.0).sin()

    def biased(m, s, t, j):
        return s.float() + (table[(t - j).clamp(0, 199)] if is_stored else 300 + 2 * (t - j).float().sin())

    model = causal(biased).bfloat16()
    assert not ops.spec_of(recognize(TraceRequest(model), all_rules(())).attentions()[0]).is_standard


def test_rounded_slopes_are_standard_in_float16():
    program = recognize(TraceRequest(tiny_model("falcon", alibi=True).half()), all_rules(()))
    spec = ops.spec_of(program.attentions()[0])
    assert spec.is_standard and spec.standard.rounded_slopes_gain == spec.key_size**-0.5


def test_a_change_to_a_learned_bias_is_noticed():
    model = LIFTED["learned buckets"][0]()
    fast = attnrewrite.compile(model)
    model.bias.weight.add_(1)
    with pytest.raises(attnrewrite.InputError, match=r"bias\.weight has other values"):
        fast(random_ids(1, 5))


def test_a_learned_bias_is_not_read_without_its_weights():
    with pytest.raises(attnrewrite.UnsupportedModel, match=r"bias\.weight, whose values are not loaded"):
        recognize(TraceRequest(LIFTED["learned buckets"][0]().to("meta")), all_rules([]))


STREAMING = {"window": {"size": 12, "sinks": 2, "positions": "cache"}}


@pytest.mark.parametrize("name", ["dilated", "dilated, in floats", "learned buckets"])
def test_cache_positions_suit_what_follows_the_distance(name):
    model = LIFTED[name][0]()
    ids = random_ids(1, 60)
    kept = torch.cat([ids[:, :2], ids[:, -12:]], 1)
    assert_close(in_chunks(attnrewrite.compile(model, STREAMING), ids, [30, 1])[:, -1], model(kept)[:, -1])


@pytest.mark.parametrize(("name", "part"), [("strided", "mask"), ("scales by head and query", "bias")])
def test_cache_positions_are_refused_where_positions_count(name, part):
    with pytest.raises(attnrewrite.Error, match=f"the {part} of .* reads absolute positions"):
        attnrewrite.compile(LIFTED[name][0](), STREAMING)
