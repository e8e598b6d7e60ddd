"""Captures CUDA graphs so that neither a failure nor another thread comes to harm."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_ONE_AT_A_TIME = threading.Lock()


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
