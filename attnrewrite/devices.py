"""Chooses the device for the command line."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch

from attnrewrite.errors import InputError


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best present. Under torchrun, each rank takes its own card."""
    wants_gaudi = name is None or name.lower().startswith("hpu")
    has_gaudi = (
        wants_gaudi and find_spec("habana_frameworks") and import_module("habana_frameworks.torch.hpu").is_available()
    )
    name = (name or ("cuda" if torch.cuda.is_available() else "hpu" if has_gaudi else "cpu")).lower()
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
