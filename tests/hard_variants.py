"""Masks and score functions that trip a lowering which hides keys with a large finite number.

Each is the fields of a spec, and the same as FlexAttention's functions for `single_layer.dense`.
"""

import math

import torch

from attnrewrite.expr.expressions import SCORE, H, K, Q, apply, where
from tests.helpers import assert_close
from tests.single_layer import dense, feed, make_spec, random_qkv, single_layer

_GAPS = {"mask": ((Q - K) % 3).equals(H) & (K > 1)}, {"mask_mod": lambda b, h, q, k: ((q - k) % 3 == h) & (k > 1)}
HARD_VARIANTS = {
    "queries that see no key": _GAPS,
    "the same in a ring": (_GAPS[0] | {"span": 9, "sinks": 3}, _GAPS[1]),
    "a bias below any hidden value": (
        {"score": SCORE - (Q - K + 1) * 2e9},
        {"score_mod": lambda s, b, h, q, k: s - (q - k + 1) * 2e9},
    ),
    "a bias that is NaN for hidden keys": (
        {"score": SCORE - apply("sqrt", Q - K)},
        {"score_mod": lambda s, b, h, q, k: s - (q - k).sqrt()},
    ),
    "a bias that hides": (
        {"score": where((Q - K > H) & (Q - K < 7), SCORE, -math.inf)},
        {"score_mod": lambda s, b, h, q, k: torch.where((q - k > h) & (q - k < 7), s, -math.inf)},
    ),
    "scores that are not read": ({"score": (K - Q) * 0.25}, {"score_mod": lambda s, b, h, q, k: (k - q) * 0.25}),
    "clamped scores with gaps": (
        _GAPS[0] | {"score": apply("minimum", SCORE / apply("sqrt", Q - K + 1), 0.5)},
        _GAPS[1] | {"score_mod": lambda s, b, h, q, k: (s / (q - k + 1).sqrt()).clamp(max=0.5)},
    ),
}


def check_variant(name, backend, device="cpu", sink_logits=None):
    fields, functions = HARD_VARIANTS[name]
    spec = make_spec(**fields)
    qkv = random_qkv(spec, 2, 80)
    runner = single_layer(spec, backend, device=device, sink_logits=sink_logits, max_length=128)
    assert_close(feed(runner, qkv.to(device), [1, 39, 39, 1]), dense(spec, qkv, sink_logits, **functions).float())
