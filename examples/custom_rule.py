"""A rule for models that write softmax out by hand. Use it with `rules=[...]` or `--rules examples/custom_rule.py`."""

import torch

from attnrewrite.patterns import Match, named, op, rule, tensor

scores = tensor("scores")
weights = named("weights", op.exp(scores - op.amax(scores, [-1], True)))


@rule(weights / op.sum(tensor("weights"), [-1], True))
def softmax_by_hand(match: Match) -> torch.fx.Node:
    return match.emit(torch.ops.aten.softmax.int, match["scores"], -1)
