"""Drafts change no answer, and are made where they pay."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import attnrewrite
from attnrewrite import Engine, InputError, Request
from attnrewrite.engine.batcher import Batcher
from attnrewrite.engine.drafting import Drafter
from attnrewrite.engine.jobs import Job
from tests.helpers import all_at_once, assert_close
from tests.test_engine import TOKENIZER, compiled
from tests.tiny_hybrids import tiny_hybrid

pytestmark = pytest.mark.usefixtures("capture_each_model_once")

CPU = torch.device("cpu")
A, B = TOKENIZER.encode("ab")
PROMPT = random.Random(0).choices([A, B], k=50)
TWO_LETTERS = {"logit_bias": {A: 14, B: 14}, "max_tokens": 40}
"""Every three of them have come before, and a guess is right about as often as it is wrong."""
SAMPLED = TWO_LETTERS | {"temperature": 1.5, "seed": 1}
OPTIONS = [
    TWO_LETTERS,
    SAMPLED | {"logprobs": 2, "prompt_logprobs": True},
    SAMPLED | {"top_k": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.5},
    SAMPLED | {"stop": ["bbab", "aaaaa"]},
    SAMPLED | {"logit_bias": {A: 14, B: 14, 5: 11}, "stop_tokens": [5]},
    SAMPLED | {"schema": {"type": "string", "pattern": "^(aab|ab)+$", "maxLength": 20}},
]


@contextmanager
def counting():
    """For each run of drafts, how many ran and how many were accepted."""
    step, runs = Batcher.step, []

    def counted(*given):
        results = step(*given)
        for job, first, logits in results:
            if (ran := first + len(logits) - len(job.tokens)) > 0:
                runs.append((job, len(job.tokens), job.drafts[:ran]))
        return results

    counts = []
    with mock.patch.object(Batcher, "step", counted):
        yield counts
    for job, start, drafts in runs:
        right = [job.tokens[start : start + n] == drafts[:n] for n in range(1, len(drafts) + 1)]
        counts.append((len(drafts), sum(right)))


@pytest.mark.parametrize("kind", ["dense", "sinks", "hybrid"])
def test_drafts_change_no_answer(kind):
    fast = attnrewrite.compile(tiny_hybrid("lfm2", vocab_size=259)) if kind == "hybrid" else compiled(kind)

    def answers(drafts):
        with counting() as counts, Engine(fast, TOKENIZER, "2MiB", drafts=drafts) as engine:
            requests = [Request(PROMPT, **options) for options in OPTIONS]
            return list(engine.generate(all_at_once(engine, requests))), counts

    (plain, none), (drafted, counts) = answers(0), answers(3)
    assert not none and {(3, 0), (3, 1), (3, 2), (3, 3)} <= set(counts) and max(counts)[0] == 3
    assert [each.finish_reason for each in plain] == ["length"] * 3 + ["stop"] * 3
    for one, other in zip(plain, drafted, strict=True):
        assert (one.tokens, one.text, one.finish_reason) == (other.tokens, other.text, other.finish_reason)
        assert_close(*(torch.tensor([x.top for x in each.prompt_logprobs + each.logprobs]) for each in (one, other)))


def test_by_default_an_answer_that_repeats_takes_few_steps():
    with counting() as counts, Engine(compiled(), TOKENIZER, "2MiB") as engine:
        [said] = engine.generate([Request("Hi", max_tokens=100, logit_bias={A: 100})])
    assert said.text == "a" * 100 and sum(accepted for _, accepted in counts) > 80
    with pytest.raises(InputError, match="drafts"):
        Engine(compiled(), TOKENIZER, drafts=-1)


def test_drafts_change_no_piece():
    """The server puts a piece's reasoning, text and calls in a fixed order, which is right only within a token."""

    def pieces(drafts):
        with Engine(compiled(), TOKENIZER, "2MiB", drafts=drafts) as engine:
            return list(engine.stream(Request(PROMPT, **SAMPLED, stop="bbbbbba")))

    assert pieces(3) == pieces(0)


def steps_and_drafts(prompt, answer, running=1, most=None):
    """What it takes to say the answer, with no model."""
    drafter, job = Drafter(most, CPU), Job([*prompt, answer[0]], len(prompt) + len(answer))
    whole, steps, drafts = prompt + answer, 0, 0
    while len(job.tokens) < len(whole):
        drafter.draft([job], running)
        assert len(job.tokens) + len(job.drafts) < len(whole)
        steps, drafts = steps + 1, drafts + len(job.drafts)
        for draft in [*job.drafts, None]:
            job.tokens.append(whole[len(job.tokens)])
            if job.tokens[-1] != draft:
                break
    return steps, drafts


def test_the_default_drafts_only_while_that_pays():
    chance = random.Random(0)
    passage, letters = chance.choices(range(50_000), k=300_000), chance.choices(range(4), k=600)
    copied = passage[-9000:-8700]
    assert steps_and_drafts(passage, copied)[0] < 30
    assert steps_and_drafts(passage, copied, running=16) == (299, 0)
    assert steps_and_drafts(passage, copied, running=16, most=4)[0] < 70
    # Nearly every token has a guess, and three in four are wrong.
    assert (
        steps_and_drafts(letters[:300], letters[300:])[1] < 60 < 600 < steps_and_drafts(letters, letters, most=4)[1] * 2
    )


@pytest.mark.parametrize("prompt", [[7], [7, 7], [7, 7, 7]])
def test_a_prompt_shorter_than_a_match(prompt):
    assert steps_and_drafts(prompt, [7] * 20, most=30)[0] <= 3
