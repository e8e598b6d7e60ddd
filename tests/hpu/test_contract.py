from functools import cache

import pytest
import torch

from tests.contract import BackendContract
from tests.hpu.gaudi import DEVICE, gaudi
from tests.tiny_models import tiny_model


@cache
def _model(test, family, **overrides):
    """Each test has models of its own to change. Its two runs share them, and with them the capture."""
    return tiny_model(family, **overrides)


class HpuContract(BackendContract):
    backend, device = "hpu", DEVICE
    half_dtypes = (torch.bfloat16,)  # float16 is refused.

    @pytest.fixture(autouse=True)
    def _gaudi(self, request):
        self.test = request.node.originalname
        with gaudi(self.chip):
            yield

    def model(self, family, **overrides):
        return _model(self.test, family, **overrides).to(self.device)


class TestGaudi2(HpuContract):
    chip = "GAUDI2"
    fp8_max = 240


@pytest.mark.first_cases(2)
class TestGaudi3(HpuContract):
    chip = "GAUDI3"
    fp8_max = 448
