"""A window's span for each layer and query head, from `window.size` or from a MoA or DuoAttention file."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import PlanError
from attnrewrite.ir.specs import FULL
from attnrewrite.support.files import read_json, read_text
from attnrewrite.support.limits import MOST_SETTINGS_BYTES, MOST_TOKENS, check_count

Spans = tuple[tuple[int, ...], ...]

_MOA_BLOCK = 64
_DUO_GATES = "full_attention_heads.tsv"


class SpanFile(NamedTuple):
    """The plan's keys `window.file`, `window.sinks`, `window.length` and `window.sparsity`."""

    file: str
    sinks: int | None
    length: int | None
    sparsity: float | None


def read_spans(window: SpanFile, layers: Sequence[Layer]) -> tuple[Spans, int]:
    """The spans and the number of sinks."""
    path = Path(window.file).expanduser()
    if not path.exists():
        raise PlanError(f"window.file {path} does not exist")
    is_duo = path.is_dir() or path.name == _DUO_GATES
    sizes, sinks = _duo(path if path.is_dir() else path.parent, window) if is_duo else _moa(path, window)
    return spans_by_head(sizes, layers, str(path)), sinks


def spans_by_head(sizes: Any, layers: Sequence[Layer], source: str) -> Spans:
    """`sizes` is one size, or a list with a size or a list of sizes for each layer."""
    by_layer: Any = sizes if isinstance(sizes, list | tuple) else [sizes] * len(layers)
    if len(by_layer) != len(layers):
        raise PlanError(f"{source} has {len(by_layer)} layers and the model {len(layers)}; give one entry a layer")
    spans = []
    for index, (entry, layer) in enumerate(zip(by_layer, layers, strict=True)):
        heads = entry if isinstance(entry, list | tuple) else [entry] * layer.spec.heads
        if len(heads) not in (layer.spec.heads, layer.kv_heads):
            raise PlanError(
                f"{source} has {len(heads)} heads in layer {index}; give one entry for each of its "
                f"{layer.kv_heads} KV heads or {layer.spec.heads} query heads"
            )
        repeats = layer.spec.heads // len(heads)
        spans.append(tuple(FULL if size == "full" else int(size) for size in heads for _ in range(repeats)))
    return tuple(spans)


def moa_span(alpha: float, beta: float, length: int) -> int:
    """MoA's span, its 64 sinks included (Fu et al., arXiv 2406.14909)."""
    return _MOA_BLOCK * math.ceil(int(max(min(alpha + beta * length, length), 2 * _MOA_BLOCK)) / _MOA_BLOCK)


def _moa(path: Path, window: SpanFile) -> tuple[Any, int]:
    content = read_json(path, "the MoA plan", PlanError)
    if window.length is None or window.sparsity is not None:
        raise PlanError(
            "a MoA plan takes window.length, the prompt length plus the tokens to generate, and no sparsity"
        )
    if window.sinks not in (None, _MOA_BLOCK):
        raise PlanError(f"a MoA plan has {_MOA_BLOCK} sinks; remove window.sinks")
    alphas, betas = (_table(content.get(key), f"{key!r} in {path}") for key in ("alphas", "betas"))
    if alphas.shape != betas.shape:
        raise PlanError(f"{path} has alphas of shape {list(alphas.shape)} and betas of shape {list(betas.shape)}")
    layers = zip(alphas.tolist(), betas.tolist(), strict=True)
    sizes = [[moa_span(*head, window.length) - _MOA_BLOCK for head in zip(*layer, strict=True)] for layer in layers]
    return sizes, _MOA_BLOCK


def _duo(folder: Path, window: SpanFile) -> tuple[Any, int]:
    """DuoAttention (Xiao et al., arXiv 2410.10819). It breaks ties between gates at random; we keep them all full."""
    if window.sparsity is None or window.length is not None:
        raise PlanError("a DuoAttention folder takes window.sparsity, the share of streaming heads, and no length")
    config = read_json(folder / "config.json", "the DuoAttention config", PlanError)
    sinks, recent = (
        check_count(f"{key} in {folder / 'config.json'}", config.get(key), MOST_TOKENS, 0, PlanError)
        for key in ("sink_size", "recent_size")
    )
    lines = read_text(folder / _DUO_GATES, "the DuoAttention gates", PlanError, MOST_SETTINGS_BYTES).splitlines()
    gates = _table([line.split() for line in lines if line.strip()], str(folder / _DUO_GATES)).clamp(0, 1)
    full = (gates >= gates.quantile(float(window.sparsity))) & (window.sparsity < 1)
    # Its streaming heads see `recent` cached keys and the new one.
    sizes = [["full" if keep else recent + 1 for keep in layer] for layer in full.tolist()]
    return sizes, sinks if window.sinks is None else window.sinks


def _table(rows: Any, what: str) -> torch.Tensor:
    try:
        table = torch.tensor([[float(value) for value in row] for row in rows], dtype=torch.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise PlanError(f"{what} must be a table of numbers, a row for each layer: {error}") from None
    if not table.numel() or not table.isfinite().all():
        raise PlanError(f"{what} must be a table of finite numbers, a row for each layer")
    return table
