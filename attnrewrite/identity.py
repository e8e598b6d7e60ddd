"""Tells tensors and models apart by their values, for what belongs to one model."""

import hashlib

import torch
from torch import Tensor, nn

_SAMPLE = 64
_MOST_COPIED_BYTES = 2**20
_SUMMED_WIDTH = 1021
"""A prime, so that it lines up with no tensor's rows."""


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


def words_of(tensor: Tensor) -> Tensor:
    """A tensor's bytes as flat integers, which compare quickly and have no NaN. A view, where it can be."""
    tensor = tensor.detach() if tensor.is_cuda else tensor.detach().cpu()
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # An axis of one entry may have any stride.
    return raw.view(torch.int64) if len(raw) and not len(raw) % 8 and not raw.storage_offset() % 8 else raw


def tensor_summary(tensor: Tensor) -> Tensor:
    """Changes when the values do, at the speed of memory: a copy if they are few, else sums of rows and columns."""
    words = words_of(tensor)
    if words.nbytes <= _MOST_COPIED_BYTES:
        return words.clone()
    whole = len(words) - len(words) % _SUMMED_WIDTH
    table = words[:whole].view(-1, _SUMMED_WIDTH)
    return torch.cat([table.sum(0, dtype=words.dtype), table.sum(1, dtype=words.dtype), words[whole:]])


def weights_sketch(model: nn.Module) -> list[float]:
    """Values from the first weight, the token embeddings. They survive a change of dtype and quantised linears."""
    first = next(model.parameters())
    return [] if first.is_meta else _sample(first).tolist()


def sketches_agree(a: list[float], b: list[float]) -> bool:
    """A model without weights agrees with any."""
    if not a or not b:
        return True
    return len(a) == len(b) and bool(torch.dist(torch.tensor(a), torch.tensor(b)) <= 0.01 * torch.tensor(a).norm())
