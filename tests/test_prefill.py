"""The C++ kernel for prompts, and the cases that it must leave to the tiles."""

from unittest import mock

import pytest
import torch

from attnrewrite.backends.pages import Pages
from attnrewrite.backends.torch import TorchBackend
from attnrewrite.backends.torch.prefill import Prefill
from attnrewrite.ir.specs import FULL, PAGE
from tests.helpers import assert_close
from tests.single_layer import dense, feed, make_spec, pool_of, random_qkv, single_layer

SHAPE = {"heads": 6, "kv_heads": 2, "size": 10}
"""One for all tests, since each needs a build. Neither the group nor the size fills vectors evenly."""


@pytest.fixture
def uses(monkeypatch):
    """Counts the kernel's calls. `fuse` brings in the C++ kernels only."""
    monkeypatch.setattr("attnrewrite.backends.lowering.fused", lambda graph, *_: graph)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with mock.patch.object(Prefill, "__call__", autospec=True, side_effect=Prefill.__call__) as calls:
        yield calls


@pytest.mark.parametrize(
    ("fields", "sink_logits", "calls"),
    [
        ({}, None, 5),
        ({"span": 70}, None, 5),
        ({"span": 70, "sinks": 2}, None, 5),
        ({"native_window": 5}, None, 5),
        ({"native_window": 80, "span": 70, "sinks": 2}, None, 0),
        ({"spans": (FULL, 8, FULL, FULL, FULL, FULL)}, None, 0),
        ({"native_block": 64}, None, 0),
        ({"softcap": 1.5}, None, 0),
        ({"slopes": (0.1,) * 6}, None, 0),
        ({}, torch.ones(6), 5),
    ],
)
def test_it_takes_the_chunks_of_a_plain_window(fields, sink_logits, calls, uses):
    spec, sizes = make_spec(**SHAPE, **fields), [2, 61, 7, 131, 9]
    qkv = 2 * random_qkv(spec, 3, sum(sizes))
    runner = single_layer(spec, TorchBackend(), sink_logits=sink_logits, fuse=True)
    assert_close(feed(runner, qkv, sizes), dense(spec, qkv, sink_logits))
    assert uses.call_count == calls


def test_it_reads_scattered_pages_and_no_slot_beyond_a_row(uses):
    spec = make_spec(**SHAPE)
    qkv, runner = random_qkv(spec, 2, 150), single_layer(spec, TorchBackend(), fuse=True)
    stores = [torch.full((1, 2, 7 * PAGE, 10), torch.nan) for _ in "kv"]
    rows = [[page * PAGE for page in row] for row in ((5, 0, 3), (2, 6, 1))]
    pages = {runner.layout.stores[0].spec: Pages(FULL, rows)}
    for starts, counts in (([0, 0], [5, 67]), ([5, 67], [145, 2])):
        parts = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        packed, expected = (torch.cat([x[0, parts[0]], x[1, parts[1]]]) for x in (qkv, dense(spec, qkv)))
        assert_close(runner.step(pool_of(stores, pages), packed, starts, counts, range(len(packed))), expected)
    assert uses.call_count == 4
