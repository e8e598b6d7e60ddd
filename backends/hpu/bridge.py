"""Everything that we use of Habana's PyTorch bridge. It is imported only when the backend is asked for."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir.codecs import FP8

_FP8_MAX = {"GAUDI2": 240.0, "GAUDI3": 448.0}


@dataclass(frozen=True)
class Bridge:
    fp8_max: float
    fused_sdpa: Any
    fp8_fused_sdpa: Any


ABSENT_GAUDI2 = Bridge(_FP8_MAX["GAUDI2"], None, None)
"""Enough to describe a plan, and not to run it."""


def load_bridge(device: torch.device) -> Bridge:
    try:
        import_module("habana_frameworks.torch.core")  # Makes "hpu" a device.
        hpu = import_module("habana_frameworks.torch.hpu")
        kernels = import_module("habana_frameworks.torch.hpex.kernels")
        internal = import_module("habana_frameworks.torch.utils.internal")
    except (ImportError, OSError, AssertionError) as error:  # The bridge asserts the version of torch.
        raise BackendUnavailable(
            f"the hpu backend cannot import habana_frameworks ({error}). Install the Intel Gaudi software with its "
            f'PyTorch bridge, habana-torch-plugin, built for torch {torch.__version__}; or use backend = "torch".'
        ) from None
    if internal.is_lazy():  # The default differs between releases of the bridge.
        raise BackendUnavailable(
            "the hpu backend does not run in Habana's lazy mode, in which torch cannot trace a model. "
            "Set PT_HPU_LAZY_MODE=0 before Python starts."
        )
    if not hpu.is_available():
        raise BackendUnavailable('the hpu backend finds no Gaudi card. Check the driver, or use backend = "torch".')
    if (chip := hpu.get_device_name()) not in _FP8_MAX:
        raise BackendUnavailable(
            f'the hpu backend needs a Gaudi2 or Gaudi3, and this is {chip}. Use backend = "torch".'
        )
    if device.type != "hpu" and not _has_operators(device):
        raise BackendUnavailable(
            f"Habana's operators do not run on {device}, where the model is. "
            'Move it with model.to("hpu"), or use backend = "torch".'
        )
    return Bridge(_FP8_MAX[chip], kernels.FusedSDPA, kernels.fp8_fused_sdpa)


def _has_operators(device: torch.device) -> bool:
    try:
        torch.ops.hpu.cast_from_fp8(torch.zeros(1, dtype=FP8, device=device), None, torch.float32)
    except RuntimeError:
        return False
    return True
