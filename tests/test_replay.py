"""The logic around CUDA graphs, with a stand-in whose replay, like a card's, sees only the tensors it captured."""

from contextlib import contextmanager
from copy import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnrewrite
from attnrewrite.backends.kernels import without_waiting
from attnrewrite.backends.pages import Pages
from attnrewrite.backends.triton import TritonBackend, replay
from attnrewrite.backends.triton.target import Target
from attnrewrite.ir.specs import PAGE
from attnrewrite.model import parts_of
from attnrewrite.passes.kv import IntegerCache
from attnrewrite.plan.precision import LayerFp8
from tests.helpers import DEVICE, assert_close, in_chunks, random_ids, shared_model, unwritten
from tests.single_layer import dense, feed, make_spec, pool_of, random_qkv, single_layer

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="a card replays real graphs")


class Graph(TorchDispatchMode):
    """While it captures, what writes to a tensor does not run. It goes on the tape."""

    def __init__(self):
        super().__init__()
        self.tape = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op._schema.is_mutable:
            return op(*args, **kwargs or {})
        self.tape.append(partial(op, *args, **kwargs or {}))
        return args[0]

    def replay(self):
        for call in self.tape:
            call()


@pytest.fixture
def replaying(monkeypatch):
    capturing = []

    @contextmanager
    def capture():
        capturing.append(Graph())
        with capturing[0]:
            yield capturing[0]
        capturing.clear()

    def recorded(execute, tokens, positions, keep, step, *stores):
        call = partial(execute, tokens, positions, keep, copy(step), *stores)
        if not capturing:
            return call()
        logits = torch.full((1, len(keep), 64), torch.nan)
        capturing[0].tape.append(lambda: logits.copy_(call()))
        return logits

    def make(spec, **options):
        runner = single_layer(spec, TritonBackend(Target(None)), **options)
        runner.execute = replay.CudaGraphs(partial(recorded, runner.execute), DEVICE, runner.backend.copier, False)
        return runner

    monkeypatch.setattr(replay, "Capturer", lambda _: mock.Mock(capturing=capture))
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock)
    return make


@pytest.mark.parametrize("options", [{}, {"fp8": LayerFp8()}, {"kv": IntegerCache(4, 2)}], ids=["plain", "fp8", "int4"])
def test_one_graph_for_each_bucket_serves_every_cache(replaying, options):
    spec = make_spec(sinks=2, span=30)
    runner, eager = replaying(spec, size=4, **options), single_layer(spec, TritonBackend(Target(None)), **options)
    qkv, caches, outputs = random_qkv(spec, 2, 8), [runner.new_cache(1), runner.new_cache(1)], [[], []]
    for step in range(8):
        for row, cache in enumerate(caches):
            outputs[row].append(runner(qkv[None, row, step : step + 1], None, cache))
    assert_close(torch.cat([torch.cat(steps, 1) for steps in outputs]), feed(eager, qkv, [8]))
    assert [bool(shape.captured) for shape in runner.execute.shapes.values()] == [True, True]


def test_a_graph_serves_any_jobs_of_a_pool(replaying):
    spec = make_spec(sinks=2, span=100)
    runner, qkv = replaying(spec), random_qkv(spec, 3, 140)
    (store,) = runner.layout.stores
    stores = unwritten(store, 6 * PAGE, runner.device)
    tables = [[5 * PAGE, 0], [PAGE, 4 * PAGE], [3 * PAGE, 2 * PAGE]]
    lengths, expected = [0, 0, 0], dense(spec, qkv)

    def advance(counts):
        """`counts` has the tokens of each job that runs, in the order of the rows."""
        own = {job: slice(lengths[job], lengths[job] + count) for job, count in counts.items()}
        tokens, wanted = (torch.cat([x[job, part] for job, part in own.items()]) for x in (qkv, expected))
        pages = {store.spec: Pages(runner.layout.capacity(store.spec), [tables[job] for job in own])}
        starts = [lengths[job] for job in own]
        assert_close(
            runner.step(pool_of(stores, pages), tokens, starts, [*counts.values()], range(len(tokens))), wanted
        )
        for job, part in own.items():
            lengths[job] = part.stop

    advance({0: 126, 1: 70, 2: 62})
    for jobs in [(0, 1)] * 3 + [(2, 0), (1, 2), (0, 2)]:
        advance(dict.fromkeys(jobs, 1))
    assert len(runner.execute.shapes) == 1
    # Three rows run as four, whether or not each has a token.
    for counts in [{0: 0, 1: 1, 2: 1}] * 2 + [{0: 1, 1: 0, 2: 1}, {0: 1, 1: 1, 2: 1}]:
        advance(counts)
    assert [bool(shape.captured) for shape in runner.execute.shapes.values()] == [True, True]


def test_no_step_is_recorded_while_its_kernels_are_being_built():
    fast = attnrewrite.compile(shared_model("llama"), {"fuse": True})
    (recorded := parts_of(fast).runner.execute.recorded).clear()
    with without_waiting():
        in_chunks(fast, random_ids(1, 9), [1] * 8)
    assert not recorded
