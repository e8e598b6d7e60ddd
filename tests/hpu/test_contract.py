import pytest
import torch

from tests.contract import BackendContract
from tests.hpu.gaudi import DEVICE, gaudi


class HpuContract(BackendContract):
    backend, device = "hpu", DEVICE
    half_dtypes = (torch.bfloat16,)  # float16 is refused.

    @pytest.fixture(autouse=True)
    def _gaudi(self):
        with gaudi(self.chip, self.mode):
            yield


class TestGaudi2Lazy(HpuContract):
    chip, mode, fp8_max = "GAUDI2", "lazy", 240


class TestGaudi3Lazy(HpuContract):
    chip, mode, fp8_max = "GAUDI3", "lazy", 448


class TestGaudi2Eager(HpuContract):
    chip, mode, fp8_max = "GAUDI2", "eager", 240


class TestGaudi3Eager(HpuContract):
    chip, mode, fp8_max = "GAUDI3", "eager", 448
