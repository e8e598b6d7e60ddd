"""Builds C++ for this CPU in the background. A copy of each library on disk spares later starts the compiler."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from attnrewrite.errors import BackendUnavailable
from attnrewrite.support.disk_cache import Entry, make_room, this_processor
from attnrewrite.support.torch_private import CPP_PREFIX, TRACING, cpp_command

_MOST_AT_ONCE = 8


class BuildFailed(BackendUnavailable):
    pass


def obstacle() -> str | None:
    """Why this machine cannot build the kernels, if that is plain without a try."""
    if sys.platform == "win32":
        return "the kernels are not written for Windows and MSVC"
    if platform.machine() == "x86_64" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "this processor has no AVX2"
    if not shutil.which(compiler := os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")):
        return f"there is no C++ compiler ({compiler})"
    return None


def toolchain() -> Any:
    """What decides the machine code of a source."""
    settings = {name: x for name, x in os.environ.items() if name.startswith(("TORCHINDUCTOR_", "CXX", "ATEN_CPU"))}
    settings.pop("TORCHINDUCTOR_CACHE_DIR", None)  # Inductor sets it as it is imported.
    return this_processor(), sorted(settings.items())


def library(source: str, with_torch: bool = True) -> Future[ctypes.CDLL]:
    """`with_torch` puts torch's vector types in scope."""
    with TRACING:  # Inductor's settings belong to the process.
        return _library(source, with_torch, repr(toolchain()))


@cache
def _library(source: str, with_torch: bool, tools: str) -> Future[ctypes.CDLL]:
    entry = Entry("kernel", tools, source)
    if entry.read():
        with suppress(OSError):  # Its folder may not allow code to run.
            ready: Future[ctypes.CDLL] = Future()
            ready.set_result(ctypes.CDLL(str(entry.path)))
            return ready
    header = _precompiled_header(tools) if with_torch else None
    return _workers().submit(_build, source, header, _command(tools), entry)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE), "attnrewrite-build")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="attnrewrite-")


@cache
def _command(tools: str, precompiling: bool = False) -> list[str]:
    try:
        return cpp_command(precompiling)
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        raise BuildFailed(f"the C++ compiler does not work ({error!s:.200})") from error


@cache
def _precompiled_header(tools: str) -> Future[Path]:
    """The name under which a source includes it. torch's headers take several times as long as any kernel."""
    kept = Entry("gch", tools, _command(tools)).path or Path(_scratch().name, f"{hash(tools)}.gch")

    def precompile(command: Sequence[str]) -> Path:
        with suppress(BuildFailed, OSError), tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            if not kept.exists():
                _run(command, CPP_PREFIX, Path(folder, "header")).replace(kept)
            kept.touch()
            make_room()
        return kept.with_suffix("")

    return _workers().submit(precompile, _command(tools, precompiling=True))


def _build(source: str, header: Future[Path] | None, command: Sequence[str], entry: Entry) -> ctypes.CDLL:
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    (path := folder / "kernel.cpp").write_text(source.replace(f"#include <torch/csrc/inductor/{CPP_PREFIX.name}>", ""))
    try:
        built = _run([*command, *(["-include", str(header.result())] if header else [])], path, folder / "kernel.so")
    except BuildFailed:
        if header is None:
            raise
        # The precompiled one may be gone, or be another compiler's.
        built = _run([*command, "-include", str(CPP_PREFIX)], path, folder / "kernel.so")
    entry.write(built.read_bytes())
    try:
        return ctypes.CDLL(str(built))
    except OSError as error:
        raise BuildFailed(f"a kernel cannot be loaded ({error})") from None


def _run(command: Sequence[str], source: Path, result: Path) -> Path:
    words = [{"SOURCE": str(source), "RESULT": str(result)}.get(word, word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr)
        raise BuildFailed(f"the C++ compiler fails on a kernel ({cause.strip()[-200:]})")
    return result
