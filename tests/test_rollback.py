"""A call that raises, or is interrupted at any line, leaves its cache as it was."""

from functools import cache as memoized

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnrewrite
from attnrewrite import InputError
from tests.helpers import assert_close, random_ids, shared_model

PLANS = {
    "dense": {"buckets": {"size": 16}},
    "fixed": {"buckets": {"max_length": 512}},
    "ring": {"window": {"size": 60, "sinks": 4}, "buckets": {"chunk": 50}},
    "roomy ring": {"window": {"size": 12, "sinks": 4}, "fp8": {"kv": True}, "buckets": {"max_length": 64}},
}


@memoized
def compiled(plan):
    return attnrewrite.compile(shared_model("llama", num_hidden_layers=1), PLANS[plan])


def filled(fast, length):
    cache = fast.new_cache(2)
    if length:
        fast(random_ids(2, length), cache=cache)
    return cache


def assert_same(fast, cache, expected):
    """In all that a caller can see: the counts, what follows, and what follows a deep crop."""
    assert (cache.lengths, cache.get_seq_length(), cache.nbytes) == (
        expected.lengths,
        expected.get_seq_length(),
        expected.nbytes,
    )
    for removed in (0, min(expected.lengths) * 3 // 4):
        outcomes = []
        for fork in (cache.fork(), expected.fork()):
            try:
                fork.crop(-removed)
                outcomes.append(fast(random_ids(fork.batch_size, 1, seed=9), cache=fork).logits)
            except InputError:
                outcomes.append(torch.zeros(()))
        assert_close(*outcomes, tolerance=0)


@settings(max_examples=40)
@given(
    st.sampled_from(list(PLANS)),
    st.sampled_from([0, 10, 63, 64, 100]),
    st.lists(st.sampled_from([1, 1, 1, 5, 70, -1, -8, "reorder", "reset", "record"]), min_size=1, max_size=6),
)
def test_a_block_that_fails_is_undone(plan, held, actions):
    fast = compiled(plan)
    cache = filled(fast, held)
    before = cache.fork()
    with pytest.raises((KeyboardInterrupt, InputError)), cache.restored_on_failure():
        for seed, action in enumerate(actions, 1):
            if action == "reorder":
                cache.reorder_cache([1, 1])
            elif action == "reset":
                cache.reset()
            elif action == "record":
                cache.activate_past_recording()
            elif action < 0:
                cache.crop(action)
            else:
                fast(random_ids(2, action, seed), cache=cache)
        raise KeyboardInterrupt
    assert_same(fast, cache, before)


@pytest.mark.parametrize(("plan", "steps"), [("fixed", 20), ("ring", 1)])
def test_a_block_that_only_appends_copies_nothing(plan, steps):
    fast = compiled(plan)
    cache = filled(fast, 100)
    stores = cache._state.stores
    with pytest.raises(KeyboardInterrupt), cache.restored_on_failure():
        for _ in range(steps):
            fast(random_ids(2, 1), cache=cache)
        raise KeyboardInterrupt
    assert cache.lengths == (100, 100) and cache._state.stores[0] is stores[0]
