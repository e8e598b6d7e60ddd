"""Backends, which lower a planned graph to something that runs fast."""

import torch as _torch

from attnrewrite.backends.base import Backend
from attnrewrite.errors import BackendUnavailable

_BY_DEVICE = {"cuda": "triton", "hpu": "hpu"}


def load_backend(name: str, device: _torch.device) -> Backend:
    if name == "auto":
        name = _BY_DEVICE.get(device.type, "torch")
        try:
            return load_backend(name, device)
        except BackendUnavailable as error:
            if name != "triton":
                raise
            return in_place_of_triton(str(error).split(". ")[0])
    if name == "torch":
        from attnrewrite.backends.torch import TorchBackend

        return TorchBackend()
    if name == "triton":
        from attnrewrite.backends.triton import TritonBackend
        from attnrewrite.backends.triton.target import find_target

        return TritonBackend(find_target(device))
    if name == "hpu":
        from attnrewrite.backends.hpu import HpuBackend
        from attnrewrite.backends.hpu.bridge import load_bridge

        return HpuBackend(load_bridge(device))
    raise BackendUnavailable(f'there is no {name} backend. Use backend = "torch", "triton" or "hpu".')


def in_place_of_triton(cause: str) -> Backend:
    plain = load_backend("torch", _torch.device("cuda"))
    plain.note = f"Attention runs on the torch backend, which is slower on a card: {cause.rstrip('.')}."
    return plain
