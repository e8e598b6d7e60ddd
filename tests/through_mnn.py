"""`make mnn-check`: converts an ONNX export with MNN, and holds it to the export's own check through decode."""

import subprocess
import sys
import tempfile
from pathlib import Path

import MNN
import numpy as np
import torch

import attnrewrite
from attnrewrite.exporting.checking import compare
from attnrewrite.exporting.manifest import Manifest
from tests.tiny_models import tiny_model

PLAN = {"window": {"size": 60, "sinks": 4, "positions": "absolute"}, "buckets": {"size": 32}}


def through_mnn(folder, interface):
    options = ["-f", "ONNX", "--modelFile", folder / "model.onnx", "--MNNModel", folder / "model.mnn"]
    convert = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    subprocess.run([sys.executable, "-c", convert, *options], check=True, stdout=subprocess.DEVNULL)
    inputs, outputs = ([port.name for port in ports] for ports in (interface.inputs, interface.outputs))
    module = MNN.nn.load_module_from_file(str(folder / "model.mnn"), inputs, outputs)

    def variable(tensor):
        kind, dtype = (MNN.expr.float, np.float32) if tensor.is_floating_point() else (MNN.expr.int, np.int32)
        return MNN.expr.const(np.ascontiguousarray(tensor.numpy(), dtype), list(tensor.shape), MNN.expr.NCHW, kind)

    def run(given):
        results = module.forward([variable(given[name]) for name in inputs])
        plain = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
        return {name: torch.tensor(np.array(x.read())) for name, x in zip(outputs, plain, strict=True)}

    return run


if __name__ == "__main__":
    model = tiny_model("llama")
    with tempfile.TemporaryDirectory() as scratch:
        attnrewrite.export(model, PLAN, scratch)
        interface = Manifest.load(Path(scratch)).interface
        print(*compare(through_mnn(Path(scratch), interface), interface, attnrewrite.compile(model, PLAN)), sep="\n")
