"""Cuts a ragged step into tiles, and times other tiles on the card, of which it keeps the quickest on disk."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import astuple, replace
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.latent import Chosen
from attnrewrite.backends.pages import spread
from attnrewrite.backends.triton.moves import Moves
from attnrewrite.backends.triton.target import Target, Tiles
from attnrewrite.support.devices import to_device
from attnrewrite.support.disk_cache import Entry

_CLEARLY_FASTER, _MOST_ERROR = 0.97, 0.02
_Kernel = tuple[Target, str, bool]
_known: dict[_Kernel, Tiles] = {}
_tuned: ContextVar[dict[_Kernel, str] | None] = ContextVar("tuned", default=None)

LONGEST_SHORT_ROW = 16
"""Up to this many tokens a row is bound by memory, so the heads of a group share its tiles and its keys are split."""


@contextmanager
def tuning() -> Iterator[dict[_Kernel, str]]:
    """Each kernel is tuned on its first launch in the block. Yields a dict that gains a line for each."""
    found: dict[_Kernel, str] = {}
    token = _tuned.set(found)
    try:
        yield found
    finally:
        _tuned.reset(token)


def best_tiles(
    target: Target, source: str, is_short: bool, usual: Tiles, run: Callable[[Tiles], None], out: Tensor
) -> Tiles:
    """`run` launches the kernel, which writes to `out`."""
    kernel, tuned = (target, source, is_short), _tuned.get()
    if target.card and tuned is not None and kernel not in tuned:
        _known[kernel], gain = _search(usual, is_short, run, out)
        tuned[kernel] = f"{'decode' if is_short else 'prefill'}: {_known[kernel]}, {gain:.2f} times the usual speed"
        _entry(kernel).write(json.dumps(astuple(_known[kernel])).encode())
    if kernel not in _known:
        content = target.card and _entry(kernel).read()
        _known[kernel] = Tiles(*json.loads(content)) if content else usual
    return _known[kernel]


def _entry(kernel: _Kernel) -> Entry:
    return Entry("tiles", kernel[0].card, version("triton"), *kernel[1:])


def _search(usual: Tiles, is_short: bool, run: Callable[[Tiles], None], out: Tensor) -> tuple[Tiles, float]:
    """One setting at a time, from the best so far, since each try costs a compilation."""
    from triton.runtime.errors import OutOfResources, PTXASError

    run(usual)
    expected = out.float().nan_to_num(0, 0, 0)
    times = {usual: _seconds(lambda: run(usual))}
    settings = {
        "keys": (32, 64),
        "pairs": () if is_short else (64, 128),
        "warps": (4, 8),
        "stages": (2, 3, 5) if is_short else (2, 3),
        "registers": (128,),
    }
    best = usual
    for name, values in settings.items():
        for tiles in [tried for value in values if (tried := replace(best, **{name: value})) not in times]:
            with suppress(OutOfResources, PTXASError):
                run(tiles)
                if (out.float().nan_to_num(0, 0, 0) - expected).norm() <= _MOST_ERROR * expected.norm():
                    times[tiles] = _seconds(lambda: run(tiles))  # noqa: B023
                    best = tiles if times[tiles] < _CLEARLY_FASTER * times[best] else best
    return best, times[usual] / times[best]


def _seconds(launch: Callable[[], None]) -> float:
    """It empties the L2 cache before each launch, which also hides the time that Python takes over one."""
    from triton.testing import do_bench

    return float(do_bench(launch, warmup=10, rep=50, return_mode="median")) / 1e3


def work_of(step: Step, is_short: bool, pack: int, pairs: int, chosen: Chosen | None = None) -> Tensor | None:
    """The tiles of the short rows or of the wide ones, each as `its number in its row * rows + row`. None if none.

    A tile has `pairs` pairs of a token and one of `pack` heads. With `chosen`, those are the rows, whatever their
    widths. All layers share the result.
    """
    if (key := (work_of, is_short, pack, pairs, None if chosen is None else chosen.tobytes())) not in step.memo:
        step.memo[key] = _listed(step, is_short, pack, pairs, chosen)
    return step.memo[key]  # type: ignore[no-any-return]


def has_idle_tiles(step: Step) -> bool:
    """Whether each row gets as many tiles as the widest, since a replayed step reads nothing from the host."""
    return step.width == 1 or Moves in step.memo


def _listed(step: Step, is_short: bool, pack: int, pairs: int, chosen: Chosen | None) -> Tensor | None:
    rows, counts = len(step.counts), np.array(step.counts)
    if is_short and has_idle_tiles(step):
        return torch.arange(rows * -(-step.width * pack // pairs), device=step.device)
    chosen = (counts <= LONGEST_SHORT_ROW) == is_short if chosen is None else chosen
    sizes = np.where(chosen, -(-counts * pack // pairs), 0)
    if not sizes.any():
        return None
    row, tile = spread(np.zeros_like(counts), sizes)
    # Late tokens have the most keys, so they start first.
    order = np.argsort(-(np.array(step.starts)[row] + tile * pairs // pack))
    return to_device((tile * rows + row)[order], step.device)
