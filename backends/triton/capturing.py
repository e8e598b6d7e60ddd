"""Captures CUDA graphs, in a way that leaves other threads alone and survives a failure."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attnrewrite.support.torch_private import COPIES, READS_VALUES, TorchDispatchMode, tree_leaves

_ONE_AT_A_TIME = threading.Lock()


class NeedsHost(RuntimeError):
    """An op that no graph can hold."""


class Capturer:
    """For one model. With a stream of its own, it also has its own workspace in cuBLAS."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.generator = torch.cuda.default_generators[self.stream.device.index]
        self.pool = torch.cuda.graph_pool_handle()
        self.latest: Any = None
        """A pool cannot be used again once its last graph has gone."""

    @contextmanager
    def capturing(self) -> Iterator[Any]:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self.stream.wait_stream(usual)
        try:
            with _ONE_AT_A_TIME, torch.cuda.stream(self.stream):
                self._begin(graph)
                try:
                    with _WithoutHost():
                        yield graph
                finally:
                    graph.capture_end()
        except BaseException:
            self.pool = torch.cuda.graph_pool_handle()  # The allocator may still take the old one to be capturing.
            raise
        self.latest = graph
        usual.wait_stream(self.stream)

    def _begin(self, graph: Any) -> None:
        """A capture bars all other use of the generator's state until it has ended well, so it is given a copy."""
        state = self.generator.graphsafe_get_state()
        self.generator.graphsafe_set_state(self.generator.clone_state())
        try:
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
        finally:
            self.generator.graphsafe_set_state(state)


class _WithoutHost(TorchDispatchMode):
    """Stops an op before it waits for the card, or makes a copy from the host that every replay would repeat.

    torch's own sync debug mode belongs to the whole process, and this to one thread.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _needs_host(op, args, kwargs := kwargs or {}):
            raise NeedsHost(f"{op} needs the host")
        return op(*args, **kwargs)


def _needs_host(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if op in COPIES:
        return len({x.device.type for x in tensors} | {(kwargs.get("device") or args[0].device).type}) > 1
    if not any(x.is_cuda for x in tensors):
        return False
    if op is torch.ops.aten.index.Tensor:
        return any(x.dtype == torch.bool or not x.is_cuda for x in tensors[1:])
    return not READS_VALUES.isdisjoint(op.tags) and kwargs.get("output_size") is None
