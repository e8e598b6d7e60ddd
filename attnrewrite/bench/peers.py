"""The ways to run a model in transformers itself, as contenders for `bench`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache

from attnrewrite.analysis.own_cache import held_bytes, state_bytes
from attnrewrite.hf.internals import CACHE_KEY


class Eager:
    name = "transformers"

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.decode: Any = model

    def _cache(self, batch: int, length: int) -> Any:
        return DynamicCache(config=self.model.config)

    def start(self, ids: Tensor, room: int) -> tuple[Tensor, Any]:
        cache = self._cache(len(ids), ids.shape[1] + room)
        return self.model(ids, use_cache=True, logits_to_keep=1, **{CACHE_KEY: cache}).logits, cache

    def step(self, token: Tensor, cache: Any) -> Tensor:
        logits: Tensor = self.decode(token, use_cache=True, **{CACHE_KEY: cache}).logits
        return logits

    def cache_bytes(self, cache: Any) -> int:
        return sum(held_bytes(layer) + state_bytes(layer) for layer in cache.layers)


class StaticCompiled(Eager):
    """A static cache and a compiled decode step, as `generate(cache_implementation="static")` sets up on a GPU."""

    name = "static + compile"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        mode = "reduce-overhead" if self.model.device.type == "cuda" else None
        self.decode = torch.compile(model.__call__, mode=mode)
        self.kept: dict[tuple[int, ...], Any] = {}

    def _cache(self, batch: int, length: int) -> Any:
        # Its CUDA graphs hold the cache's addresses, so generate reuses the cache too.
        if (key := (batch, length)) not in self.kept:
            self.kept = {key: StaticCache(config=self.model.config, max_cache_len=length)}
        self.kept[key].reset()
        return self.kept[key]
