"""The logic around CUDA graphs, with a stand-in whose replay, like a card's, sees only the tensors it captured."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from attnrewrite.backends.triton import TritonBackend
from attnrewrite.backends.triton.replay import Replay
from attnrewrite.backends.triton.target import Target
from tests.helpers import DEVICE, assert_close
from tests.single_layer import dense, make_spec, random_qkv, single_layer


class Graph:
    def replay(self):
        self.result.copy_(self.call())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a card replays real graphs")
def test_one_graph_for_each_cache_and_bucket(monkeypatch):
    spec, capturing = make_spec(sinks=2, span=30), []
    runner = single_layer(spec, TritonBackend(Target(None)), size=8)
    execute = runner.execute

    def recorded(*arguments):
        if not capturing:
            return execute(*arguments)
        graph = capturing[0]  # Capture runs nothing.
        graph.call, graph.result = lambda: execute(*arguments), torch.full((1, 1, 64), torch.nan)
        return graph.result

    @contextmanager
    def capture(graph, **_):
        capturing.append(graph)
        yield
        capturing.clear()

    fakes = {
        "graph": capture,
        "CUDAGraph": Graph,
        "Event": mock.Mock,
        "graph_pool_handle": object,
        "device": nullcontext,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    runner.execute = Replay(recorded, DEVICE)

    qkv, caches, outputs = random_qkv(spec, 2, 16), [runner.new_cache(1), runner.new_cache(1)], [[], []]
    for first in range(0, 16, 4):
        for row, cache in enumerate(caches):
            outputs[row] += [runner(qkv[None, row, step : step + 1], None, cache) for step in range(first, first + 4)]
    assert_close(torch.cat([torch.cat(steps, 1) for steps in outputs]), dense(spec, qkv))
    assert len(runner.execute.captured) == 4
