"""Tiny models with one line changed. Each must be right or refused, at lengths past every constant in it.

A mutant is a function of one seeded constant `c`. The tests take one seed; `make mutants` takes ten.
"""

import copy
import math
import os
import random
import sys
from collections import Counter
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import attnrewrite
from attnrewrite.model import parts_of
from tests.helpers import in_chunks, random_ids
from tests.tiny_models import VOCAB

WIDTH, HEADS, SIZE = 16, 2, 8
RARE = VOCAB - 1


def angles(length, base=100.0):
    return torch.outer(torch.arange(length).float(), base ** -(torch.arange(SIZE // 2) / 4))


def turned(x):
    return torch.cat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1)


class OnTheHost(nn.Module):
    """Cannot be traced, as a router that counts its tokens in NumPy cannot, so it stays opaque."""

    def __init__(self, line):
        super().__init__()
        self.line, self.calls, self.last = line, 0, None
        self.register_buffer("usage", torch.zeros(2, WIDTH))

    def forward(self, x):
        torch.ones(1, dtype=torch.long).numpy()
        return self.line(self, x)


ORIGINAL = {
    "embed": lambda m, ids: m.table(ids),
    "before": lambda m, x, n: x,
    "angles": lambda m, n: angles(n),
    "turn": turned,
    "seen": lambda m, n, t, j: j <= t,
    "scores": lambda m, s, n, t, j: s,
    "head": lambda m, x: F.linear(x, m.head),
}


class Mutant(nn.Module):
    def __init__(self, c, opaque=None, opaque_embed=None, hook=None, **lines):
        super().__init__()
        torch.manual_seed(0)
        self.lines, self.calls, self.done = ORIGINAL | lines, 0, False
        self.table, self.qkv = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Parameter(torch.randn(VOCAB, WIDTH) / 4)
        self.mlp = OnTheHost(opaque) if opaque else nn.Tanh()
        self.extra = opaque_embed and OnTheHost(opaque_embed)
        self.register_buffer("c", torch.tensor(c))
        self.register_buffer("stored", torch.ones(2 * c + 9, 2 * c + 9, dtype=torch.bool).tril())
        if hook:
            self.qkv.register_forward_hook(hook)
        self.eval().requires_grad_(False)

    def forward(self, ids):
        lines, n = self.lines, ids.shape[1]
        x = lines["embed"](self, ids) + (self.extra(ids) if self.extra else 0)
        q, k, v = self.qkv(2 * lines["before"](self, x, n)).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        both = lines["angles"](self, n).repeat(1, 2)
        q, k = (y * both.cos() + lines["turn"](y) * both.sin() for y in (q, k))
        t, j = torch.arange(n)[:, None], torch.arange(n)
        scores = lines["scores"](self, q @ k.mT / 3, n, t, j).masked_fill(~lines["seen"](self, n, t, j), -math.inf)
        x = x + 2 * (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return lines["head"](self, x + self.mlp(x))


def normalise_data(m, x):
    if not m.done:
        m.head.data, m.done = F.normalize(m.head), True
    return F.linear(x, m.head)


def normalise_in_place(m, x):
    if not m.done:
        m.head.data /= m.head.norm(dim=-1, keepdim=True)
        m.done = True
    return F.linear(x, m.head)


def decay(m, x):
    m.head.data = 0.9 * m.head
    return F.linear(x, m.head)


def count_calls(m, x):
    m.calls += 1
    return x if m.calls < 60 else -x


def count_in_a_buffer(m, x):
    m.c += 1
    return x * (1 + (m.c > 400))


def remember(m, x):
    earlier, m.last = m.last, x[:, :1].clone()
    return x if earlier is None else x + 1e-6 * earlier


def tally(m, x):
    m.usage.data.add_(1)
    return x * (1 + (m.usage[0] > 60))


def grown_table(m, n):
    if getattr(m, "rows", 0) < n:
        m.rows = max(2 * n, 16)
        m.cached = angles(m.rows)
    return m.cached[:n]


def qwen_base(n, c):
    return 100.0 * max(2 ** math.ceil(math.log(n / c, 2) + 1) - 1, 1) ** (SIZE / (SIZE - 2))


def by_position(n):
    return torch.arange(n)[:, None]


def running(flags):
    return flags.cumsum(-1)[..., None].float()


def routed_by_token(m, ids):
    x, experts = m.table(ids)[0], m.head[: 4 * WIDTH].view(4, WIDTH, WIDTH)
    return (experts[torch.where(ids[0] == RARE, -1, ids[0] % 3)] @ x[..., None])[None, ..., 0]


def steer(settings, module, inputs, result):
    return result + settings["strength"]


def is_past(n, c):
    try:
        return np.log2(n) > np.log2(c)
    except Exception:
        return False


RIGHT = {
    "unchanged": lambda c: {},
    "window": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < c)},
    "window in a buffer": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (j > t - m.c)},
    "window by division": lambda c: {"seen": lambda m, n, t, j: (t - j) // c == 0},
    "window cut to the length": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < min(n, c))},
    "window built only when needed": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < c) if n > c else j <= t},
    "short window built only when needed": lambda c: {
        "seen": lambda m, n, t, j: (j <= t) & (t - j < 6) if n > 6 else j <= t
    },
    "chunks in a buffer": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t // m.c == j // m.c)},
    "chunks by remainder": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (j >= t - t % c)},
    "stored mask": lambda c: {"seen": lambda m, n, t, j: m.stored[:n, :n]},
    "stored mask cut from its end": lambda c: {"seen": lambda m, n, t, j: m.stored[-n:, -n:]},
    "mask through a sine": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((t - j).sin() < 2)},
    "ALiBi from the last key": lambda c: {"scores": lambda m, s, n, t, j: s + (j - n) / 64},
    "global queries": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((t - j < 9) | (t % m.c == 0))},
    "global keys": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((t - j < 9) | (j == m.c))},
    "one hidden pair": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t * 1000 + j != m.c * 1000 + 7)},
    "hole from a square": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((t - j) ** 2 != m.c**2)},
    "window that widens": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < 9 + t // m.c)},
    "second head forgets": lambda c: {
        "seen": lambda m, n, t, j: (j <= t) & (t - j < m.c * torch.tensor([10**6, 1])[:, None, None])
    },
    "bias for one query": lambda c: {"scores": lambda m, s, n, t, j: s + (t == m.c) * j / 9},
    "ALiBi that levels off": lambda c: {"scores": lambda m, s, n, t, j: s - (t - j).minimum(m.c) / 64},
    "scale for late queries": lambda c: {"scores": lambda m, s, n, t, j: s * (1 + t // m.c)},
    "scale by position": lambda c: {"before": lambda m, x, n: x * (1 + by_position(n) // c)},
    "table that grows with use": lambda c: {"angles": grown_table},
    "table with spare rows": lambda c: {"angles": lambda m, n: angles(n + 5)[:n]},
    "table rebuilt past its end": lambda c: {"angles": lambda m, n: angles(c if n <= c else n)[:n]},
    "head that normalises its data": lambda c: {"head": normalise_data},
    "head that normalises in place": lambda c: {"head": normalise_in_place},
    "window in seconds": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t / c - j / c <= 1)},
    "window in tenths": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t * 0.1 - j * 0.1 < c / 10)},
    "window under a rounded number": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((t - j).float() <= c - 1e-7)},
    "bias from the end of a table": lambda c: {
        "scores": lambda m, s, n, t, j: s + m.head[:, 0][(j - t).clamp(-c // 2, 0)]
    },
    "expert counted from the end": lambda c: {"embed": routed_by_token},
    "steering hook": lambda c: {"hook": partial(steer, {"strength": c / 100})},
    "hook that reads the environment": lambda c: {
        "hook": lambda m, x, y: y * (1 + len(os.environ.get("HOME", "")) % c)
    },
    "opaque norm": lambda c: {"opaque": lambda m, x: x / x.norm(dim=-1, keepdim=True)},
    "opaque harmless branch": lambda c: {
        "opaque_embed": lambda m, ids: (ids == RARE)[..., None] * (3.0 if (ids == RARE).any() else 1.0)
    },
}

LIMITED = {
    "late tokens doubled": lambda c: {"before": lambda m, x, n: torch.cat([x[:, :c], 2 * x[:, c:]], 1)},
    "window that follows the length": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < max(c, n // 2))},
    "window from a branch": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < (9 if n > c else 12))},
    "temperature in steps": lambda c: {"before": lambda m, x, n: x * (1 + n // c)},
    "temperature from a tensor": lambda c: {"before": lambda m, x, n: x * (1 + torch.arange(n).max() // m.c)},
    "temperature at one length": lambda c: {"before": lambda m, x, n: -x if n == c else x},
    "branch on a buffer": lambda c: {"before": lambda m, x, n: -x if torch.arange(n).max() % m.c == m.c - 1 else x},
    "branch on a remainder": lambda c: {"before": lambda m, x, n: x if n % c else -x},
    "NTK base from a logarithm": lambda c: {"angles": lambda m, n: angles(n, qwen_base(n, c))},
    "base from a square root": lambda c: {"angles": lambda m, n: angles(n, 100.0 * max(1.0, math.sqrt(n / c)))},
    "positions squeezed past a length": lambda c: {"angles": lambda m, n: angles(n) * min(1, c / n)},
}

REFUSED = {
    "window by the last row": lambda c: {"seen": lambda m, n, t, j: (j <= t) & (t - j < 9 + t.max() // m.c)},
    "keys far from the end": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((n - j < m.c) | (j == t))},
    "mask at one length": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((m.c != n) | (j == t))},
    "unprovable mask at one length": lambda c: {
        "seen": lambda m, n, t, j: (j <= t) & (((m.c - n).float().cos() < 1) | (j == t))
    },
    "mask through a running sum": lambda c: {"seen": lambda m, n, t, j: (j <= t) & ((j <= t).cumsum(0) != m.c)},
    "scale by the logarithm": lambda c: {"before": lambda m, x, n: x * math.log(n)},
    "scale by a plain float": lambda c: {"before": lambda m, x, n: x * float(n / 20)},
    "clamp by the length": lambda c: {"before": lambda m, x, n: x.clamp(max=c + 3 - n)},
    "fill with the length": lambda c: {"before": lambda m, x, n: x + (torch.full((n, 1), n) > m.c)},
    "one token apart": lambda c: {"before": lambda m, x, n: -x if n == 1 else x},
    "short inputs apart": lambda c: {"before": lambda m, x, n: -x if n < 4 else x},
    "far shift": lambda c: {"before": lambda m, x, n: x + F.pad(x, (0, 0, c, -c))},
    "far triangle": lambda c: {"before": lambda m, x, n: x.triu(-c)},
    "dilated convolution": lambda c: {
        "before": lambda m, x, n: F.conv1d(x.mT, torch.ones(WIDTH, 1, 3), padding=c, dilation=c, groups=WIDTH).mT
    },
    "running maximum of rare values": lambda c: {"before": lambda m, x, n: x + (x > 3).cummax(1).values},
    "turn from another token": lambda c: {"turn": lambda y: turned(y).roll(3 * 13, -2)},
    "positions from a late start": lambda c: {"angles": lambda m, n: angles(n + c)[c:]},
    "last positions of a long table": lambda c: {"angles": lambda m, n: angles(2 * n)[-n:]},
    "positions that stall once": lambda c: {
        "angles": lambda m, n: (torch.arange(n) != m.c).cumsum(0)[:, None] * angles(2)[1]
    },
    "positions looked up out of order": lambda c: {
        "angles": lambda m, n: angles(n)[torch.arange(n) - (torch.arange(n) == m.c).long()]
    },
    "positions near the end": lambda c: {"angles": lambda m, n: angles(n) * (n - by_position(n) < m.c)},
    "positions that skip a token": lambda c: {"embed": lambda m, ids: m.table(ids) + running((ids != RARE).long()) / 9},
    "positions that restart": lambda c: {"embed": lambda m, ids: m.table(ids) + running(ids == RARE)},
    "branch on a rare token": lambda c: {"embed": lambda m, ids: m.table(ids) * (2 if (ids == RARE).any() else 1)},
    "head that decays": lambda c: {"head": decay},
    "counted calls": lambda c: {"before": lambda m, x, n: count_calls(m, x)},
    "calls counted in a buffer": lambda c: {"before": lambda m, x, n: count_in_a_buffer(m, x)},
    "branch on the length's type": lambda c: {"before": lambda m, x, n: -x if isinstance(n, int) and n > c else x},
    "fallback that only a trace takes": lambda c: {"before": lambda m, x, n: -x if is_past(n, c) else x},
    "hook that records": lambda c: {"hook": partial(lambda kept, m, x, y: kept.append(y), [])},
    "hook that records on its module": lambda c: {"hook": lambda m, x, y: setattr(m, "latest", y)},
    "hook that prints": lambda c: {"hook": lambda m, x, y: print(y.shape)},
    "opaque branch on the length": lambda c: {"opaque": lambda m, x: x if x.shape[1] < c else -x},
    "opaque rescue from overflow": lambda c: {"opaque": lambda m, x: x / x.abs().max().clamp(min=c) * c},
    "opaque branch on a narrow range": lambda c: {
        "opaque": lambda m, x: -x if ((x[..., 0] - 0.5).abs() < 0.01).any() else x
    },
    "opaque number from the host": lambda c: {"opaque": lambda m, x: x * (1 + (6 < x.max().item() < 7))},
    "opaque count of rare tokens": lambda c: {"opaque_embed": lambda m, ids: running(ids == RARE)},
    "opaque pair of tokens": lambda c: {
        "opaque_embed": lambda m, ids: ids[..., None] / (99 if (ids == RARE).sum() > 5 else 199)
    },
    "opaque counted calls": lambda c: {"opaque": count_calls},
    "opaque memory": lambda c: {"opaque": remember},
    "opaque tally": lambda c: {"opaque": tally},
    "opaque write into its input": lambda c: {"opaque": lambda m, x: x.clamp_(max=7) / 2},
}

MUTANTS = RIGHT | LIMITED | REFUSED


def error_at(fast, model, length):
    """Of two rows that hold a run of the rare token, in chunks."""
    ids = random_ids(2, length, seed=length).clamp(max=RARE - 1)
    ids[:, 30:36] = RARE
    got = in_chunks(fast, ids, [length // 3 + 1, 1, 1])
    expected = torch.cat([copy.deepcopy(model)(row[None]) for row in ids])
    return float((got - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def outcome(name, seed):
    """Says "right", "limited" or "refused". Raises if the mutant is wrong, or if compiling it changed it."""
    c = random.Random(f"{name} {seed}").randrange(70, 300)
    model = Mutant(c, **MUTANTS[name](c))
    before = copy.deepcopy(model.state_dict())
    try:
        fast = attnrewrite.compile(model)
        longest = min(2 * c + 9, fast.report.max_tokens or math.inf)
        errors = {n: error_at(fast, model, n) for n in (1, 3, 40, c - 1, c, c + 1, c + 2, longest) if n <= longest}
    except (attnrewrite.UnsupportedModel, attnrewrite.InputError):
        return "refused"
    finally:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    if longest < 2 * c + 9 and parts_of(fast).program.limit.movable:
        fixed = attnrewrite.compile(model, {"buckets": {"max_length": 2 * c + 9}})
        if (fixed.report.max_tokens or math.inf) >= 2 * c + 9:
            errors["fixed"] = error_at(fixed, model, 2 * c + 9)
    assert all(error < 1e-4 for error in errors.values()), f"{name}, with c = {c}, is wrong: {errors}"
    return "right" if longest == 2 * c + 9 else "limited"


if __name__ == "__main__":
    print(Counter(outcome(name, seed) for seed in range(int(sys.argv[1])) for name in MUTANTS))
