"""A call that raises, or is interrupted at any line, leaves its cache as it was."""

import sys
from functools import cache as memoized
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnrewrite
from attnrewrite import InputError
from tests.helpers import random_ids, shared_model

PLANS = {
    "dense": {"buckets": {"size": 16}},
    "fixed": {"buckets": {"max_length": 512}},
    "ring": {"window": {"size": 60, "sinks": 4}, "buckets": {"chunk": 50}},
    "roomy ring": {"window": {"size": 12, "sinks": 4}, "fp8": {"kv": True}, "buckets": {"max_length": 64}},
}
HANDLE_THE_CACHE = (
    "attnrewrite.model",
    "attnrewrite.runtime.runner",
    *(f"attnrewrite.cache.{name}" for name in ("cache", "pool", "undo")),
)


@memoized
def compiled(plan):
    return attnrewrite.compile(shared_model("llama", num_hidden_layers=1), PLANS[plan])


def filled(fast, length):
    cache = fast.new_cache(2)
    if length:
        fast(random_ids(2, length), cache=cache)
    return cache


def seen_in(fast, cache):
    """All that a caller can see: the counts, what follows, and what follows a deep crop."""
    seen = [cache.lengths, cache.get_seq_length(), cache.nbytes]
    for removed in (0, 4, min(cache.lengths) * 3 // 4):
        fork = cache.fork()
        try:
            fork.crop(-removed)
        except InputError:
            seen.append("forgotten")
        else:
            seen.append(fast(random_ids(fork.batch_size, 1, seed=9), cache=fork).logits.tolist())
    return seen


def interrupted_at(call, stop):
    """Run `call` with a Ctrl-C at line number `stop` of those that it runs. Returns where each line was."""
    lines = []

    def trace(frame, event, _):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        # Python drops an exception from __del__.
        if function.endswith("__del__") or not (
            module.startswith(HANDLE_THE_CACHE) or function in ("Append.__call__", "Step.finish")
        ):
            return None
        if event == "line":
            lines.append((frame.f_code, frame.f_lineno))
            if len(lines) - 1 == stop:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return lines


CALLS = {
    "decode": lambda fast, cache: fast(random_ids(2, 1, 1), cache=cache),
    "prefill": lambda fast, cache: fast(
        ids := random_ids(2, 70, 1), torch.arange(70) >= torch.tensor([[0], [5]]), cache=cache, labels=ids
    ),
    "reorder": lambda fast, cache: cache.reorder_cache([1, 1]),
    "decode on shared pages": lambda fast, cache: fast(random_ids(2, 1, 1), cache=cache),
    "crop drafts": lambda fast, cache: cache._all_or_nothing(lambda: (cache.crop(-3), cache.lengths)),
    "crop": lambda fast, cache: cache.crop(-3),
    "reset": lambda fast, cache: cache.reset(),
}


@pytest.mark.parametrize(
    ("plan", "held", "call"),
    [
        ("dense", 16, "decode"),  # The store grows.
        ("ring", 64, "decode"),  # The ring goes round for the first time, in place.
        ("roomy ring", 100, "prefill"),
        ("dense", 10, "reorder"),
        ("fixed", 10, "decode on shared pages"),
        ("ring", 70, "crop drafts"),
        ("dense", 10, "crop"),
        ("dense", 10, "reset"),
    ],
)
def test_an_interrupt_at_any_line_leaves_the_cache(plan, held, call):
    fast = compiled(plan)
    before = filled(fast, held)
    if call == "decode on shared pages":
        before.reorder_cache([1, 1])
    elif call == "crop drafts":
        before.activate_past_recording()
        fast(random_ids(2, 5, 2), cache=before)
    expected = seen_in(fast, before)
    lines = interrupted_at(partial(CALLS[call], fast, before.fork()), None)
    lines = interrupted_at(partial(CALLS[call], fast, before.fork()), None)  # Without what runs only once.
    for stop in {line: index for index, line in enumerate(lines)}.values():
        cache = before.fork()
        with pytest.raises(KeyboardInterrupt):
            interrupted_at(partial(CALLS[call], fast, cache), stop)
        assert seen_in(fast, cache) == expected, lines[stop]


@settings(max_examples=20)
@given(
    st.sampled_from(list(PLANS)),
    st.sampled_from([0, 10, 63, 64, 100]),
    st.booleans(),
    st.lists(st.sampled_from([1, 1, 1, 5, 70, -1, -8, "reorder", "reset", "record"]), min_size=1, max_size=6),
)
def test_a_block_that_fails_is_undone(plan, held, is_recording, actions):
    fast = compiled(plan)
    cache = filled(fast, held)
    if is_recording:
        cache.activate_past_recording()
        fast(random_ids(2, 9, 8), cache=cache)
    expected = seen_in(fast, cache)

    def block():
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

    with pytest.raises((KeyboardInterrupt, InputError)):
        cache._all_or_nothing(block)
    assert seen_in(fast, cache) == expected


@pytest.mark.parametrize(("plan", "steps"), [("fixed", 20), ("ring", 1)])
def test_a_block_that_only_appends_copies_nothing(plan, steps):
    fast = compiled(plan)
    cache = filled(fast, 100)
    stores = list(cache._state.stores)

    def block():
        for _ in range(steps):
            fast(random_ids(2, 1), cache=cache)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache._all_or_nothing(block)
    assert cache.lengths == (100, 100) and cache._state.stores[0] is stores[0]
