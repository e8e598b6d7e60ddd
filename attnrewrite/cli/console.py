"""Results go to stdout and everything else to stderr. No text is ever read as markup."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Without the control characters through which text could drive a terminal."""
    return _CONTROL.sub("", text)


def write(text: str) -> None:
    sys.stdout.write(plain(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def note(text: str, style: str = "dim", end: str = "\n") -> None:
    stderr.print(plain(text), style=style, soft_wrap=True, end=end)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def table(*columns: str, numbers: int = 0) -> Table:
    """The last `numbers` columns are aligned right."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        result.add_column(column, justify="right" if index >= len(columns) - numbers else "left", overflow="fold")
    return result


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of (stage, done, total). Without a terminal, each stage prints one line."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    tasks: dict[str, Any] = {}
    with Progress(*columns, console=stderr, redirect_stdout=False) as bar:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage)
            bar.update(tasks[stage], completed=done, total=total)

        yield update
