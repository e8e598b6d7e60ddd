"""Keeps a model's attention graph on disk, so that a later start neither traces the model nor runs the rules.

A graph can rest on anything that Python code can read. So it is kept only in a process in which no code has run but
ours and the installed libraries', where the model follows from its config.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from attnrewrite.analysis.recognize import BUILT_IN, recognize
from attnrewrite.capture.trace import TraceRequest
from attnrewrite.errors import Error
from attnrewrite.ir.program import Program
from attnrewrite.ir.serialisation import load_program, save_program
from attnrewrite.patterns.rules import Rule
from attnrewrite.support import disk_cache
from attnrewrite.support.identity import full_digest

_LIBRARY_SETTINGS = ("HF_", "TRANSFORMERS_", "USE_", "TORCH_", "PYTORCH_")
"""How the environment variables begin that the libraries read."""
_PACKAGE_FOLDERS = tuple(sys.path)
"""Read once, since building a kernel imports setuptools, which adds a folder of its own."""


def recall_or_recognize(request: TraceRequest, rules: Sequence[Rule], afresh: bool) -> tuple[Program, bool]:
    """The graph, and whether it came from the disk. It is checked against the model afterwards, like any other."""
    is_known = disk_cache.knows_all_code and tuple(rules) == BUILT_IN and request.embedded is None
    path = _path(request) if is_known else None
    if path and path.exists() and not afresh:
        with suppress(Error, OSError):  # It is damaged, or rests on the values of weights that have changed.
            program = load_program(path, request.model)
            path.touch()
            return program, True
    program = recognize(request, rules)
    if path:
        with suppress(Error):  # As with opaque modules, or a full disk.
            save_program(program, request.model, path)
            disk_cache.make_room()
    return program, False


def _path(request: TraceRequest) -> Path | None:
    model: Any = request.model
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARY_SETTINGS))
    lengths = request.length, request.fixed, request.trial_length
    config = model.config.to_json_string(use_diff=False), model.config.name_or_path
    return disk_cache.Entry("program", config, repr(model), _tensors(model), _installed(model), settings, lengths).path


def _tensors(model: nn.Module) -> list[Any]:
    """A weight's values count only if a proof consulted them, which the saved program checks."""
    weights = [(name, str((x.dtype, x.device, x.shape, x.stride()))) for name, x in model.named_parameters()]
    return weights + [(name, str(x.device), full_digest([x])) for name, x in model.named_buffers()]


def _installed(model: nn.Module) -> list[Any]:
    """Every package's version, and the files of transformers that make this model, which may have been edited."""
    root = Path(transformers.__path__[0])
    homes = {Path(str(sys.modules[type(module).__module__].__file__)).parent for module in model.modules()}
    files = (path for folder in {root, root / "utils", root / "integrations", *homes} for path in folder.glob("*.py"))
    packages = (path.name for folder in _PACKAGE_FOLDERS for path in Path(folder).glob("*.dist-info"))
    return [sorted(packages), sorted((str(x), x.stat().st_size, x.stat().st_mtime_ns) for x in files)]
