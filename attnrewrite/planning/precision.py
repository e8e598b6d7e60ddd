"""What is FP8 in each layer, and with which scales."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import nn

from attnrewrite.errors import PlanError
from attnrewrite.ir.reference import SMALLEST_SCALE
from attnrewrite.passes.fp8 import LayerFp8
from attnrewrite.plan import Fp8
from attnrewrite.planning.calibration import Magnitudes, load_calibration
from attnrewrite.planning.layers import Layer
from attnrewrite.planning.quant_config import OPS, QuantConfig

_HEADROOM = 2.0
"""FP8 is a floating-point format, so room for values beyond those of the calibration text costs almost no precision."""


def from_plan(fp8: Fp8, model: nn.Module, layers: Sequence[Layer], fp8_max: float) -> list[LayerFp8]:
    kv, attention = fp8.kv is not False, bool(fp8.attention)
    ops = {op: kv if kind == "KVCache" else attention for op, kind in OPS.items()}
    if fp8.scales in (None, "dynamic"):
        return [_layer(ops) for _ in layers]

    def scales(largest: list[float]) -> list[float]:
        # A head that was all zeros says nothing about its range.
        return [max((value or max(largest) or 1.0) * _HEADROOM / fp8_max, SMALLEST_SCALE) for value in largest]

    return [_layer(ops, measured, scales) for measured in load_calibration(str(fp8.scales), model, layers).layers]


def from_quant_config(
    config: QuantConfig, fp8: Fp8, model: nn.Module, layers: Sequence[Layer], fp8_max: float
) -> list[LayerFp8]:
    chosen = [{op: config.admits(layer.module, op) for op in OPS} for layer in layers]
    for key, kind in (("kv", "KVCache"), ("attention", "Matmul")):
        in_config = any(ops[op] for ops in chosen for op in OPS if OPS[op] == kind)
        if getattr(fp8, key) not in (None, in_config):
            raise PlanError(
                f"fp8.{key} = {str(not in_config).lower()} conflicts with {config.path}, which "
                f"{'quantizes' if in_config else 'leaves out'} {kind} modules. "
                "Remove the key, or change the file's lists."
            )
    measures = config.rounding not in ("unit", "single", "dynamic")
    if fp8.scales and (config.rounding != "dynamic" if fp8.scales == "dynamic" else not measures):
        raise PlanError(
            f"fp8.scales = {fp8.scales!r} conflicts with scale_method {config.method} in {config.path}. Remove one."
        )
    if config.rounding == "dynamic":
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
