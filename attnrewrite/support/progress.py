"""Tells a caller how far a long task is, and a terminal what `compile` is doing."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any, TypeVar

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and their total."""
Item = TypeVar("Item")
_shown: ContextVar[Any] = ContextVar("shown", default=None)


def no_progress(stage: str, done: int, total: int) -> None:
    pass


def tracked(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    progress(stage, len(items), len(items))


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
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(20), bars.TimeElapsedColumn()
    # The file itself, since a trace redirects sys.stderr.
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with bars.Progress(*columns, console=Console(file=sys.stderr), refresh_per_second=2, **options) as bar:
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
