"""Saved caches: safetensors files that name the model and the plan they belong to."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from attnrewrite.errors import InputError
from attnrewrite.files import PathLike, replacing
from attnrewrite.identity import model_name, weights_digest
from attnrewrite.passes.base import Pass
from attnrewrite.passes.fp8 import Quantize
from attnrewrite.passes.parallel import Shard
from attnrewrite.passes.window import SlideWindow
from attnrewrite.runtime.cache import Cache, State
from attnrewrite.runtime.layout import Layout

FORMAT, FORMAT_VERSION = "attnrewrite-cache", "1"


@dataclass
class Owner:
    """What decides the contents of a cache. The backend, buckets and fusion do not."""

    model: nn.Module
    passes: Sequence[Pass]
    horizon: int | None
    fp8_max: float

    @cached_property
    def digests(self) -> dict[str, str]:
        # Spelled out, so that the digests of saved files survive a change to the passes' fields.
        window = [[p.spans, p.sinks, p.cache_positions] for p in self.passes if isinstance(p, SlideWindow)]
        layers = (layer for p in self.passes if isinstance(p, Quantize) for layer in p.layers)
        fp8 = [[x.k_cache, x.v_cache, x.matmul_qk, x.matmul_av, x.q_scales, x.k_scales, x.v_scales] for x in layers]
        fp8 += [[self.fp8_max]] if fp8 else []
        shard = [[p.ranks, p.rank] for p in self.passes if isinstance(p, Shard)]
        plan = hashlib.sha256(json.dumps([window, fp8, self.horizon, shard]).encode()).hexdigest()
        return {"model": weights_digest(self.model), "plan": plan}


def _names(layout: Layout) -> list[list[str]]:
    return [[f"{index}.{name}" for name, _, _ in store.parts] for index, store in enumerate(layout.stores)]


def _checksum(tensors: dict[str, Tensor], counts: str) -> str:
    digest = hashlib.sha256(counts.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_cache(path: PathLike, layout: Layout, state: State) -> None:
    longest, owner = max(state.lengths), layout.owner
    tensors = {
        name: tensor[:, :, :longest].contiguous().cpu()
        for names, store in zip(_names(layout), state.stores, strict=True)
        for name, tensor in zip(names, store, strict=True)
    }
    counts = json.dumps({"lengths": state.lengths, "columns": state.columns, "real_columns": state.real_columns})
    header = {"format": FORMAT, "version": FORMAT_VERSION, "name": model_name(owner.model), **owner.digests}
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, header | {"counts": counts, "checksum": _checksum(tensors, counts)})
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from None


def load_cache(path: PathLike, layout: Layout) -> Cache:
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            header: Any = file.metadata() or {}
            _check_header(path, header, layout.owner)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InputError(f"cannot read the cache {path}: {error}") from None
    except SafetensorError as error:
        raise InputError(f"the cache {path} is cut off, damaged or not a safetensors file ({error})") from None
    if header.get("checksum") != _checksum(tensors, header.get("counts", "")):
        raise InputError(f"the cache {path} is damaged: its contents do not match its checksum")

    counts = json.loads(header["counts"])
    lengths = tuple(counts["lengths"])
    layout.check_fits(max(lengths))
    stores = []
    for store, names in zip(layout.stores, _names(layout), strict=True):
        if any(name not in tensors or tensors[name].shape[1] != store.heads for name in names):
            raise InputError(f"the cache {path} was saved under another plan, with another gqa.mode. Use that plan.")
        stores.append(
            layout.resized(store, tuple(tensors[name] for name in names), layout.slots(store, max(lengths)), lengths)
        )
    cache = Cache(layout, len(lengths))
    overwritten = any(store[0].shape[2] < max(lengths) for store in stores)
    cache._state = State(tuple(stores), lengths, counts["columns"], counts["real_columns"], None, overwritten)
    return cache


def _check_header(path: PathLike, header: dict[str, str], owner: Owner) -> None:
    if header.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved cache. Write one with cache.save().")
    if header.get("version") != FORMAT_VERSION:
        raise InputError(f"{path} has format version {header.get('version')}, and this release reads {FORMAT_VERSION}")
    if header.get("model") != owner.digests["model"]:
        raise InputError(
            f"the cache {path} belongs to another model ({header.get('name')}), or to other weights or another dtype"
        )
    if header.get("plan") != owner.digests["plan"]:
        raise InputError(
            f"the cache {path} was saved under another plan, with another window, FP8 setting or rank. Use that plan."
        )
