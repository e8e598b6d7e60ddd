"""The scheduler by itself, under far more loads than a model could run in the time.

In place of keys, each slot holds a hash of its token and all before it. A row must find its own in every slot it reads.
"""

import os
import random
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest

from attnrewrite.cache.allocator import KvGroup, Ring
from attnrewrite.engine.jobs import Job
from attnrewrite.engine.scheduler import Scheduler
from attnrewrite.ir.specs import PAGE, Retention
from tests.batching import check_books

SEEDS = 150 * int(os.environ.get("ATTNREWRITE_SWEEP", 1))
RINGS = [Ring(), Ring(0, 64), Ring(4, 128), Ring(70, 192), Ring(2, 100), Ring(1, 320)]
LONGEST = 600


class Simulation:
    def __init__(self, rng):
        groups = [
            KvGroup(ring, ring.pages(LONGEST) + rng.choice([0, 1, 3, 8, 40]))
            for ring in rng.sample(RINGS, rng.randint(1, 3))
        ]
        self.scheduler = Scheduler(groups, rng.choice([1, 3, 8]), rng.choice([7, 64, 100, 512]), rng.choice([20, 999]))
        self.memory = [np.zeros(group.count * PAGE, np.int64) for group in groups]
        self.jobs, self.copies, self.rested = {}, 0, None

    def add(self, prompt, answer, **options):
        job = Job(prompt[:], len(prompt) + len(answer), **options)
        keys = list(accumulate(prompt + answer, lambda key, token: hash((key, token)), initial=len(job.salt)))[1:]
        owed = 0 if job.scores_prompt else len(prompt) - 1
        self.jobs[job] = SimpleNamespace(script=prompt + answer, keys=np.array(keys), owed=owed)
        self.scheduler.add(job)
        return job

    def remove(self, job):
        self.scheduler.remove(job)
        del self.jobs[job]

    def step(self, fails=False):
        oldest = next(iter(self.jobs))
        self.batch = batch = self.scheduler.plan()
        jobs = [chunk.progress.job for chunk in batch.chunks]
        assert oldest in jobs or oldest is not self.rested
        self.rested = None if oldest in jobs else oldest
        if fails:
            return [self.remove(job) for job in jobs]
        work = batch.work()
        for group, memory, copies, tables in zip(
            self.scheduler.groups, self.memory, work.copies, work.tables, strict=True
        ):
            self.copies += len(copies)
            pages = memory.reshape(-1, PAGE)
            pages[[target // PAGE for _, target in copies]] = pages[[source // PAGE for source, _ in copies]]
            rows = list(zip(jobs, tables, work.starts, work.counts, strict=True))
            for job, table, start, count in rows:
                for first in range(start, start + count, 16):  # No two tokens of a piece share a slot.
                    tokens = np.arange(first, min(first + 16, start + count))
                    memory[slots(group.ring, table, tokens)] = self.jobs[job].keys[tokens]
            for job, table, start, count in rows:
                tokens = np.arange(start + count)
                tokens = tokens[
                    (tokens < group.ring.sinks) | (tokens >= len(tokens) - group.ring.capacity + group.ring.sinks)
                ]
                assert np.array_equal(memory[slots(group.ring, table, tokens)], self.jobs[job].keys[tokens])
        self.scheduler.commit(batch)
        for job, (_, _, first, stop, _) in zip(jobs, batch.chunks, strict=True):
            own = self.jobs[job]
            assert first == min(own.owed, stop)
            own.owed = max(own.owed, stop)
            if stop == len(job.tokens):
                job.tokens.append(own.script[stop])
                if len(job.tokens) == len(own.script):
                    self.remove(job)
        return None


def slots(ring, table, tokens):
    own = Retention(ring.sinks).slots_on_host(tokens, ring.capacity)
    return np.array(table)[own // PAGE] + own % PAGE


def simulate(seed):
    rng = random.Random(seed)
    simulation, earlier, added = Simulation(rng), [[]], []
    for _ in range(12):
        start = rng.choice(earlier)
        prompt = start[: rng.choice([len(start), rng.randint(0, len(start))])]
        prompt += rng.choices([1, 2], k=rng.choice([1, 5, 64, 200]))
        prompt = prompt[: rng.choice([500, 500, 500, 60, 64, 65, 124, 128, 192, 193])]
        answer = rng.choices([1, 2], k=rng.choice([1, 2, 8, 8, 70]))
        earlier.append(prompt + answer)
        request = rng.choice([None, object()])
        for _ in range(rng.choice([1, 1, 3])):
            options = {"salt": rng.choice(["", "", "x"]), "scores_prompt": rng.random() < 0.1, "request": request}
            added.append(simulation.add(prompt, answer, **options))
        for _ in range(rng.choice([0, 1, 5, 20])):
            if simulation.jobs:
                simulation.step(fails=rng.random() < 0.02)
        if simulation.jobs and rng.random() < 0.3:
            simulation.remove(rng.choice(list(simulation.jobs)))
        if rng.random() < 0.03:
            simulation.scheduler.forget_prefixes()
        check_books(simulation.scheduler)
    while simulation.jobs:
        simulation.step()
    check_books(simulation.scheduler)
    assert all(group.available == group.count for group in simulation.scheduler.groups)
    return simulation.scheduler.preemptions, simulation.copies, sum(job.cached > 0 for job in added)


def test_every_row_finds_its_own_tokens_and_the_oldest_job_always_advances():
    preemptions, copies, reuses = np.sum([simulate(seed) for seed in range(SEEDS)], 0)
    assert min(preemptions, copies, reuses) > SEEDS / 2


@pytest.mark.parametrize(
    ("prompt", "choices", "pages", "scores_prompt"),
    [(20_000, 1, 400, False), (20_000, 1, 400, True), (9000, 2, 400, False), (5, 128, 400, False), (5, 128, 40, False)],
    ids=["long prompt", "scored prompt", "two long choices", "many choices", "choices that fill the pool"],
)
def test_a_small_request_needs_few_steps_and_short_ones_beside_a_large_one(prompt, choices, pages, scores_prompt):
    simulation, request = Simulation(random.Random(0)), object()
    simulation.scheduler = Scheduler([KvGroup(Ring(), pages)], 64, 512, 300)
    simulation.memory = [np.zeros(pages * PAGE, np.int64)]
    for _ in range(choices):
        simulation.add([1] * prompt, [2] * 200, request=request, scores_prompt=scores_prompt)
    for _ in range(10):
        simulation.step()
    for _ in range(3):
        small, sizes = simulation.add([2] * 5, [1, 1]), []
        while small in simulation.jobs:
            simulation.step()
            sizes.append(len(simulation.batch.work().tokens))
        simulation.step()
        assert len(sizes) <= 3 and max(*sizes, len(simulation.batch.work().tokens)) <= 32 + 5
