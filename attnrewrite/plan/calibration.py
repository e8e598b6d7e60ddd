"""The calibration file: the largest magnitudes seen in each layer and head."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass

import torch
from torch import Tensor, nn

from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import InputError, PlanError
from attnrewrite.support.files import FileKind, PathLike, check_version, read_json, write_json
from attnrewrite.support.identity import model_name, sketches_agree, weights_sketch

FORMAT, FORMAT_VERSION = "attnrewrite-calibration", 1
CALIBRATION_FILE = FileKind("a calibration file", lambda path: read_json(path, "the file").get("format") == FORMAT)
_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Magnitudes:
    """`q` and `probabilities` have an entry for each query head, `k` and `v` one for each KV head."""

    q: list[float]
    k: list[float]
    v: list[float]
    probabilities: list[float]


@dataclass(frozen=True)
class Calibration:
    model: str
    sketch: list[float]
    layers: list[Magnitudes]

    @classmethod
    def of(cls, model: nn.Module, layers: Sequence[Layer], largest: Sequence[Tensor]) -> "Calibration":
        if not all(table.isfinite().all() for table in largest):
            raise InputError("the model produced infinite or NaN activations. Calibrate in float32 or bfloat16.")
        measured = []
        for layer, (q, k, v, probabilities) in zip(layers, largest, strict=True):
            group = layer.spec.heads // layer.kv_heads
            measured.append(Magnitudes(q.tolist(), k[::group].tolist(), v[::group].tolist(), probabilities.tolist()))
        return cls(model_name(model), weights_sketch(model), measured)

    def save(self, path: PathLike) -> None:
        write_json(path, {"format": FORMAT, "version": FORMAT_VERSION, **asdict(self)}, CALIBRATION_FILE)


def load_calibration(path: PathLike, model: nn.Module, layers: Sequence[Layer]) -> Calibration:
    content = read_json(path, "the calibration file", PlanError)
    again = "Make one with `attnrewrite calibrate`."
    if content.get("format") != FORMAT:
        raise PlanError(f"{path} is not a calibration file. {again}")
    check_version(path, content.get("version"), FORMAT_VERSION, PlanError)
    try:
        measured = [Magnitudes(**layer) for layer in content["layers"]]
        found = Calibration(str(content["model"]), [float(value) for value in content["sketch"]], measured)
        tables = list(map(astuple, measured))
        sizes = [list(map(len, layer)) for layer in tables]
        intact = all(0 <= value <= _LARGEST for layer in tables for values in layer for value in values)
    except (KeyError, TypeError, ValueError, OverflowError):
        intact = False
    if not intact:
        raise PlanError(f"the calibration file {path} is damaged. {again}")
    expected = [[layer.spec.heads, layer.kv_heads, layer.kv_heads, layer.spec.heads] for layer in layers]
    if sizes != expected or not sketches_agree(found.sketch, weights_sketch(model)):
        raise PlanError(
            f"{path} holds the scales of another model ({found.model}), with other heads or weights. {again}"
        )
    return found
