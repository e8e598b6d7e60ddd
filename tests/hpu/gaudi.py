"""What the tests run on: the stand-in, or a real card under ATTNREWRITE_HPU=card."""

import os
from contextlib import contextmanager
from importlib import import_module

import pytest

ON_CARD = os.environ.get("ATTNREWRITE_HPU") == "card"
DEVICE = "hpu" if ON_CARD else "cpu"
needs_standin = pytest.mark.skipif(ON_CARD, reason="looks inside the stand-in")


@contextmanager
def gaudi(chip, mode):
    """Yields the stand-in's Card, or None on a real one."""
    if not ON_CARD:
        from tests.hpu.standin import running

        with running(chip, mode) as card:
            yield card
        return
    hpu = import_module("habana_frameworks.torch.hpu")
    assert hpu.is_available(), "ATTNREWRITE_HPU=card, and there is no card"
    lazy = import_module("habana_frameworks.torch.utils.internal").is_lazy()
    assert hpu.get_device_name() in ("GAUDI2", "GAUDI3")
    if (hpu.get_device_name(), lazy) != (chip, mode == "lazy"):
        pytest.skip(f"needs {chip} in {mode} mode")
    yield None


def compilations():
    metric = import_module("habana_frameworks.torch.hpu.metrics").metric_global("graph_compilation")
    return dict(metric.stats())["TotalNumber"]
