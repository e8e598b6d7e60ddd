import pytest

from tests.hpu.gaudi import CHIPS, gaudi


@pytest.fixture(autouse=True)
def _capture_once(capture_each_model_once):
    pass


@pytest.fixture(params=list(CHIPS))
def chip(request):
    return request.param


@pytest.fixture
def card():
    """On whichever chip."""
    with gaudi() as card:
        yield card
