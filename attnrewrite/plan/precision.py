"""What is FP8 in each layer, and with which scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import PlanError
from attnrewrite.ir.codecs import SMALLEST_SCALE
from attnrewrite.plan.calibration import Magnitudes, load_calibration
from attnrewrite.plan.quant_config import FUSED, OPS, QuantConfig

_HEADROOM = 2.0
"""FP8 is a floating-point format, so room for values beyond those of the calibration text costs almost no precision."""


@dataclass(frozen=True)
class LayerFp8:
    """What is FP8 in one layer. Scales have one entry a query head; without them, each token gets its own."""

    k_cache: bool = True
    v_cache: bool = True
    matmul_qk: bool = False
    matmul_av: bool = False
    q_scales: tuple[float, ...] = ()
    k_scales: tuple[float, ...] = ()
    v_scales: tuple[float, ...] = ()
    probability_scales: tuple[float, ...] = ()


class Wishes(NamedTuple):
    """The plan's keys `fp8.kv`, `fp8.attention` and `fp8.scales`."""

    kv: bool | None
    attention: bool | None
    scales: str | None


def from_plan(fp8: Wishes, model: nn.Module, layers: Sequence[Layer], fp8_max: float) -> list[LayerFp8]:
    kv, attention = fp8.kv is not False, bool(fp8.attention)
    ops = {op: kv if kind == "KVCache" else attention for op, kind in OPS.items()}
    if fp8.scales in (None, "dynamic"):
        return [_layer(ops) for _ in layers]

    def scales(largest: list[float]) -> list[float]:
        # A head that was all zeros says nothing about its range.
        return [max((value or max(largest) or 1.0) * _HEADROOM / fp8_max, SMALLEST_SCALE) for value in largest]

    return [_layer(ops, measured, scales) for measured in load_calibration(str(fp8.scales), model, layers).layers]


def from_quant_config(
    config: QuantConfig, fp8: Wishes, model: nn.Module, layers: Sequence[Layer], fp8_max: float
) -> list[LayerFp8]:
    _check_setting(config, layers[0].dtype, fp8_max)
    chosen = [_admitted(config, layer.module, fp8.attention) for layer in layers]
    for key, kind in (("kv", "KVCache"), ("attention", "Matmul")):
        in_config = any(ops[op] for ops in chosen for op in OPS if OPS[op] == kind)
        if getattr(fp8, key) not in (None, in_config):
            raise PlanError(
                f"fp8.{key} = {str(not in_config).lower()} conflicts with {config.path}, which "
                f"{'quantizes' if in_config else 'leaves out'} {kind} modules. "
                f"Remove the key, or {'the file' if config.dynamic else 'change the lists in the file'}."
            )
    measures = not config.dynamic and config.rounding not in ("unit", "single")
    if fp8.scales and (not config.dynamic if fp8.scales == "dynamic" else not measures):
        raise PlanError(
            f"fp8.scales = {fp8.scales!r} conflicts with scale_method {config.method} in {config.path}. Remove one."
        )
    if config.dynamic:
        return [_layer(ops) for ops in chosen]

    if not measures:
        measured = [Magnitudes(*[[1.0] * layer.spec.heads] * 4) for layer in layers]
    elif fp8.scales or Path(config.stats).exists():
        measured = load_calibration(fp8.scales or config.stats, model, layers).layers
    else:
        raise PlanError(
            f"{config.path} says QUANTIZE, but nothing has been measured: {config.stats} does not exist. "
            "Run first with a MEASURE file, "
            "as in `attnrewrite calibrate MODEL --text FILE --quant-config measure.json`."
        )

    def one_for_the_tensor(largest: list[float]) -> list[float]:
        return [config.scale(max(largest), fp8_max)] * len(largest)

    return [_layer(ops, seen, one_for_the_tensor) for ops, seen in zip(chosen, measured, strict=True)]


def _check_setting(config: QuantConfig, dtype: torch.dtype, fp8_max: float) -> None:
    if config.dtype not in (None, dtype):
        raise PlanError(
            f"{config.path} has an hp_dtype of {config.dtype}, and the model computes in {dtype}. "
            "Load the model in that dtype, or remove the key."
        )
    if (config.fp8_max or fp8_max) > fp8_max:
        raise PlanError(
            f"{config.path} has a device_for_scales whose FP8 values reach {config.fp8_max:g}, "
            f"and this card's end at {fp8_max:g}. Remove the key."
        )


def _admitted(config: QuantConfig, module: str, attention: bool | None) -> dict[str, bool]:
    """optimum-habana runs two matmuls by default, or one fused module under a flag that is not in the file."""
    ops = {op: config.admits(module, op) for op in OPS}
    matmuls = [op for op, kind in OPS.items() if kind == "Matmul"]
    fused = config.admits(module, FUSED)
    if not config.lists(module, FUSED) or all(ops[op] == fused for op in matmuls):
        return ops
    if attention is None:
        raise PlanError(
            f"{config.path} {'admits' if fused else 'blocks'} ModuleFusedSDPA and not the Matmul modules of {module}, "
            "and here they are one attention. Treat them alike in the file, or choose with fp8.attention."
        )
    return ops | dict.fromkeys(matmuls, fused) if attention == fused else ops


def _layer(
    ops: dict[str, bool], measured: Magnitudes | None = None, scales: Callable[[list[float]], list[float]] = list
) -> LayerFp8:
    flags = ops["k_cache"], ops["v_cache"], ops["matmul_qk"], ops["matmul_av"]
    if measured is None:
        return LayerFp8(*flags)
    by_query_head = (
        tuple(scale for scale in scales(largest) for _ in range(len(measured.q) // len(largest)))
        for largest in (measured.q, measured.k, measured.v, measured.probabilities)
    )
    return LayerFp8(*flags, *by_query_head)
