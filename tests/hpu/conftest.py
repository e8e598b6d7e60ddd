import pytest

from attnrewrite import planner
from tests.hpu.gaudi import CHIPS, gaudi

_captured = {}


@pytest.fixture(autouse=True)
def _capture_each_model_once(monkeypatch):
    """Capture takes most of a compile's time, and does not depend on the backend."""
    recognize = planner.recognize

    def remembered(request, rules):
        key = (request.model, next(request.model.parameters()).dtype, request.length, request.embedded is None)
        if key not in _captured:
            _captured[key] = recognize(request, rules)
        return _captured[key]

    monkeypatch.setattr(planner, "recognize", remembered)


@pytest.fixture(params=list(CHIPS))
def chip(request):
    return request.param


@pytest.fixture
def card():
    """On whichever chip."""
    with gaudi() as card:
        yield card
