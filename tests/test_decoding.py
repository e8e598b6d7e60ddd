"""`generate` and `stream` at their edges: failures, the last slot, masks, limits and ambient state."""

from functools import cache as memoized
from functools import partial

import pytest
import torch

import attnrewrite
from attnrewrite import ContextOverflow, InputError
from tests.helpers import byte_tokenizer, random_ids, shared_model
from tests.test_rollback import compiled, filled, interrupted_at, seen_in
from tests.tiny_models import VOCAB, tiny_model

ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 259}
ENDLESS = {"eos_token_id": None}


def failing_at(step):
    steps = iter(range(step))
    return [lambda _, scores: scores if next(steps, None) is not None else 1 / 0]


def own_lines(lines):
    """The last run of each line outside `forward`, which has a test of its own."""
    ours = ("generation/generator.py", "generation/decoding.py", "generation/drafts.py", "attnrewrite/model.py")
    return {line: index for index, line in enumerate(lines) if line[0].co_filename.endswith(ours)}.values()


# Failures.


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}])
@pytest.mark.parametrize("plan", ["dense", "ring"])
def test_a_generate_that_raises_leaves_its_cache(plan, options):
    fast = compiled(plan)
    cache = filled(fast, 62)
    expected = seen_in(fast, cache)
    with pytest.raises(ZeroDivisionError):
        fast.generate(random_ids(2, 64), cache=cache, max_new_tokens=9, logits_processor=failing_at(5), **options)
    assert seen_in(fast, cache) == expected


def test_an_interrupt_at_any_line_of_generate_leaves_its_cache():
    fast, ids = compiled("ring"), random_ids(1, 32).repeat(1, 2)

    def generate(cache):
        fast.generate(ids, cache=cache, max_new_tokens=3, prompt_lookup_num_tokens=2, **ENDLESS)

    generate(fast.new_cache())  # Without what runs only once.
    lines = interrupted_at(partial(generate, fast.new_cache()), None)
    for stop in own_lines(lines):
        cache = fast.new_cache()
        state = cache._state
        with pytest.raises(KeyboardInterrupt):
            interrupted_at(partial(generate, cache), stop)
        assert cache._state == state, lines[stop]


@pytest.mark.parametrize("given", [0, 2])
def test_an_interrupt_at_any_line_of_a_stream_undoes_that_step(given):
    fast = compiled("ring")
    start = filled(fast, 70)

    def started():
        cache = start.fork()
        stream = fast.stream(random_ids(2, 5), cache=cache, eos_token_id=2, repetition_penalty=1.2)
        for _ in range(given):
            next(stream)
        return cache, stream

    cache, stream = started()
    expected = seen_in(fast, cache)
    lines = interrupted_at(partial(next, stream), None)
    for stop in own_lines(lines):
        cache, stream = started()
        with pytest.raises(KeyboardInterrupt):
            interrupted_at(partial(next, stream), stop)
        assert seen_in(fast, cache) == expected, lines[stop]


def test_a_stream_that_fails_or_is_abandoned_keeps_all_but_its_last_token():
    fast, ids = compiled("ring"), random_ids(2, 70)
    failed, abandoned, plain = (fast.new_cache(2) for _ in range(3))
    with pytest.raises(ZeroDivisionError):
        list(fast.stream(ids, cache=failed, logits_processor=failing_at(2)))
    stream = fast.stream(ids, cache=abandoned)
    first, _ = next(stream), next(stream)
    stream.close()
    fast(ids, cache=plain)
    fast(first[:, None], cache=plain)
    assert seen_in(fast, failed) == seen_in(fast, abandoned) == seen_in(fast, plain)


def test_a_mask_must_agree_with_what_is_cached():
    model, fast, ids = shared_model("llama", num_hidden_layers=1), compiled("dense"), random_ids(2, 19)
    mask = torch.ones_like(ids)
    mask[1, 3:6] = 0
    fast(ids[:, :14], mask[:, :14], cache=(cache := fast.new_cache(2)))
    for other, fault in ((mask.index_fill(1, torch.tensor([9]), 0), "hides"), (torch.ones_like(mask), "shows")):
        with pytest.raises(InputError, match=fault):
            fast.generate(ids, attention_mask=other, cache=cache, max_new_tokens=6)
    options = {"attention_mask": mask, "max_new_tokens": 6}
    assert torch.equal(fast.generate(ids, cache=cache, **options), model.generate(ids, **options))


# Drafts.


@memoized
def eager_drafter(family, **sizes):
    drafter = tiny_model(family, **ONE_LAYER | sizes)
    drafter.generation_config.assistant_confidence_threshold = 0
    return drafter


@pytest.mark.parametrize(
    ("family", "sizes", "plan"),
    [
        ("llama", {}, {"window": {"size": 100, "sinks": 4}, "buckets": {"lengths": [32, 64]}}),
        ("llama", {}, {"window": {"size": 12, "sinks": 4}, "buckets": {"max_length": 16}}),
        ("gpt2", {"n_positions": 64}, {}),
    ],
)
def test_what_fits_when_decoded_greedily_fits_with_drafts(family, sizes, plan):
    model, tokenizer = eager_drafter(family, **sizes), byte_tokenizer()
    fast = attnrewrite.compile(model, plan)
    ids = random_ids(1, 29).repeat(1, 2)
    padded = {"attention_mask": (torch.arange(58) >= 3).long()[None]}
    greedy = fast.generate(ids, max_new_tokens=10, **padded, **ENDLESS)  # The last token is never fed.
    said = greedy[0, 58:].tolist()
    stop = [text for text in map(tokenizer.decode, said) if text.isascii()][-1]
    for ending in (
        {"max_new_tokens": 10, **ENDLESS},
        {"max_new_tokens": 200, "eos_token_id": said[-1]},
        {"max_new_tokens": 200, "stop_strings": [stop], "tokenizer": tokenizer, **ENDLESS},
    ):
        expected = fast.generate(ids, **padded, **ending)
        for drafts in ({"prompt_lookup_num_tokens": 10}, {"assistant_model": model}, {"assistant_model": fast}):
            assert torch.equal(fast.generate(ids, **padded, **ending, **drafts), expected)


def test_a_compiled_assistant_drafts_what_it_has_room_for():
    model, ids = eager_drafter("llama", vocab_size=VOCAB), random_ids(1, 20)
    small = attnrewrite.compile(model, {"buckets": {"max_length": 32}})
    expected = model.generate(ids, max_new_tokens=30, **ENDLESS)
    helped = compiled("dense").generate(ids, max_new_tokens=30, assistant_model=small, **ENDLESS)
    assert torch.equal(helped, expected)
    early = {"max_new_tokens": 30, "eos_token_id": int(expected[0, 25])}
    assert torch.equal(model.generate(ids, assistant_model=small, **early), model.generate(ids, **early))
    with pytest.raises(ContextOverflow, match="33 tokens are needed"):
        small.generate(ids, max_new_tokens=30, assistant_model=model, **ENDLESS)


# Settings.


@pytest.mark.parametrize("length", [9, 1024, 1030])
def test_a_stream_counts_its_tokens_past_those_that_it_remembers(length):
    fast, ids = compiled("ring"), random_ids(1, length)
    options = {"sequence_bias": [[[7], 100.0]], "begin_suppress_tokens": [7], "max_new_tokens": 3}
    first, *rest = map(int, fast.stream(ids, **options))
    assert first != 7 and rest == [7, 7]


def test_padding_earns_no_penalty_in_a_stream():
    model, fast, ids = shared_model("llama", num_hidden_layers=1), compiled("dense"), random_ids(1, 6)
    options = {"max_new_tokens": 5, "repetition_penalty": 5.0}
    alone = model.generate(ids, **options, **ENDLESS)[0, 6:]
    padded = torch.cat([alone[None, :1].expand(1, 3), ids], 1)
    assert torch.equal(torch.cat(list(fast.stream(padded, (torch.arange(9) >= 3)[None], **options))), alone)


@pytest.mark.parametrize("value", [2**29 + 1, 10**5000, float("inf"), float("nan"), "many"], ids=range(5))
def test_counts_past_their_limits_are_refused(value):
    fast, ids = compiled("dense"), random_ids(1, 4)
    names = "max_new_tokens min_new_tokens max_length min_length num_beams num_return_sequences top_k"
    for name in [*names.split(), "no_repeat_ngram_size", "prompt_lookup_num_tokens", "max_matching_ngram_size"]:
        for call in (fast.generate, fast.stream):
            with pytest.raises(InputError, match=f"{name} is .* to [0-9]"):
                call(ids, **{name: value})


def test_counts_that_are_too_large_together_are_refused():
    fast, ids = compiled("dense"), random_ids(2, 4)
    with pytest.raises(InputError, match="number of rows"):
        fast.generate(ids, do_sample=True, num_return_sequences=2**16, max_new_tokens=1)
    with pytest.raises(InputError, match="beam search sets aside"):
        fast.generate(ids, num_beams=1000, max_new_tokens=2**24)
    with pytest.raises(InputError, match="max_new_tokens is -1"):
        fast.stream(ids, max_new_tokens=-1)
    assert [len(list(fast.stream(ids, max_new_tokens=count))) for count in (0, 2.0, torch.tensor(3))] == [0, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_autocast_and_the_default_dtype_change_no_token(dtype):
    fast, ids = compiled("ring"), random_ids(1, 35).repeat(1, 2)

    def tokens():
        torch.manual_seed(0)
        options = {"max_new_tokens": 8, "repetition_penalty": 1.3}
        ways = ({"do_sample": True}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3})
        generated = [fast.generate(ids, **options, **way).tolist() for way in ways]
        return generated, list(map(int, fast.stream(ids, do_sample=True, **options)))

    expected = tokens()
    torch.set_default_dtype(dtype)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert tokens() == expected
    finally:
        torch.set_default_dtype(torch.float32)
