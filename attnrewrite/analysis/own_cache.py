"""How much the model's own cache holds, learnt from a run of two tokens and from the cache's own rules."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.capture.shallow_copy import device_of
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.hf.internals import CACHE_KEY, choose_traceable_code
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.torch_private import TorchDispatchMode, tree_leaves, tree_map_only

_TOKENS = 2
_LARGE = 2**20


def held_bytes(layer: Any) -> int:
    """In one layer of a transformers cache. A layer that reads another's keys holds nothing."""
    parts = tree_leaves([getattr(layer, name, None) for name in ("keys", "values", "compressed_states")])
    return sum(part.nbytes for part in parts if part is not None)


def state_bytes(layer: Any) -> int:
    """The same for the states of a hybrid's mixers."""
    parts = tree_leaves([getattr(layer, name, None) for name in ("conv_states", "recurrent_states")])
    return sum(part.nbytes for part in parts if part is not None)


@dataclass(frozen=True)
class OwnCache:
    layers: list[Any]
    """The layers that hold something, after the short run."""
    state_bytes: int
    """Of one row."""

    @classmethod
    def of(cls, model: nn.Module) -> "OwnCache | None":
        """None for a model that does not run with a cache of this version of transformers."""
        try:
            cache = _short_run(model)[CACHE_KEY]
            cache = getattr(cache, "self_attention_cache", cache)  # Some decoders leave room for an encoder.
            layers = [layer for layer in cache.layers if held_bytes(layer)]
        except Exception:  # Models with their own code reject the argument, or the cache, in many ways.
            return None
        return cls(layers, sum(map(state_bytes, cache.layers))) if layers else None

    def bytes_by_layer(self, length: int, batch: int) -> list[int]:
        return [held_bytes(_filled(layer, length, batch)) for layer in self.layers]


def _filled(layer: Any, length: int, batch: int) -> Any:
    """A copy of the layer that has been given `length` tokens without contents. It drops what its window drops."""

    def blank(like: Tensor, slots: int) -> Tensor:
        return torch.empty(batch, *like.shape[1:-2], slots, like.shape[-1], dtype=like.dtype, device="meta")

    tokens = length * layer.get_seq_length() // _TOKENS  # A model that loops may write a layer more than once.
    filled = copy.copy(layer)
    filled.compressed_states = {}  # Two tokens do not show how many share an entry there.
    filled.keys = blank(layer.keys, 0)
    filled.values = blank(layer.values, 0)
    filled.update(blank(layer.keys, tokens), blank(layer.values, tokens))
    return filled


def _short_run(model: nn.Module) -> Any:
    device = device_of(model)
    ids = torch.zeros(1, _TOKENS, dtype=torch.long, device=device)
    with trial_copy(model) as clone, without_autocast(device):
        if not any(weight.is_meta for weight in model.parameters()):
            return clone(ids, use_cache=True)
        choose_traceable_code(clone)
        with _SkipAbsentWeights():
            return clone(ids, use_cache=True)


class _SkipAbsentWeights(TorchDispatchMode):
    """In the copy of a model without weights each is one zero, expanded, which a product would copy out in full."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or not any(map(_is_absent, tree_leaves(args))):
            return op(*args, **kwargs or {})
        shapes = op(*tree_map_only(Tensor, lambda x: x.to("meta"), args), **kwargs or {})
        return tree_map_only(Tensor, _zeros, shapes)


def _is_absent(x: Any) -> bool:
    return isinstance(x, Tensor) and x.numel() > _LARGE and x.untyped_storage().nbytes() == x.itemsize


def _zeros(like: Tensor) -> Tensor:
    zeros = torch.zeros((), dtype=like.dtype).expand(like.shape)
    return zeros if like.numel() > _LARGE else zeros.contiguous()
