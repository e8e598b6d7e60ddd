"""Replays the decode step as a CUDA graph. A step is hundreds of tiny launches.

There is one graph for each bucket and rounded number of rows, whatever the cache. Lengths, page tables, slots and the
places of the stores are its inputs.
"""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnrewrite.backends.base import Executable, Step, numbers_of, with_numbers
from attnrewrite.backends.triton.moves import NO_TOKEN, Moves

_MOST_GRAPHS, _MOST_ROWS = 4096, 512

_ONE_AT_A_TIME = threading.Lock()


def replayed_rows(rows: int) -> int:
    """1, 2 and 4, and then the multiples of 8."""
    return 1 << (rows - 1).bit_length() if rows <= 8 else -(-rows // 8) * 8


@dataclass
class _Captured:
    graph: Any
    inputs: list[Tensor]
    moves: Moves
    logits: Tensor


class CudaGraphs:
    def __init__(self, execute: Executable, device: torch.device) -> None:
        self.execute = execute
        self.capturer = Capturer(device)
        self.captured: OrderedDict[Any, _Captured | None] = OrderedDict()
        """None for a shape that has run once, which compiles its kernels."""
        self.has_failed = False
        self.never_waits = False
        self.outputs: dict[int, Tensor] = {}
        """By size. Graphs share them, since each would otherwise keep its own logits."""
        # The graphs share one pool of memory, so one at a time runs, and its logits are copied before the next.
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        rows = replayed_rows(len(step.counts))
        if step.width > 1 or not len(keep) <= rows <= _MOST_ROWS or self.has_failed:
            return self.execute(tokens, positions, keep, step, *stores)
        step = _with_rows(step, rows)
        inputs = [_filled(tokens, rows, axis=1), _filled(positions, rows), _filled(keep, rows), *numbers_of(step)]
        key = (step.bucket, *(x.shape for x in inputs), *(pages.capacity for pages in step.pages.values()))
        with self.lock:
            return self._run(key, inputs, step, stores)[:, : len(keep)]

    def _run(self, key: Any, inputs: list[Tensor], step: Step, stores: tuple[Tensor, ...]) -> Tensor:
        if key not in self.captured:
            self.captured[key] = None
            if len(self.captured) > _MOST_GRAPHS:
                self.captured.popitem(last=False)
            return self._launch(inputs, step, stores)
        self.captured.move_to_end(key)
        try:
            if not self.never_waits:
                with without_waiting():
                    logits = self._launch(inputs, step, stores)
                self.never_waits = True
                return logits
            captured = self.captured[key] = self.captured[key] or self._capture(inputs, step, stores)
        except RuntimeError as error:
            logits = self._launch(inputs, step, stores)  # It writes the same slots again, or raises the true error.
            self.has_failed = True
            warnings.warn(f"decoding is slower, since it cannot be a CUDA graph: {error}", stacklevel=1)
            return logits
        self.finished.wait()
        for fixed, given in zip(captured.inputs, inputs, strict=True):
            fixed.copy_(given)
        captured.moves.move_to(stores)
        captured.graph.replay()
        logits = captured.logits.clone()
        self.finished.record()
        return logits

    def _launch(
        self, inputs: list[Tensor], step: Step, stores: tuple[Tensor, ...], moves: Moves | None = None
    ) -> Tensor:
        step = with_numbers(step, inputs[3:])
        step.memo[Moves] = moves or Moves(stores)
        return self.execute(inputs[0], inputs[1], inputs[2], step, *stores)

    def _capture(self, inputs: list[Tensor], step: Step, stores: tuple[Tensor, ...]) -> _Captured:
        with torch.inference_mode(False), torch.no_grad():
            fixed, moves = [tensor.clone() for tensor in inputs], Moves(stores)
            with self.capturer.capturing() as graph:
                logits = self._in_shared_output(self._launch(fixed, step, stores, moves))
        return _Captured(graph, fixed, moves, logits)

    def _in_shared_output(self, logits: Tensor) -> Tensor:
        size = 1 << (logits.numel() - 1).bit_length()
        if size not in self.outputs:
            self.outputs[size] = logits.new_empty(size)
        return self.outputs[size][: logits.numel()].view(logits.shape).copy_(logits)


def _with_rows(step: Step, rows: int) -> Step:
    """With empty rows at the end, and a slot for as many tokens as there are rows."""
    if spare := rows - len(step.counts):
        pages = {spec: own._replace(rows=[*own.rows, *[()] * spare]) for spec, own in step.pages.items()}
        step = replace(step, starts=[*step.starts, *[0] * spare], counts=[*step.counts, *[0] * spare], pages=pages)
    for table in step.tables.values():
        table.slots = _filled(table.slots, rows, value=NO_TOKEN)
    return step


def _filled(x: Tensor, size: int, axis: int = 0, value: int = 0) -> Tensor:
    missing = size - x.shape[axis]
    return pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, missing], value=value) if missing else x


class Capturer:
    """For one model. With a stream of its own, it also has its own workspace in cuBLAS."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.generator = torch.cuda.default_generators[self.stream.device.index]
        self.pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def capturing(self) -> Iterator[Any]:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self.stream.wait_stream(usual)
        try:
            with _ONE_AT_A_TIME, torch.cuda.stream(self.stream):
                self._begin(graph)
                try:
                    yield graph
                finally:
                    graph.capture_end()
        except BaseException:
            self.pool = torch.cuda.graph_pool_handle()  # The allocator may still take the old one to be capturing.
            raise
        usual.wait_stream(self.stream)

    def _begin(self, graph: Any) -> None:
        """A capture bars all other use of the generator's state until it has ended well, so it is given a copy."""
        state = self.generator.graphsafe_get_state()
        self.generator.graphsafe_set_state(self.generator.clone_state())
        try:
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
        finally:
            self.generator.graphsafe_set_state(state)


@contextmanager
def without_waiting() -> Iterator[None]:
    """Makes it a RuntimeError for the host to wait for a card, which in a capture would do more harm."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
