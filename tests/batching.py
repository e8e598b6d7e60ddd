"""A caller of the batcher that checks every logit, and the pool after every step."""

import math
import random
from collections import Counter

import torch

from attnrewrite.cache.allocator import STATES
from attnrewrite.engine.batcher import Batcher, Job
from attnrewrite.hf.text import shared_start
from attnrewrite.ir.specs import PAGE
from attnrewrite.model import parts_of
from tests.helpers import assert_close, mean_kl
from tests.tiny_models import VOCAB


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB), k=count)


def guesses(rng, coming):
    drafts = [*coming, 7, 7][: rng.choice([0, 1, 3, 8, 8, 70])]
    return [token + 1 if rng.random() < 0.1 else token for token in drafts]


def bytes_for(fast, length):
    """The least budget that holds one job of this length."""
    return Batcher(parts_of(fast), 2**24)._page_budget.least_budget(length)


def check_books(scheduler):
    """Each page is free, idle or in use, and only one of these."""
    for place, group in enumerate(scheduler.groups):
        used = Counter(page for progress in scheduler.running.values() for page in progress.tables[place])
        held = {page for pages in group.prefixes.values() for page in pages}
        assert dict(group.users) == dict(used) and set(group.idle) == held - set(used)
        assert sorted([*group.free, *group.idle, *used]) == list(
            range(0, group.count * group.ring.page_size, group.ring.page_size)
        )


class Caller:
    """Appends tokens that were chosen in advance, so that rounding cannot send two runs different ways."""

    def __init__(self, fast, cache_bytes=2**21, most_running=64, batcher=None, drafts=None):
        """`drafts` seeds the choice of drafts, which go wrong at random places."""
        self.fast, self.rng = fast, None if drafts is None else random.Random(drafts)
        self.batcher = batcher or Batcher(parts_of(fast), cache_bytes, most_running)
        self.scheduler, self.executor = self.batcher._scheduler, self.batcher._executor
        self.pool = self.executor.pool
        self.scripts, self.logits, self.live, self.works = {}, {}, [], []
        run = self.executor.run
        self.executor.run = lambda work: self.works.append(work) or run(work)

    @property
    def computed(self):
        return sum(len(work.tokens) for work in self.works)

    def add(self, prompt, answer=(5,), **options):
        job = Job(list(prompt), len(prompt) + len(answer), **options)
        self.batcher.add(job)
        self.scripts[job], self.logits[job] = ([*prompt, *answer], 0 if job.scores_prompt else len(prompt) - 1), []
        self.live.append(job)
        return job

    def remove(self, job):
        self.batcher.remove(job)
        self.live.remove(job)

    def step(self):
        self.poison()
        for job, first, logits in self.batcher.step():
            script, wanted = self.scripts[job]
            assert first == wanted + len(self.logits[job]), "each position must come once, and in order"
            known, ran = len(job.tokens), first + len(logits) - len(job.tokens)
            accepted = shared_start(job.drafts[: max(ran, 0)], script[known:])
            if self.rng and self.rng.random() < 0.1:
                accepted //= 2  # The caller's own token then equals a draft.
            self.logits[job] += logits[: known + accepted - first].float().cpu()
            if ran >= 0:
                job.tokens += script[known : known + accepted + 1]
                if self.rng:
                    job.drafts = guesses(self.rng, script[len(job.tokens) :])
                if len(job.tokens) == len(script):
                    self.remove(job)
        check_books(self.scheduler)

    def finish(self, most_steps=2000):
        for _ in range(most_steps):
            if not self.live:
                break
            self.step()
        assert not self.live and self.batcher.idle and self.batcher.stats().bytes_used == 0

    def run(self, prompt, answer=(5,), **options):
        job = self.add(prompt, answer, **options)
        self.finish()
        return job

    def poison(self):
        """All bits set is NaN in every dtype."""
        for group in self.scheduler.groups:
            for tensor in self.pool.tensors_of(group.ring):
                pages = tensor.view(torch.uint8)
                pages = pages if group.ring == STATES else pages.unflatten(2, (-1, PAGE)).movedim(2, 0)
                pages[[page // group.ring.page_size for page in group.free]] = 255

    def check_logits(self, alone=None):
        """Against each job alone, through the library."""
        assert any(self.logits.values())
        for job, rows in self.logits.items():
            if rows:
                script, first = self.scripts[job]
                expected = (alone or self.fast)(torch.tensor([script[: first + len(rows)]])).logits[0, first:]
                got = torch.stack(rows)
                if self.fast.plan.fp8 or self.fast.plan.kv:
                    # One rounding the other way moves a logit visibly, so these are promised a small KL and no more.
                    assert math.isfinite(kl := mean_kl(expected, got)) and kl < 2e-3
                else:
                    assert_close(got, expected, 2e-4)


def random_load(caller, seed, jobs, longest):
    """New chats, next turns, copies, shared beginnings and aborts, at random moments."""
    rng = random.Random(seed)
    earlier = [tokens(longest, seed)]
    for _ in range(jobs):
        start = rng.choice(earlier[-4:])
        start = start[: rng.choice([0, len(start), len(start), rng.randrange(len(start))])]
        prompt = (start + tokens(rng.choice([0, 1, 30, 64, 150]) or not start, rng.random()))[: longest - 70]
        prompt = prompt[: rng.choice([len(prompt)] * 4 + [PAGE, PAGE + 1, 2 * PAGE])]
        answer = tokens(rng.choice([1, 5, 20, 70]), rng.random())
        earlier.append(prompt + answer)
        for _ in range(rng.choice([1, 1, 1, 3])):
            caller.add(prompt, answer, scores_prompt=rng.random() < 0.15, salt=rng.choice(["", "", "", "other"]))
            answer = rng.choice([answer, answer[::-1]])
        for _ in range(rng.choice([0, 1, 4, 15])):
            caller.step()
        if caller.live and rng.random() < 0.3:
            caller.remove(rng.choice(caller.live))
    caller.finish(most_steps=200 * jobs)
