"""Calls native code on a CPU. Every argument travels as one word: a tensor's address, an integer or a double."""

import ctypes
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib.resources import files
from typing import Any

from torch import Tensor

from attnrewrite.backends.toolchain import library

listener: ContextVar[Callable[["Kernel | None", tuple[Any, ...]], None] | None] = ContextVar("listener", default=None)
"""Hears of each call of native code in its thread: the kernel and its arguments, or None if it is not a Kernel."""
_skipped: ContextVar[list[Future[Any]] | None] = ContextVar("skipped", default=None)


class Kernel:
    """One function of a library that may still be being built."""

    def __init__(self, built: Future[ctypes.CDLL], name: str) -> None:
        self.built, self.name = built, name

    def __call__(self, *arguments: Any) -> None:
        if (skipped := _skipped.get()) is not None and (skipped or not self.built.done()):
            return skipped.append(self.built)
        if listen := listener.get():
            listen(self, arguments)
        if error := self.function(struct.pack(f"{len(arguments)}q", *words_of(arguments)), len(arguments)):
            raise RuntimeError(error.decode(errors="replace"))

    @cached_property
    def function(self) -> Any:
        """Takes the words' address and their number, and gives the message of an error. Other threads run meanwhile."""
        return ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)((self.name, self.built.result()))

    @cached_property
    def address(self) -> int:
        return ctypes.cast(self.function, ctypes.c_void_p).value or 0


def words_of(arguments: Sequence[Any]) -> list[int]:
    return [x if type(x) is int else x.data_ptr() if isinstance(x, Tensor) else _bits_of(x) for x in arguments]


def _bits_of(number: Any) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0] if isinstance(number, float) else number)


def load_kernels(sources: Sequence[str], with_torch: bool = True) -> list[Kernel]:
    """Each source defines a function `kernel`. They are built as one, since starting the compiler takes the longest."""
    parts = [(files(__package__) / "calls.cpp").read_text()]
    for number, source in enumerate(sources):
        parts.append(re.sub(r"\bvoid\s+kernel\(", f"void kernel_{number}(", source))
        parts.append(f"EXPORT(call_{number}, kernel_{number})")
    built = library("\n".join(parts), with_torch)
    return [Kernel(built, f"call_{number}") for number in range(len(sources))]


def may_skip() -> bool:
    return _skipped.get() is not None


@contextmanager
def without_waiting() -> Iterator[list[Future[Any]]]:
    """From the first kernel that is not built yet, all are skipped, and the list gets their libraries.

    The step's results then mean nothing. But it has asked for all its kernels, which are built side by side.
    """
    token = _skipped.set(skipped := list[Future[Any]]())
    try:
        yield skipped
    except Exception:
        if not skipped:
            raise
    finally:
        _skipped.reset(token)
