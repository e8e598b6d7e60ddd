"""Tells tensors and models apart by their values, for what belongs to one model."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

_SAMPLE = 64
_MOST_COPIED_BYTES = 2**20
_HASHED_AT_ONCE = 2**20
_SUMMED_WIDTH = 1021
"""A prime, so that it lines up with no tensor's rows."""


def model_name(model: nn.Module) -> str:
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def tensor_sample(weight: Tensor) -> Tensor:
    flat = weight.detach().as_subclass(Tensor).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLE) | 1][:_SAMPLE].float().cpu()


def sampled_digest(model: nn.Module) -> str:
    """What version 1 of saved caches holds. It differs for a full fine-tune, and for another dtype."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(f"{tuple(weight.shape)}{weight.dtype}".encode() + tensor_sample(weight).numpy().tobytes())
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


class WeightsDigest:
    """A hash of every byte of the weights, whatever their names and order. It is kept until their summaries change."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._latest = ("", "")

    def __call__(self) -> str:
        weights = [part for weight in self.model.parameters() for part in _plain_parts(weight)]
        key = _joined([_hashed(weight, tensor_summary(weight)) for weight in weights])
        latest = self._latest
        if key != latest[0]:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Hashing releases the interpreter's lock.
                digest = _joined(list(pool.map(lambda weight: _hashed(weight, words_of(weight)), weights)))
            latest = self._latest = (key, digest)
        return latest[1]


def _plain_parts(weight: Tensor) -> list[Tensor]:
    """A quantised weight may be a wrapper around other tensors."""
    if hasattr(weight, "__tensor_flatten__"):
        return [part for name in weight.__tensor_flatten__()[0] for part in _plain_parts(getattr(weight, name))]
    return [weight.data.as_subclass(Tensor)]


def _hashed(weight: Tensor, words: Tensor) -> str:
    digest = hashlib.sha256(f"{tuple(weight.shape)}{weight.dtype}".encode())
    for piece in words.split(_HASHED_AT_ONCE):
        digest.update(
            piece.to("cpu", copy=True).numpy().data
        )  # numpy would leave the weight's own storage unresizable.
    return digest.hexdigest()


def _joined(digests: list[str]) -> str:
    """Tied weights count once, so it is of no account whether a library ties them or copies."""
    return hashlib.sha256("".join(sorted(set(digests))).encode()).hexdigest()


def weights_sketch(model: nn.Module) -> list[float]:
    """Values from the first weight, the token embeddings. They survive a change of dtype and quantised linears."""
    name, first = next(model.named_parameters())
    path, is_packed, rest = name.partition(".parametrizations.")
    first = getattr(model.get_submodule(path), rest.partition(".")[0]) if is_packed else first
    return [] if first.is_meta else tensor_sample(first).tolist()


def sketches_agree(a: list[float], b: list[float]) -> bool:
    """A model without weights agrees with any."""
    if not a or not b:
        return True
    return len(a) == len(b) and bool(torch.dist(torch.tensor(a), torch.tensor(b)) <= 0.01 * torch.tensor(a).norm())
