"""Tells tensors and models apart by their values, for what belongs to one model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

_SAMPLE = 64
_LEAST_SAMPLES, _MOST_SAMPLES = 256, 2**18
"""Of one tensor, and about as many of all."""
_MOST_COPIED_BYTES = 2**20
_HASHED_AT_ONCE = 2**20
_SUMMED_WIDTH = 1021
"""A prime, so that it lines up with no tensor's rows."""


def model_name(model: nn.Module) -> str:
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def _tensor_sample(weight: Tensor) -> Tensor:
    flat = weight.detach().as_subclass(Tensor).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLE) | 1][:_SAMPLE].float().cpu()


def sampled_digest(model: nn.Module) -> str:
    """What version 1 of saved caches holds. It differs for a full fine-tune, and for another dtype."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(f"{tuple(weight.shape)}{weight.dtype}".encode() + _tensor_sample(weight).numpy().tobytes())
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


class TensorSamples:
    """A fixed sample of each tensor's memory: an entry of every row, or fewer where the rows are very many."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        parts = [
            (name, x) for name, whole in tensors.items() for x in _plain_parts(whole) if x.numel() and not x.is_meta
        ]
        widths = [part.shape[-1] if part.dim() else 1 for _, part in parts]
        rows = sum(part.numel() // width for (_, part), width in zip(parts, widths, strict=True))
        self._groups: dict[Any, list[tuple[str, Tensor]]] = defaultdict(list)
        for (name, part), width in zip(parts, widths, strict=True):
            span = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
            step = max(min(-(-rows // _MOST_SAMPLES) * width - 1, span // _LEAST_SAMPLES | 1), 1)
            self._groups[part.device, part.dtype].append((name, part.as_strided((-(-span // step),), (step,))))
        self._values = [torch.cat([view for _, view in group]) for group in self._groups.values()]

    def first_changed(self) -> str | None:
        for group, before in zip(self._groups.values(), self._values, strict=True):
            if not torch.equal(words_of(torch.cat([view for _, view in group])), words_of(before)):
                pairs = zip(group, before.split([len(view) for _, view in group]), strict=True)
                return next(name for (name, view), old in pairs if not torch.equal(_bytes_of(view), _bytes_of(old)))
        return None


def _bytes_of(tensor: Tensor) -> Tensor:
    return words_of(tensor).view(torch.uint8)


def quick_digest(tensors: Iterable[Tensor]) -> str:
    """Changes when any of their values does, and takes about as long as reading them."""
    return _joined([_hashed(part, tensor_summary(part)) for tensor in tensors for part in _plain_parts(tensor)])


def full_digest(tensors: Iterable[Tensor]) -> str:
    """A hash of every byte, whatever the tensors' order."""
    parts = [part for tensor in tensors for part in _plain_parts(tensor)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Hashing releases the interpreter's lock.
        return _joined(list(pool.map(lambda part: _hashed(part, words_of(part)), parts)))


def _plain_parts(weight: Tensor) -> list[Tensor]:
    """A quantised weight may be a wrapper around other tensors."""
    if hasattr(weight, "__tensor_flatten__"):
        return [part for name in weight.__tensor_flatten__()[0] for part in _plain_parts(getattr(weight, name))]
    return [weight.data.as_subclass(Tensor)]


def _hashed(weight: Tensor, words: Tensor) -> str:
    digest = hashlib.sha256(f"{tuple(weight.shape)}{weight.dtype}".encode())
    for piece in words.split(_HASHED_AT_ONCE):
        # Without a copy, numpy would leave the weight's own storage unresizable.
        digest.update(piece.to("cpu", copy=True).numpy().data)
    return digest.hexdigest()


def _joined(digests: list[str]) -> str:
    """Tied weights count once, so it is of no account whether a library ties them or copies."""
    return hashlib.sha256("".join(sorted(set(digests))).encode()).hexdigest()


def weights_sketch(model: nn.Module) -> list[float]:
    """Values from the first weight, the token embeddings. They survive a change of dtype and quantised linears."""
    name, first = next(model.named_parameters())
    path, is_packed, rest = name.partition(".parametrizations.")
    first = getattr(model.get_submodule(path), rest.partition(".")[0]) if is_packed else first
    return [] if first.is_meta else _tensor_sample(first).tolist()


def sketches_agree(a: list[float], b: list[float]) -> bool:
    """A model without weights agrees with any."""
    if not a or not b:
        return True
    return len(a) == len(b) and bool(torch.dist(torch.tensor(a), torch.tensor(b)) <= 0.01 * torch.tensor(a).norm())
