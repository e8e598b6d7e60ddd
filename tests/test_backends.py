import pytest

from tests.contract import BackendContract
from tests.helpers import DEVICE

pytestmark = pytest.mark.gpu


class TestTorch(BackendContract):
    backend, device = "torch", DEVICE


@pytest.mark.first_cases(3)
class TestTriton(BackendContract):
    backend, device = "triton", DEVICE
