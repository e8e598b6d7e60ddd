"""Whether an engine's steps still succeed, and still end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MOST_FAILURES = 3
LEAST_PATIENCE = 60.0


class Pulse:
    """The engine's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self.failures = 0
        """Of the latest steps, in a row."""
        self._began: float | None = None
        self._patience = 0.0
        """A slow machine earns more than the least, by the steps that it has ended."""

    @property
    def trouble(self) -> str | None:
        began, patience = self._began, max(self._patience, LEAST_PATIENCE)
        if began is not None and time.monotonic() - began > patience:
            return f"a step has not ended for {patience:.0f} seconds"
        return f"the last {self.failures} steps have failed" if self.failures >= MOST_FAILURES else None

    @contextmanager
    def step(self) -> Iterator[None]:
        self._began = began = time.monotonic()
        try:
            yield
        except BaseException:
            self.failures += 1
            raise
        finally:
            self._began = None
        self.failures, self._patience = 0, max(self._patience, 10 * (time.monotonic() - began))

    @contextmanager
    def warming(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._patience = max(self._patience, 2 * (time.monotonic() - began))
