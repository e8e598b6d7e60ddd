"""The counters of shim.c, and what a capture puts off until its replay."""

import ctypes
import threading

import torch
from torch.utils._python_dispatch import _disable_current_modes

library = ctypes.CDLL("libcuda.so.1")
library.serial_of.restype, library.serial_of.argtypes = ctypes.c_long, [ctypes.c_void_p]
capture = threading.local()
problems = []
"""What a card would have got wrong in silence."""


def counter(name):
    return ctypes.c_long.in_dll(library, name)


def capturing_graph():
    return getattr(capture, "graph", None)


def launch(work):
    if graph := capturing_graph():
        graph.work.append(work)
    else:
        work()


def on_host(value):
    """A CPU tensor on the same bytes. Like a kernel's pointer, it does not keep them alive."""
    cpu = torch.device("cpu")
    if isinstance(value, torch.device):
        return cpu
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=cpu)
    held = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), cpu, held.nbytes())
    return torch.empty(0, dtype=value.dtype, device=cpu).set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


def record_graphs():
    kind = torch.cuda.CUDAGraph
    real_begin, real_end, real_replay = kind.capture_begin, kind.capture_end, kind.replay

    def begin(graph, *args, **kwargs):
        real_begin(graph, *args, **kwargs)
        graph.work, graph.workspaces, capture.graph = [], set(), graph

    def end(graph):
        capture.graph = None
        real_end(graph)

    def replay(graph):
        real_replay(graph)
        if any(library.serial_of(workspace) != serial for workspace, serial in graph.workspaces if workspace):
            problems.append("a graph was replayed whose cuBLAS workspace had been freed")
        with _disable_current_modes(), torch.inference_mode():
            for work in graph.work:
                work()

    kind.capture_begin, kind.capture_end, kind.replay = begin, end, replay
