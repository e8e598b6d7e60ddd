"""Replays the decode step as a CUDA graph, one for each cache and bucket. A step is hundreds of tiny launches."""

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
        self.recent = threading.local()
        # The graphs share one pool of memory, so one at a time runs, and its logits are copied before the next.
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()

    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        with torch.cuda.device(self.device):
            if step.width > 1:
                return self.execute(tokens, positions, keep, step, *stores)
            key = (tokens.shape, keep.shape, step.bucket, *((store.data_ptr(), store.shape[2]) for store in stores))
            repeats = self.recent.repeats + 1 if getattr(self.recent, "key", None) == key else 0
            self.recent.key = key
            self.recent.repeats = repeats
            if key not in self.captured and repeats < _STEPS_BEFORE_CAPTURE:
                return self.execute(tokens, positions, keep, step, *stores)
            with self.lock:
                return self._replay(key, [tokens, positions, keep, step.extents], step, stores)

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
            tokens, positions, keep, extents = fixed = [tensor.clone() for tensor in inputs]
            fixed_step = replace(step, memo={})
            fixed_step.extents = extents
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                logits = self.execute(tokens, positions, keep, fixed_step, *stores)
        return _Captured(graph, fixed, logits)
