"""Keeps the tokens that add the most to the latest results: their weights times the sizes of their values."""

from attnrewrite.passes import Evict


def contribution(seen):
    weights = seen.weights.unflatten(0, (len(seen.keys), -1)).mean((1, 2))
    return 0.5 * seen.scores + weights * seen.values.norm(dim=-1)


passes = [Evict(contribution, keep=384, every=128, last=128, queries=32)]
