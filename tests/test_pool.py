"""The batcher: many jobs in one pool give what each gives alone, and the pool stays whole."""

import os
import re
from functools import cache
from itertools import pairwise

import pytest
import torch

import attnrewrite
from attnrewrite.cache.allocator import Ring
from attnrewrite.engine import batcher as batcher_module
from attnrewrite.engine.batcher import Batcher, Job, StepFailed
from attnrewrite.engine.page_budget import PageBudget
from attnrewrite.ir.specs import FULL, PAGE
from attnrewrite.model import parts_of
from tests.batching import Caller, bytes_for, random_load, tokens
from tests.helpers import DEVICE, shared_model
from tests.hpu.standin import running
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import VOCAB, tiny_model

CHUNK = 100
SPANS = {"size": [[8, 16, 70, "full"], [130, 130, 3, 9]], "sinks": 2}
PLANS = {
    "dense": ("llama", {}),
    "sinks": ("llama", {"window": {"size": 100, "sinks": 4}}),
    "spans": ("llama", {"window": SPANS}),
    "fp8": ("llama", {"window": SPANS, "fp8": {}}),
    "sliding layers": ("gemma2", {}),
}
every_plan = pytest.mark.parametrize("name", PLANS)
pytestmark = pytest.mark.usefixtures("capture_each_model_once")


@cache
def compiled(name, backend="torch"):
    family, plan = PLANS[name]
    model = tiny_model(family).to(DEVICE) if backend == "triton" and DEVICE.type != "cpu" else shared_model(family)
    return attnrewrite.compile(model, plan | {"backend": backend, "buckets": {"chunk": CHUNK}})


def tight(name, length, most_running=64, backend="torch"):
    fast = compiled(name, backend)
    return Caller(fast, bytes_for(fast, length), most_running)


@every_plan
@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTNREWRITE_SWEEP", 1))))
def test_any_load_equals_each_job_alone_and_leaves_the_pool_whole(name, seed):
    fast = compiled(name)
    caller = Caller(fast, bytes_for(fast, 400) * (3 if name == "sinks" else 2) // (1 + (name == "dense")), 6)
    random_load(caller, seed, jobs=20, longest=400)
    caller.check_logits()
    assert caller.batcher.stats().preemptions and sum(job.cached > 0 for job in caller.scripts) >= 2
    assert any(len(set(work.counts)) > 1 for work in caller.works)
    assert name == "dense" or any(any(work.copies) for work in caller.works)


DRAFTING = {
    "dense": {},
    "a ring with no slot to spare": {"window": {"size": 60, "sinks": 4}, "fp8": {}},
    "a ring that ends inside a page": {"window": {"size": 96, "sinks": 4}, "buckets": {"max_length": 100}},
    "spans": {"window": SPANS},
    "exact tokens": {"kv": {"format": "int8", "exact": 60}},
    "hybrid": {"window": {"size": 124, "sinks": 4}},
}


@pytest.mark.parametrize("name", DRAFTING)
def test_drafts_that_are_accepted_or_not_leave_each_job_as_it_is_alone(name):
    model = tiny_hybrid("bamba", num_hidden_layers=2) if name == "hybrid" else shared_model("llama")
    fast = attnrewrite.compile(model, DRAFTING[name])
    caller = Caller(fast, 2 * bytes_for(fast, 300), most_running=4, drafts=0)
    random_load(caller, seed=1, jobs=10, longest=300)
    caller.check_logits()
    assert any(len(work.drafting) > 1 for work in caller.works) and any(job.cached for job in caller.scripts)


@pytest.mark.parametrize("name", ["dense", "sinks"])
def test_accepted_drafts_become_a_prefix_and_rejected_ones_do_not(name):
    caller, prompt, answer = Caller(compiled(name)), tokens(150), tokens(100, 1)
    job = caller.add(prompt, answer)
    while job in caller.live:
        caller.step()
        job.drafts = [*answer, *[9] * 20][len(job.tokens) - len(prompt) :][:12]
    assert len(caller.works) < 15 and caller.run(prompt + answer + [9] * 20).cached == 192
    job = caller.add(tokens(250, 2), [3] * 20)
    job.drafts = [9] * 12
    while len(job.tokens) < 254:
        caller.step()
    caller.remove(job)
    assert caller.run(job.tokens[:253] + [9] * 20).cached == caller.run(job.tokens + [9] * 20).cached == 192
    caller.check_logits()


def test_a_draft_that_overflows_or_is_no_token_harms_nothing():
    model = tiny_model("llama")
    model.model.embed_tokens.weight[2] = torch.nan
    caller = Caller(attnrewrite.compile(model, {"window": {"size": 60, "sinks": 4}}))
    for drafts in ([5, 2], [5, VOCAB], [-1]):
        caller.add(tokens(70), tokens(6, 1)).drafts = drafts
        caller.finish()
    assert any(2 in work.tokens for work in caller.works)
    caller.check_logits()


@every_plan
@pytest.mark.parametrize("length", [100, 256, 300])
def test_a_second_turn_reuses_the_first(name, length):
    """ggml-org/llama.cpp#21831"""
    caller, prompt, answer = Caller(compiled(name)), tokens(length), tokens(35, 1)
    first = caller.add(prompt, answer)
    caller.step()
    while_running = caller.add(prompt + tokens(9, 2))
    caller.finish()
    other_answer, same_answer = caller.run(prompt + tokens(70, 3)), caller.run(prompt + answer + tokens(9, 4))
    assert first.cached == 0 and min(while_running.cached, other_answer.cached) >= length - PAGE
    assert same_answer.cached >= length + len(answer) - PAGE
    caller.check_logits()


@every_plan
def test_copies_of_a_prompt_compute_it_once(name):
    caller = Caller(compiled(name))
    jobs = [caller.add(tokens(320), tokens(3, seed)) for seed in range(4)]
    caller.finish()
    assert [job.cached for job in jobs] == [0, 256, 256, 256] and caller.computed == 320 + 3 * 64 + 4 * 2
    caller.check_logits()


@every_plan
@pytest.mark.parametrize("together", [False, True])
def test_a_common_beginning_is_computed_at_most_twice(name, together):
    caller, jobs = Caller(compiled(name)), []
    for seed in range(1, 5):
        jobs.append((caller.add if together else caller.run)(tokens(200) + tokens(140, seed)))
    caller.finish()
    assert [job.cached for job in jobs[1 if name == "dense" else 2 :]] == [192] * (3 if name == "dense" else 2)
    caller.check_logits()


@pytest.mark.parametrize("name", ["dense", "sinks"])
def test_salts_share_nothing(name):
    caller, salts = Caller(compiled(name)), ["", "a", "b", "\ud800"]
    jobs = [caller.add(tokens(200), salt=salt) for salt in salts]
    caller.finish()
    assert not any(job.cached for job in jobs) and caller.computed == 800
    assert all(caller.run(tokens(200), salt=salt).cached == 192 for salt in salts)


def test_equal_pages_after_different_ones_are_not_shared():
    caller = Caller(compiled("dense"))
    caller.run(tokens(64, 1) + tokens(70))
    caller.run(tokens(64, 2) + tokens(1))
    assert caller.run(tokens(64, 2) + tokens(70)).cached == 64
    caller.check_logits()


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    caller = tight("dense", 6 * PAGE)
    for seed in (1, 2, 1):
        caller.run(tokens(130, seed))
    caller.run(tokens(130, 3))
    assert caller.run(tokens(130, 1)).cached == 128 and caller.run(tokens(130, 2)).cached == 64


@pytest.mark.parametrize("name", ["dense", "spans"])
def test_aborts_in_every_state_free_everything(name):
    """InternLM/lmdeploy#1788"""
    caller = tight(name, 400, most_running=2)
    for turn in range(60):
        jobs = [caller.add(tokens(length, turn % 7), tokens(9)) for length in (3, 130, 20, 9, 70)]
        for _ in range(turn % 3):
            caller.step()
        for job in jobs:
            caller.remove(job)
            caller.batcher.remove(job)
        assert caller.batcher.stats()[:3] == (0, 0, 0)
    caller.logits = {}
    caller.run(tokens(caller.batcher.most_tokens - 3), tokens(3))
    caller.check_logits()


@pytest.mark.parametrize("name", ["dense", "spans"])
def test_a_job_larger_than_the_pool_is_refused_with_the_least_budget_for_it(name):
    """vllm-project/vllm#39734"""
    parts, job = parts_of(compiled(name)), Job(tokens(10), most_tokens=1000)
    batcher = tight(name, 200).batcher
    with pytest.raises(attnrewrite.ContextOverflow, match="and not of 1,000") as error:
        batcher.add(job)
    assert batcher.idle
    least = int(re.search(r"at least ([\d,]+) bytes", str(error.value))[1].replace(",", ""))
    Batcher(parts, least).check(job)
    with pytest.raises(attnrewrite.ContextOverflow):
        Batcher(parts, least - 1).check(job)
    with pytest.raises(attnrewrite.InputError, match=f"at least {bytes_for(compiled(name), 1):,} bytes"):
        Batcher(parts, 1000)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job([], 5), "empty"),
        (Job([3, VOCAB], 5), "outside"),
        (Job([-1], 5), "outside"),
        (Job([3, 3], 1), "most_tokens"),
    ],
)
def test_a_bad_job_is_refused(job, message):
    with pytest.raises(attnrewrite.InputError, match=message):
        Caller(compiled("dense")).batcher.add(job)


def test_the_models_own_limits_hold():
    fast = attnrewrite.compile(shared_model("llama"), {"buckets": {"max_length": 100}, "window": SPANS})
    caller = Caller(fast)
    with pytest.raises(attnrewrite.ContextOverflow, match=r"buckets\.max_length"):
        caller.add(tokens(100))
    assert caller.run(tokens(90), tokens(10)).cached == 0 and caller.run(tokens(99)).cached == 64
    caller.check_logits()


@pytest.mark.parametrize("appended", [[], [VOCAB], [5] * 9])
def test_a_bad_answer_fails_its_own_job_alone(appended):
    caller = Caller(compiled("dense"))
    good, bad = caller.add(tokens(9), tokens(4)), caller.add(tokens(9, 1), tokens(4))
    caller.step()
    bad.tokens[9:] = appended
    with pytest.raises(StepFailed) as failure:
        caller.step()
    assert failure.value.jobs == [bad]
    caller.live.remove(bad)
    caller.finish()
    assert len(caller.logits[good]) == 4
    caller.check_logits()


def test_a_step_that_fails_loses_only_its_jobs_and_keeps_nothing_of_its_own(monkeypatch):
    caller = Caller(compiled("spans"), most_running=1)
    lost, waiting = caller.add(tokens(300)), caller.add(tokens(300))
    caller.step()
    with monkeypatch.context() as patch, pytest.raises(StepFailed, match="ZeroDivisionError") as failure:
        patch.setattr(parts_of(caller.fast).runner, "step", lambda *_, **__: 1 / 0)
        caller.step()
    assert failure.value.jobs == [lost]
    caller.live.remove(lost)
    caller.finish()
    assert waiting.cached <= CHUNK
    caller.check_logits()


def test_new_weights_drop_every_prefix():
    model = tiny_model("llama")
    caller = Caller(fast := attnrewrite.compile(model, {"buckets": {"chunk": CHUNK}}))
    caller.run(tokens(70))
    caller.add(tokens(300, 1))
    caller.step()
    model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    parts_of(fast).check()
    caller.finish()
    caller.logits = {}
    assert caller.run(tokens(70)).cached == caller.run(tokens(300, 1)).cached == 0
    caller.check_logits()


def test_decodes_never_wait_for_a_prompt_and_a_step_stays_within_its_budget():
    caller = Caller(compiled("dense"))
    talkers = [caller.add(tokens(5, seed), tokens(20)) for seed in range(3)]
    caller.step()
    caller.add(tokens(300, 7))
    caller.add(tokens(300, 8))
    for steps in range(2, 9):
        caller.step()
        assert [len(caller.logits[job]) for job in talkers] == [steps] * 3
    assert [len(work.tokens) for work in caller.works[1:5]] == [CHUNK, 3] * 2
    assert max(len(work.tokens) for work in caller.works) == CHUNK


def test_a_large_job_is_not_overtaken_for_ever():
    caller = tight("dense", 4 * PAGE)
    caller.add(tokens(5), tokens(6))
    large = caller.add(tokens(250))
    for seed in range(24):
        caller.add(tokens(5, seed), tokens(6))
        caller.step()
    assert large not in caller.live


def test_a_scored_prompt_holds_few_logits_at_once(monkeypatch):
    monkeypatch.setattr(batcher_module, "_MOST_LOGITS", 30 * VOCAB)
    caller = Caller(compiled("sinks"))
    caller.run(tokens(200))
    jobs = [caller.add(tokens(200), (), scores_prompt=True) for _ in range(2)]
    caller.finish()
    assert [(job.cached, len(caller.logits[job])) for job in jobs] == [(0, 200)] * 2
    assert max(len(work.keep) for work in caller.works) == 30
    caller.check_logits()


def test_an_endless_stream_holds_a_fixed_amount():
    caller, held = Caller(compiled("sinks")), []
    assert caller.batcher.most_tokens >= FULL
    caller.executor.run = lambda work: (torch.zeros(len(work.keep), 1), {})
    caller.poison = lambda: None
    job = caller.add(tokens(10), tokens(5000))
    for _ in range(4):
        for _ in range(16 * PAGE):
            caller.step()
        progress, (group,) = caller.scheduler.running[job], caller.scheduler.groups
        passing = caller.scheduler.prefixes._passing
        held.append((caller.batcher.stats(), len(group.prefixes), len(progress.digests), len(passing)))
    assert len(set(held)) == 1


def test_a_job_that_is_short_takes_little_of_a_wide_ring():
    """A whole ring for each job would let only one of these run."""
    fast = attnrewrite.compile(shared_model("llama"), {"window": {"size": 500, "sinks": 4}})
    caller = Caller(fast, bytes_for(fast, 10_000))
    for seed in range(8):
        caller.add(tokens(20, seed), tokens(3))
    caller.step()
    assert caller.batcher.stats().running == 8


def test_jobs_that_grow_together_keep_their_pages_in_runs():
    caller = Caller(compiled("dense"), 2**24, most_running=4)
    for seed in range(3):
        caller.add(tokens(60, seed), tokens(80))
    caller.finish()
    tables = [table for work in caller.works for table in work.tables[0]]
    assert all(after == page + PAGE for table in tables for page, after in pairwise(table))


@pytest.mark.parametrize("budget", [2**22, 2**26, 2**31, 2**36])
def test_a_budget_is_kept_and_any_job_within_half_of_it_fits(budget):
    costs = [{Ring(): 2**14, Ring(4, 1088): 2**17}, {Ring(4, 64): 2**15, Ring(): 2**16}]
    pages = PageBudget(costs, FULL, 1024)
    counts = pages.divide(budget)
    assert budget - 2**18 < pages.nbytes(counts) <= budget
    too_long = pages.most_tokens(counts) + 1
    assert pages.nbytes([ring.pages(too_long) for ring in pages.rings]) > budget / 2


def test_warming_up_leaves_no_trace():
    caller = Caller(compiled("spans"))
    caller.run(tokens(200))
    caller.batcher.warm_up()
    job = caller.add(tokens(200), tokens(3))
    with pytest.raises(attnrewrite.InputError, match="overwrites"):
        caller.batcher.warm_up()
    caller.finish()
    assert job.cached == 0
    caller.check_logits()


def test_a_closed_batcher_says_so():
    batcher = Batcher(parts_of(compiled("dense")), 2**20)
    batcher.close()
    batcher.close()
    with pytest.raises(attnrewrite.Error, match="closed"):
        batcher.add(Job([3], 2))


def mixed_steps_with_reuse(caller):
    caller.add(tokens(70), tokens(4, 1))
    caller.add(tokens(3, 2), tokens(3))
    again = caller.add(tokens(70) + tokens(5, 3), tokens(2))
    caller.finish()
    assert again.cached == 64
    caller.add(tokens(70), tokens(5, 1)).drafts = tokens(5, 1)[1:3] * 2
    caller.finish()
    assert caller.works[-2].drafting
    caller.check_logits(alone=compiled("spans"))


@pytest.mark.gpu
def test_on_triton():
    mixed_steps_with_reuse(Caller(compiled("spans", "triton")))


def test_on_the_stand_in_for_gaudi():
    with running("GAUDI2"):
        mixed_steps_with_reuse(Caller(compiled("spans", "hpu")))
