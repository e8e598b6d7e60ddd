"""The engine's parts that need no model: the sampler, stop strings, and the bytes of tokens."""

import random

import numpy as np
import pytest
import torch

from attnrewrite import Error, InputError, Request
from attnrewrite.engine.device_sampling import Row, SampledRows, weights_of
from attnrewrite.engine.sampling import Sampler, noise_for
from attnrewrite.engine.transcript import Transcript
from attnrewrite.engine.vocabulary import Vocabulary
from attnrewrite.hf.text import Detokenizer
from attnrewrite.support.limits import check_bytes
from tests.helpers import byte_tokenizer
from tests.test_replies import space_mark_tokenizer

SAMPLERS = [
    Sampler(1.0),
    Sampler(0.4, top_k=5),
    Sampler(1.5, top_p=0.6),
    Sampler(0.8, top_p=0.999),
    Sampler(2.0, min_p=0.2),
    Sampler(1.3, top_k=40, top_p=0.8, min_p=0.01),
    Sampler(1.0, top_k=10**6, top_p=1e-4),
]


def scores_of(size, spread=3.0, seed=0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def chances(scores, sampler):
    """By a full sort in float64."""
    order = np.argsort(-scores)
    weights = np.exp((scores[order].astype(np.float64) - scores.max()) / sampler.temperature)
    weights[sampler.top_k or len(scores) :] = 0
    weights[np.cumsum(weights) - weights >= sampler.top_p * weights.sum()] = 0
    weights[weights < sampler.min_p] = 0
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
@pytest.mark.parametrize("spread", [0.1, 3.0, 12.0])
def test_the_chances_follow_the_formula(sampler, spread):
    scores = scores_of(5000, spread)
    weights = sampler.weights(scores).astype(np.float64)
    np.testing.assert_allclose(weights / weights.sum(), chances(scores, sampler), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("sampler", SAMPLERS[:3], ids=str)
def test_draws_come_as_often_as_their_chances(sampler):
    scores, generator, draws = scores_of(700), np.random.default_rng(0), 5000
    counts = np.bincount([sampler.choose(scores, generator) for _ in range(draws)], minlength=len(scores))
    expected = draws * chances(scores, sampler)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("spread", [0.1, 3.0, 12.0])
def test_the_chances_of_rows_together_follow_the_formula(spread):
    scores = scores_of((len(SAMPLERS), 5000), spread)
    weights = weights_of(torch.from_numpy(scores - scores.max(1, keepdims=True)), SAMPLERS).double()
    expected = np.stack(list(map(chances, scores, SAMPLERS)))
    np.testing.assert_allclose(weights / weights.sum(1, keepdim=True), expected, rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("size", [3, 512, 700])
def test_rows_together_draw_what_each_draws_alone(size):
    samplers = [Sampler(), *SAMPLERS] * 20
    scores, rows, expected = scores_of((len(samplers), size)), [], []
    scores[1, 0] = np.nan
    for seed, sampler in enumerate(samplers):
        rows.append(Row(sampler, None if sampler.is_greedy else noise_for(size, np.random.default_rng(seed))))
        expected.append(seed != 1 and sampler.choose(scores[seed], np.random.default_rng(seed)))
    first, spoilt, *others = SampledRows(torch.from_numpy(scores), rows).read()
    assert [choice.token for choice in (first, *others)] == [expected[0], *expected[2:]]
    assert np.isnan(spoilt.peak) and 0 <= spoilt.token < size


def test_rounding_in_the_logits_does_not_change_a_draw():
    scores = scores_of(50_000, spread=1.0)
    moved = scores + scores_of(50_000, spread=1e-4, seed=1)
    for seed in range(100):
        assert len({Sampler(1.0).choose(each, np.random.default_rng(seed)) for each in (scores, moved)}) == 1


def test_scores_at_the_ends_of_float32_are_sampled_without_a_warning():
    most = np.finfo(np.float32).max
    with np.errstate(all="raise"):
        scores = np.array([-most, most, -np.inf, 0], np.float32)
        assert Sampler(1e-4, top_p=0.5).choose(scores, np.random.default_rng(0)) == 1


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(("scores", "cause"), [([1, np.nan], "NaN"), ([np.inf, 1], "NaN"), ([-np.inf] * 2, "no token")])
def test_scores_that_give_no_choice_are_an_error(temperature, scores, cause):
    with pytest.raises(Error, match=cause):
        Sampler(temperature).choose(np.array(scores, np.float32), np.random.default_rng(0))


@pytest.mark.parametrize("make", [byte_tokenizer, space_mark_tokenizer])
def test_no_part_of_a_stop_string_gets_out_and_nothing_else_is_lost(make):
    tokenizer, chance = make(), random.Random(0)

    def spelled(tokens):
        return tokenizer.decode([*before, *tokens])[1:]

    before = tokenizer.encode("x", add_special_tokens=False)
    for _ in range(150):
        text, *stops = ("".join(chance.choices("aab é€", k=k)) for k in (20, chance.randint(1, 5), 4))
        tokens = tokenizer.encode("x" + text, add_special_tokens=False)[len(before) :]
        transcript, shown, released = Transcript(Detokenizer(tokenizer, before), stops), "", 0
        for count, token in enumerate(tokens, 1):
            transcript.add(token)
            if transcript.stopped:
                break
            part, its_tokens, _ = transcript.release()
            shown, released = shown + part, released + len(its_tokens)
            assert shown == spelled(tokens[:released])
            so_far = spelled(tokens[:count])
            if not any(so_far.endswith((stop[:n], "\ufffd")) for stop in stops for n in range(1, 6)):
                assert released == count
        prefixes = [spelled(tokens[:count]) for count in range(len(tokens) + 1)]
        said = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), text)
        end = min((said.find(stop) for stop in stops if stop in said), default=None)
        assert (shown + transcript.close().text, transcript.stopped) == (said[:end], end is not None)


@pytest.mark.parametrize("make", [byte_tokenizer, space_mark_tokenizer])
def test_the_bytes_of_tokens_join_up_to_their_text(make):
    tokenizer = make()
    tokenizer.add_tokens(["<è>"])
    vocabulary, text = Vocabulary(tokenizer), "a  bé€ a\n<è><end>"
    joined = b"".join(map(vocabulary.token_bytes, vocabulary.encode(text)))
    assert joined == (b" " if make is space_mark_tokenizer else b"") + text.encode()
    assert vocabulary.token_bytes(len(tokenizer) + 5) == b""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("prompt", value) for value in ("", [], [1.5], [True], [[1]], b"ab", None, [{"role": "user"}])),
        *(("temperature", value) for value in (-1, float("nan"), float("inf"), "1", True, 10**5000)),
        *(("max_tokens", value) for value in (0, -1, 1.5, 2**24 + 1)),
        *(("stop", value) for value in ("", [1], ["a"] * 65, "a" * 1025, None)),
        *(("logit_bias", value) for value in ({"1": 1}, {-1: 1}, {1: 101}, {1: float("nan")}, [1])),
        *(("schema", value) for value in ("{}", {"const": object()}, {"const": "a" * 2**17})),
        *{"top_p": 1.1, "min_p": -1, "top_k": -1, "repetition_penalty": 0, "presence_penalty": 3}.items(),
        *{"frequency_penalty": None, "seed": 2**64, "logprobs": 101, "ignore_eos": "no", "cache_salt": 1}.items(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_value_is_named_at_once(name, value):
    with pytest.raises(InputError, match=name):
        Request(**{"prompt": "Hi", name: value})


def test_sizes_in_bytes():
    sizes = {7: 7, "7": 7, "2GiB": 2**31, "1.5 gb": 1_500_000_000, "64Ki": 2**16, "3M": 3_000_000}
    assert {size: check_bytes("size", size) for size in sizes} == sizes
    for size in ("", "GiB", "-1", "2 GiBs", "0.1", "1e9", 1.5, "9999TiB"):
        with pytest.raises(InputError, match=r"size is .* such as 512MiB"):
            check_bytes("size", size)
