"""Chooses a device, sends it numbers, turns its autocast off, and frees its memory."""

import ctypes
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.errors import InputError


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best present. Under torchrun, each rank takes its own card."""
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu" if _why_no_gaudi() else "hpu"
    name = name.lower()
    if name.startswith("hpu") and (cause := _why_no_gaudi()):
        raise InputError(f"the device {name} is not available here ({cause}). Try --device cpu.")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:120]
        raise InputError(f"the device {name} is not available here ({cause}). Try --device cpu.") from None
    if device.type == "meta":
        raise InputError("the meta device computes nothing. Try --device cpu.")
    return device


def to_device(numbers: Any, device: torch.device) -> Tensor:
    """Without waiting for the device's queue, as a copy from ordinary memory would."""
    tensor = torch.from_numpy(numbers) if isinstance(numbers, np.ndarray) else torch.as_tensor(numbers)
    if tensor.device == device:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype that rounds as this one's matrix products do. TF32 has the bits of float16."""
    is_tf32 = dtype == torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if is_tf32 else dtype


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A graph has the dtypes that it was traced with, and has lost the model's own exemptions from autocast."""
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


def trim_heap() -> bool:
    """Returns the holes that freed tensors have left in glibc's heap to the system. False where there is no glibc."""
    if has_trim := sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
    return has_trim


def _why_no_gaudi() -> str | None:
    """The import also makes the device known to torch."""
    try:
        hpu = import_module("habana_frameworks.torch.hpu")
    except (ImportError, OSError, AssertionError) as error:  # The bridge asserts the version of torch.
        return f"{error}; install the Intel Gaudi software with habana-torch-plugin"
    return None if hpu.is_available() else "no Gaudi card was found"
