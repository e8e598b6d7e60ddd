"""Native code for a CPU. Inductor's toolchain builds it, and a copy on disk spares later starts even that toolchain."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from attnrewrite.disk_cache import Entry, this_processor
from attnrewrite.torch_private import CPP_PREFIX, build_cpp, cpp_compiler, load_built
from attnrewrite.tracing_lock import TRACING

listener: ContextVar[Callable[["Kernel | None", tuple[Any, ...]], None] | None] = ContextVar("listener", default=None)
"""Hears of each call of native code in its thread: the kernel and its arguments, or None if it is not a Kernel."""


class Kernel:
    """The function `kernel` of a library. It takes tensors for its pointers."""

    def __init__(self, module: Any) -> None:
        self.function = module.kernel
        self.library = ctypes.CDLL(module.__file__)

    def __call__(self, *arguments: Any) -> None:
        if listen := listener.get():
            listen(self, arguments)
        self.function(*arguments)

    @cached_property
    def address(self) -> int:
        return ctypes.cast(self.library.kernel, ctypes.c_void_p).value or 0


def own_kernel(parameters: Sequence[str], source: str) -> Kernel:
    """With torch's vector types in scope."""
    return load_kernel(parameters, f"{CPP_PREFIX}\n{source}")


def load_kernel(parameters: Sequence[str], source: str) -> Kernel:
    with TRACING:  # Inductor's caches and settings belong to the process.
        return _loaded(tuple(parameters), source)


@cache
def _loaded(parameters: tuple[str, ...], source: str) -> Kernel:
    entry = Entry("kernel", toolchain(), parameters, source)
    if entry.read():
        with suppress(ImportError, OSError):  # Its folder may not allow code to run.
            return Kernel(load_built(str(entry.path)))
    module = build_cpp(parameters, source)
    entry.write(Path(module.__file__).read_bytes())
    return Kernel(module)


def toolchain() -> Any:
    """What decides the machine code of a source."""
    settings = {name: x for name, x in os.environ.items() if name.startswith(("TORCHINDUCTOR_", "CXX", "ATEN_CPU"))}
    settings.pop("TORCHINDUCTOR_CACHE_DIR", None)  # Inductor sets it as it is imported.
    return this_processor(), sorted(settings.items())


def has_compiler() -> bool:
    try:
        return bool(cpp_compiler())
    except RuntimeError:
        return False
