import gc
import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import count

import pytest
import torch

# Must precede the first import of Triton, which transformers may trigger.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        from triton.runtime.interpreter import interpreter_builder

        # The interpreter checks every sum and product of integers for overflow, slowly, and then drops the result.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
os.environ.pop("QUANT_CONFIG", None)
# One folder for the run, which the workers and the commands that tests start inherit.
if "ATTNREWRITE_DISK_CACHE" not in os.environ:
    _DISK_CACHE = tempfile.TemporaryDirectory(prefix="attnrewrite-tests-")
    os.environ["ATTNREWRITE_DISK_CACHE"] = _DISK_CACHE.name

import transformers
from hypothesis import HealthCheck, settings

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also run the cases that first_cases leaves out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all_cases") and "ATTNREWRITE_SWEEP" not in os.environ and not torch.cuda.is_available():
        counts = defaultdict(count)
        limits = ((item, item.get_closest_marker("first_cases")) for item in items)
        items[:] = [x for x, most in limits if not most or next(counts[x.nodeid.partition("[")[0]]) < most.args[0]]


def pytest_collection_finish():
    """Tracing makes millions of small objects, and each full collection would walk all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report what is left at exit as leaks.


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with a byte-level tokenizer and a chat template, saved as users' models are."""
    from tests.helpers import save_with_tokenizer
    from tests.tiny_models import tiny_model

    return save_with_tokenizer(tiny_model("llama", vocab_size=259), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def _captured():
    return {}


@pytest.fixture
def capture_each_model_once(monkeypatch, _captured):
    """Capture takes most of a compile's time, and depends on neither the backend nor the passes."""
    from attnrewrite.plan import planner
    from attnrewrite.training import uncached

    recognize, recognize_again = planner.recall_or_recognize, uncached.recognize

    def remembered(request, rules, afresh):
        key = (request.model, next(request.model.parameters()).dtype, request.length, request.embedded is None)
        if key not in _captured:
            _captured[key] = recognize(request, rules, afresh)
        return _captured[key]

    def remembered_for_training(request, rules):
        key = (request.model, request.length, request.embedded is None, request.training, request.outputs)
        if key not in _captured:
            _captured[key] = recognize_again(request, rules)
        return _captured[key]

    monkeypatch.setattr(planner, "recall_or_recognize", remembered)
    monkeypatch.setattr(uncached, "recognize", remembered_for_training)


@pytest.fixture
def only_our_kernels(monkeypatch):
    """Inductor would take many seconds for the code around them."""
    monkeypatch.setattr("attnrewrite.backends.lowering.fused", lambda graph, *_: graph)
