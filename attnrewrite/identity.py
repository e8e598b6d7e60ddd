"""Tells models apart by a sample of their weights, for the files that belong to one model."""

import hashlib

import torch
from torch import Tensor, nn

_SAMPLE = 64


def model_name(model: nn.Module) -> str:
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def _sample(weight: Tensor) -> Tensor:
    flat = weight.detach().as_subclass(Tensor).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLE) | 1][:_SAMPLE].float().cpu()


def weights_digest(model: nn.Module) -> str:
    """Differs for a fine-tune, and for the same weights in another dtype."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(f"{tuple(weight.shape)}{weight.dtype}".encode() + _sample(weight).numpy().tobytes())
    return digest.hexdigest()


def weights_sketch(model: nn.Module) -> list[float]:
    """Values from the first weight, the token embeddings. They survive a change of dtype and quantised linears."""
    first = next(model.parameters())
    return [] if first.is_meta else _sample(first).tolist()


def sketches_agree(a: list[float], b: list[float]) -> bool:
    """A model without weights agrees with any."""
    if not a or not b:
        return True
    return len(a) == len(b) and bool(torch.dist(torch.tensor(a), torch.tensor(b)) <= 0.01 * torch.tensor(a).norm())
