"""Replays the decode step as a CUDA graph. A step is hundreds of tiny launches.

There is one graph for each cache or pool, number of rows and bucket. Lengths, page tables and slots are its inputs.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Executable, Step

_STEPS_BEFORE_CAPTURE = 2
"""These compile the kernels. They also keep beam search, whose cache moves at every step, from capturing in vain."""
_MOST_GRAPHS = 512


@dataclass
class _Captured:
    graph: Any
    inputs: list[Tensor]
    logits: Tensor


class Replay:
    def __init__(self, execute: Executable, device: torch.device) -> None:
        self.execute = execute
        self.device = device
        self.captured: OrderedDict[Any, _Captured] = OrderedDict()
        self.pool = torch.cuda.graph_pool_handle()
        self.outputs: dict[int, Tensor] = {}
        """By size. Graphs share them, since a pool meets hundreds of shapes and each would keep its logits."""
        self.recent = threading.local()
        # The graphs share one pool of memory, so one at a time runs, and its logits are copied before the next.
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        with torch.cuda.device(self.device):
            if step.width > 1:
                return self.execute(tokens, positions, keep, step, *stores)
            inputs = [tokens, positions, keep, *_numbers(step)]
            key = (
                step.bucket,
                *(tensor.shape for tensor in inputs),
                *(pages.capacity for pages in step.pages.values()),
                *((store.data_ptr(), store.shape[2]) for store in stores),
            )
            repeats = self.recent.repeats + 1 if getattr(self.recent, "key", None) == key else 0
            self.recent.key = key
            self.recent.repeats = repeats
            if key not in self.captured and repeats < _STEPS_BEFORE_CAPTURE:
                return self.execute(tokens, positions, keep, step, *stores)
            with self.lock:
                return self._replay(key, inputs, step, stores)

    def _replay(self, key: Any, inputs: list[Tensor], step: Step, stores: tuple[Tensor, ...]) -> Tensor:
        if key not in self.captured:
            self.captured[key] = self._capture(inputs, step, stores)
            if len(self.captured) > _MOST_GRAPHS:
                self.captured.popitem(last=False)
        self.captured.move_to_end(key)
        captured = self.captured[key]
        self.finished.wait()
        for fixed, given in zip(captured.inputs, inputs, strict=True):
            fixed.copy_(given)
        captured.graph.replay()
        logits = captured.logits.clone()
        self.finished.record()
        return logits

    def _capture(self, inputs: list[Tensor], step: Step, stores: tuple[Tensor, ...]) -> _Captured:
        with torch.inference_mode(False), torch.no_grad():
            tokens, positions, keep, *numbers = fixed = [tensor.clone() for tensor in inputs]
            fixed_step = _with_numbers(step, numbers)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                logits = self._in_shared_output(self.execute(tokens, positions, keep, fixed_step, *stores))
        return _Captured(graph, fixed, logits)

    def _in_shared_output(self, logits: Tensor) -> Tensor:
        size = 1 << (logits.numel() - 1).bit_length()
        if size not in self.outputs:
            self.outputs[size] = logits.new_empty(size)
        return self.outputs[size][: logits.numel()].view(logits.shape).copy_(logits)


def _numbers(step: Step) -> list[Tensor]:
    """All that the kernels of a decode step read from the host. No row of one token waits, so there is no chunk."""
    return [step.extents, *(tensor for table in step.tables.values() for tensor in (table.on_device, table.slots))]


def _with_numbers(step: Step, numbers: list[Tensor]) -> Step:
    """A copy of the step whose `_numbers` are these."""
    step = replace(step, memo={})
    step.extents = numbers[0]
    for table, on_device, slots in zip(step.tables.values(), numbers[1::2], numbers[2::2], strict=True):
        table.on_device = on_device
        table.slots = slots
    return step
