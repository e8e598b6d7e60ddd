"""Shows on a terminal what `compile` is doing. The line goes away when it has ended."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any

_shown: ContextVar[Any] = ContextVar("shown", default=None)


class Stage(Enum):
    TRACING = "Tracing the model"
    PLANNING = "Applying the plan"
    LOWERING = "Preparing the backend"
    BUILDING = "Building kernels for later starts too"
    CHECKING = "Checking the result"


@contextmanager
def showing_stages() -> Iterator[None]:
    if _shown.get() or int(os.environ.get("RANK", 0)) or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
    # The file itself, since a trace redirects sys.stderr.
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(file=sys.stderr), refresh_per_second=2, **options) as bar:
        bar.add_task("Compiling", total=len(Stage))
        token = _shown.set(bar)
        try:
            yield
        finally:
            _shown.reset(token)


def reach(stage: Stage, share: float = 0) -> None:
    """`share` is how much of the stage is done."""
    if bar := _shown.get():
        number = list(Stage).index(stage)
        text = f"{stage.value} (step {number + 1} of {len(Stage)})"
        bar.update(bar.task_ids[0], description=text, completed=number + share, refresh=True)
