"""What the tests run on: the stand-in, or a real card under ATTNREWRITE_HPU=card.

Under ATTNREWRITE_HPU=dynamo, every test on the stand-in goes through Dynamo, which takes minutes longer.
"""

import os
from contextlib import contextmanager
from importlib import import_module

import pytest

CHIPS = {"GAUDI2": 240, "GAUDI3": 448}
ON_CARD = os.environ.get("ATTNREWRITE_HPU") == "card"
DEVICE = "hpu" if ON_CARD else "cpu"
needs_standin = pytest.mark.skipif(ON_CARD, reason="looks inside the stand-in")


@contextmanager
def gaudi(chip=None, dynamo=False):
    """Yields the stand-in's Card, or None on a real one. No `chip` means either."""
    if not ON_CARD:
        from tests.hpu.standin import running

        with running(chip or "GAUDI2", dynamo or os.environ.get("ATTNREWRITE_HPU") == "dynamo") as card:
            yield card
        return
    hpu = import_module("habana_frameworks.torch.hpu")
    assert hpu.is_available(), "ATTNREWRITE_HPU=card, and there is no card"
    assert hpu.get_device_name() in CHIPS
    if chip not in (None, hpu.get_device_name()):
        pytest.skip(f"needs {chip}")
    yield None


def compilations():
    metric = import_module("habana_frameworks.torch.hpu.metrics").metric_global("graph_compilation")
    return dict(metric.stats())["TotalNumber"]
