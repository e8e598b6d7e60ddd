"""On a card the engine samples all rows at once, and queues a step before it has read the last one's tokens.

Here the CPU is made to do the same, and must give the answers that it gives a row at a time.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnrewrite
from attnrewrite import Engine, Error, Request
from attnrewrite.engine.batcher import Batcher
from tests.helpers import all_at_once, assert_close
from tests.test_engine import PROMPTS, TOKENIZER, compiled
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("capture_each_model_once")

KINDS = [
    {},
    {"temperature": 0.9, "top_p": 0.8, "logprobs": 2},
    {"temperature": 1.2, "top_k": 7, "repetition_penalty": 1.5, "stop_tokens": range(40, 60)},
    {"temperature": 0.7, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {70: 4.0}},
    {"temperature": 1.0, "schema": {"type": "array", "items": {"type": "integer"}, "minItems": 4}},
    {"max_tokens": 1, "logprobs": 0},
    {"temperature": 0.3, "logit_bias": {80: 8.0, 81: 8.0}},
    {"repetition_penalty": 0.5, "prompt_logprobs": True},
]
REQUESTS = [
    Request(prompt, **{"max_tokens": 30 + 7 * seed, "seed": seed} | kind)
    for seed, (prompt, kind) in enumerate(zip(PROMPTS, KINDS, strict=True))
]


def answers(fast, requests, on_device, cache_bytes="2MiB", **options):
    """With the share of the steps that ran ahead, and the last stats."""
    with (
        mock.patch("attnrewrite.engine.device_sampling.samples_on", lambda _: on_device),
        mock.patch.object(Batcher, "step", autospec=True, side_effect=Batcher.step) as step,
        Engine(fast, TOKENIZER, cache_bytes, **options) as engine,
    ):
        found = list(engine.try_generate(all_at_once(engine, requests)))
        # The next turns begin with what the first ones have left in the pool.
        turns = ((x, y) for x, y in zip(requests, found, strict=True) if not isinstance(y, Error))
        longer = [replace(x, prompt=[*x.prompt, *y.tokens], max_tokens=3) for x, y in turns]
        found += engine.try_generate(all_at_once(engine, longer))
        return found, sum(call.args[1] is not None for call in step.call_args_list) / step.call_count, engine.stats()


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.tokens, ours.text, ours.finish_reason) == (theirs.tokens, theirs.text, theirs.finish_reason)
        for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert_close(*(torch.tensor([(x.token, x.logprob), *x.top]) for x in (a, b)))


@pytest.mark.parametrize(
    ("plan", "drafts", "size"), [("dense", 0, "200KiB"), ("sinks", 0, "2MiB"), ("dense", 4, "2MiB")]
)
def test_the_answers_are_the_same_with_preemption_and_with_drafts(plan, drafts, size):
    got, ahead, stats = answers(compiled(plan), REQUESTS, True, size, drafts=drafts)
    assert_same(got, answers(compiled(plan), REQUESTS, False, drafts=0)[0])
    assert ahead > (0 if drafts else 0.8) and not stats.bytes_used
    assert bool(stats.preemptions) == (size == "200KiB")


def test_a_token_that_ran_in_vain_leaves_no_trace_in_a_state():
    fast = attnrewrite.compile(tiny_hybrid("mamba", vocab_size=259))
    requests = [Request(PROMPTS[3], max_tokens=count, ignore_eos=True) for count in (33, 34, 40)]
    got, ahead, _ = answers(fast, requests, True, drafts=0)
    assert_same(got, answers(fast, requests, False, drafts=0)[0])
    assert ahead > 0.8 and got[-1].cached_tokens


def test_a_request_with_no_valid_choice_fails_alone():
    model = tiny_model("llama", vocab_size=259, tie_word_embeddings=False, num_hidden_layers=1)
    fast, requests = attnrewrite.compile(model), [replace(REQUESTS[1], logit_bias={258: 100}), REQUESTS[3]]
    expected = answers(fast, requests[1:], False)[0][0]
    model.model.embed_tokens.weight[258] = torch.nan
    failed, other, _ = answers(fast, requests, True, drafts=0)[0]
    assert isinstance(failed, Error) and "NaN" in str(failed) and other.tokens == expected.tokens


def test_a_processor_that_needs_the_host_gets_it(monkeypatch):
    monkeypatch.setattr(compiled().generation_config, "no_repeat_ngram_size", 2)
    got, ahead, _ = answers(compiled(), REQUESTS[:2], True)
    assert_same(got, answers(compiled(), REQUESTS[:2], False)[0])
    assert not ahead
