"""Mask and score functions drawn at random, as plain torch code. A seed always gives the same pair."""

import operator
import random

import torch

HEADS = 4
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
ON_FLOATS = (
    *(torch.tanh, torch.sigmoid, torch.abs, torch.neg),
    lambda x: torch.exp(x.clamp(max=1)),
    lambda x: torch.exp2(-x.abs()),
    lambda x: torch.log(x.abs() + 0.5),
    lambda x: torch.log1p(x.abs()),
    lambda x: torch.sqrt(x.abs() + 0.1),
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: x / 3,
)


class Draw:
    """Each method gives a function of the score, the head, the query and the key."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.pick = self.random.choice

    def joined(self, function, *parts):
        return lambda *given: function(*(part(*given) for part in parts))

    def integer(self, depth):
        if not depth:
            by_head = torch.randint(1, 150, (HEADS,), generator=self.generator)
            leaves = (lambda s, h, q, k: q - k, lambda s, h, q, k: k - q, lambda s, h, q, k: q, lambda s, h, q, k: k)
            return self.pick([*leaves, leaves[0], lambda s, h, q, k: h, lambda s, h, q, k: by_head[h]])
        n = self.pick([-7, -2, 2, 3, 8, 64, 130])
        table = torch.randint(-9, 9, (11,), generator=self.generator)
        unary = [lambda x: x // n, lambda x: x % n, lambda x: x + n, lambda x: n - x, lambda x: x * (n % 5 - 2)]
        unary += [torch.abs, lambda x: x.clamp(max=n), lambda x: table[x % 22 - 11]]
        binary = [operator.add, operator.sub, torch.minimum, torch.maximum, lambda a, b: a % (b.abs() + 1)]
        kind = self.random.random()
        if kind < 0.1:
            return self.joined(torch.where, self.truth(0), self.integer(depth - 1), self.integer(0))
        if kind < 0.4:
            return self.joined(self.pick(binary), self.integer(depth - 1), self.integer(0))
        return self.joined(self.pick(unary), self.integer(depth - 1))

    def truth(self, depth):
        if depth:
            combine = self.pick([operator.and_, operator.or_, operator.or_, lambda a, b: a & ~b, operator.xor])
            return self.joined(combine, self.truth(depth - 1), self.truth(self.random.randrange(depth)))
        n = self.pick([1, 2, 5, 40, 140])
        usual = (
            lambda s, h, q, k: q - k < n,
            lambda s, h, q, k: (q - k).abs() <= n * (h + 1),
            lambda s, h, q, k: q // n == k // n,
            lambda s, h, q, k: q // n - k // n < 2,
            lambda s, h, q, k: k < n,
            lambda s, h, q, k: (q - k) % n == 0,
        )
        if self.random.random() < 0.5:
            return self.pick(usual)
        other = self.integer(self.random.randrange(2)) if self.random.random() < 0.5 else lambda *_: n - 1
        return self.joined(self.pick(COMPARISONS), self.integer(self.random.randrange(3)), other)

    def real(self, depth):
        if not depth:
            table = torch.randn(HEADS, 9, generator=self.generator)
            index = self.integer(1)
            leaves = [
                lambda s, h, q, k: s,
                lambda s, h, q, k: table[h, index(s, h, q, k) % 9],
                lambda s, h, q, k: index(s, h, q, k).clamp(-99, 99) / 50,
                lambda s, h, q, k: torch.log1p(q - k) / 4,  # Not finite for a hidden key.
            ]
            return self.pick(leaves)
        kind = self.random.random()
        if kind < 0.15:
            return self.joined(torch.where, self.truth(0), self.real(depth - 1), self.real(0))
        if kind < 0.55:
            combine = self.pick([operator.add, operator.sub, operator.mul, torch.minimum, torch.maximum])
            return self.joined(combine, self.real(depth - 1), self.real(self.random.randrange(depth)))
        return self.joined(self.pick(ON_FLOATS), self.real(depth - 1))

    def score(self):
        body, shown = self.real(self.random.randrange(1, 4)), self.truth(0)
        forms = (
            lambda s, *places: s + body(s, *places),
            lambda s, *places: s - body(torch.tensor(0.5), *places),
            lambda s, *places: body(s, *places),
            lambda s, *places: torch.where(shown(s, *places), s + body(s, *places), -torch.inf),
        )
        return self.pick(forms)


def random_mods(seed):
    """A mask function and a score function, with FlexAttention's signatures."""
    draw = Draw(seed)
    mask, score = draw.truth(draw.random.randrange(3)), draw.score()
    return (lambda b, h, q, k: mask(None, h, q, k)), (lambda s, b, h, q, k: score(s, h, q, k))
