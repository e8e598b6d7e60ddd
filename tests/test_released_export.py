"""An export that the first release wrote is still accepted, and still runs in the example."""

import runpy
from itertools import islice

import pytest
import torch

from attnrewrite import InputError
from attnrewrite.exporting import check_export
from tests.data.released import PASSES, small_model
from tests.helpers import ROOT, kept_tokens_logits

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

FOLDER = ROOT / "tests" / "released" / "export"
"""From `attnrewrite.export(small_model(), {"window": {"size": 12, "sinks": 4}, "buckets": {"size": 32}}, FOLDER)`."""


def test_it_passes_todays_check():
    stages = {comparison.stage for comparison in check_export(small_model(), None, FOLDER)}
    assert stages == {"prefill", "decode", "bucket change", "past the window", "padded batch"}


def test_the_example_generates_from_it():
    model = small_model()
    row = list(range(3, 33))
    example = runpy.run_path(str(ROOT / "examples" / "onnx_generate.py"))["Model"](FOLDER)
    for token in islice(example.generate(row.copy()), 40):
        assert token == kept_tokens_logits(model, torch.tensor(row), len(row) - 1, 4, 12).argmax()
        row.append(token)


def test_an_export_with_passes_still_asks_for_them():
    folder = FOLDER.with_name("export_with_passes")
    assert check_export(small_model(), None, folder, passes=PASSES)
    with pytest.raises(InputError, match="passes that were not given: mask"):
        check_export(small_model(), None, folder)
