"""Rows of any lengths share a batch. No padding is computed or stored, and a cache is never there twice."""

import random
import weakref
from functools import cache as memoized

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnrewrite
from attnrewrite.ir.specs import FULL
from attnrewrite.model import parts_of
from tests.helpers import assert_close, dense_logits, random_ids, shared_model

WINDOW = {"window": {"size": 60, "sinks": 4, "positions": "absolute"}}
PLANS = {
    "dense": {"buckets": {"size": 24, "chunk": 50}},
    "window": WINDOW | {"buckets": {"size": 8, "chunk": 100}},
    "fixed": WINDOW | {"buckets": {"max_length": 64}},
}


@memoized
def compiled(plan):
    return attnrewrite.compile(shared_model("llama"), PLANS[plan])


def right_aligned(rows):
    width = max(1, *map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return ids, torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made meanwhile, and those given, have held at once."""

    def __init__(self, cache):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(x.untyped_storage() for x in cache._state.pool.tensors), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        made = [x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.live.update(storage for storage in made if not any(storage is other for other in given))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("plan", PLANS)
def test_each_row_equals_the_model_on_that_row_alone(plan, seed, tmp_path):
    fast, chance = compiled(plan), random.Random(seed)
    cache, held = fast.new_cache(3), [[], [], []]
    spans, sinks = ([[FULL] * 4] * 2, 0) if plan == "dense" else ([[60] * 4] * 2, 4)

    def feed(rows):
        return fast(*right_aligned(rows), cache=cache).logits

    def failing():
        for _ in range(chance.choice([1, 4])):
            feed([[7] * chance.choice([0, 1, 3, 70]) for _ in held])
        raise KeyboardInterrupt

    for _ in range(6):
        rows = [[chance.randrange(3, 90) for _ in range(chance.choice([0, 1, 1, 2, 20, 130]))] for _ in held]
        for logits, past, row in zip(feed(rows), held, rows, strict=True):
            past += row
            if row:
                expected = dense_logits(shared_model("llama"), torch.tensor([past]), spans, sinks)
                assert_close(logits[-len(row) :], expected[0, -len(row) :])
        with pytest.raises(KeyboardInterrupt):
            cache._all_or_nothing(failing)
        if chance.random() < 0.3:
            cache.reorder_cache(order := chance.choices(range(3), k=chance.choice([3, 4])))
            held = [list(held[row]) for row in order]
        if chance.random() < 0.3:
            cache.save(tmp_path / "cache")
            cache = fast.load_cache(tmp_path / "cache")
        assert cache.nbytes == sum(fast.report.to_dict(length=len(past))["cache_bytes"] for past in held)


def test_padding_is_neither_computed_nor_saved(monkeypatch, tmp_path):
    fast, fed = compiled("dense"), []
    runner, execute = parts_of(fast).runner, parts_of(fast).runner.execute
    monkeypatch.setattr(runner, "execute", lambda tokens, *rest: fed.append(tokens.numel()) or execute(tokens, *rest))
    cache = fast(*right_aligned([[5] * 240] + [[6] * 8] * 15), logits_to_keep=1).past_key_values
    assert sum(fed) == 240 + 15 * 8
    cache.save(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_size < cache.nbytes


@pytest.mark.parametrize(
    ("plan", "held", "added", "most"),
    [({"window": {"size": 1020, "sinks": 4}}, 1100, 20, 1.3), ({"buckets": {"size": 64}}, 1024, 1, 1.3)],
    ids=["a turn on a full window", "growing"],
)
def test_a_call_holds_no_second_copy_of_the_cache(plan, held, added, most):
    model = shared_model("llama", num_hidden_layers=4, num_key_value_heads=4, max_position_embeddings=2048)
    fast = attnrewrite.compile(model, plan)
    fast(random_ids(1, held), cache=(cache := fast.new_cache()), logits_to_keep=1)
    with LiveBytes(cache) as memory:
        fast(random_ids(1, added), cache=cache, logits_to_keep=1)
    assert cache.nbytes <= memory.peak < most * cache.nbytes
