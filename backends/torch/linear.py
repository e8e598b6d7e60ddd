"""Linear layers on a CPU. The fastest route depends on the processor and the number of rows, so routes are timed."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, product

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.backends.torch.products import Matrix, can_read, is_native_dtype, native_products
from attnrewrite.ir.reference import at_least_float
from attnrewrite.support.disk_cache import Entry, this_processor
from attnrewrite.support.torch_private import onednn_linear

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_SMALLEST_MODEL = 2**25
"""Below this many bytes of weights, they stay in the processor's caches and any route does well."""
_TIMED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""A product takes the route of the first of these that holds its rows, or of the last."""
_TIMED_BYTES, _TURNS = 2**22, 5
_CLEARLY_FASTER, _HOPELESS = 0.93, 6
_SMALL_PRODUCT = 2**17
"""In multiplications."""
_fastest: dict[tuple[torch.dtype, bool, int], list[Route]] = {}
"""For a dtype, whether the graph is fused, and a number of threads: the route for each of `_TIMED_ROWS`."""


def is_large(weights: Sequence[Tensor]) -> bool:
    return sum(weight.nbytes for weight in weights) >= _SMALLEST_MODEL


def time_routes(weights: Sequence[Tensor], fuse: bool) -> int:
    """On the model's own weights, which are matrices of one dtype. Returns what `route_for` takes as `threads`."""
    if not is_large(weights):
        return 0
    dtype, threads = weights[0].dtype, torch.get_num_threads()
    if (dtype, fuse, threads) not in _fastest:
        shapes = sorted({tuple(weight.shape) for weight in weights})
        entry = Entry("routes", this_processor(), str(dtype), fuse, threads, shapes)
        known = {route.__name__: route for rows in _TIMED_ROWS for route in _candidates(dtype, fuse, rows)}
        if content := entry.read():
            routes = [known[name] for name in json.loads(content)]
        else:
            routes = _timed(weights, fuse)
            entry.write(json.dumps([route.__name__ for route in routes]).encode())
        _fastest[dtype, fuse, threads] = routes
    return threads


def route_for(rows: int, dtype: torch.dtype, fuse: bool, threads: int) -> Route:
    if (routes := _fastest.get((dtype, fuse, threads))) is None:
        return native_linear if fuse else linear
    return routes[min(max(rows - 1, 0).bit_length(), len(routes) - 1)]


def small_product(x: Tensor, matrix: Tensor) -> Tensor:
    """Under `fuse`, one token's heads times a small matrix join the loops around them, which saves several calls."""
    if isinstance(size := x.numel(), int) and size * matrix.shape[1] <= _SMALL_PRODUCT:
        return (at_least_float(x).unsqueeze(-1) * at_least_float(matrix)).sum(-2).to(x.dtype)
    return x @ matrix


def _in_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One slab of output rows a thread. BLAS often runs a single row on one thread."""
    threads, (outputs, inputs), (row, column) = torch.get_num_threads(), weight.shape, weight.stride()
    if outputs % threads:
        return linear(x, weight, bias)
    # One call for each view, since between two weights the interpreter runs from cold caches.
    slabs = weight.as_strided((threads, inputs, outputs // threads), (outputs // threads * row, column, row))
    sums = torch.bmm(x.as_strided((threads, 1, inputs), (0, inputs, x.stride(-1))), slabs).view(*x.shape[:-1], -1)
    return sums if bias is None else sums + bias


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """BLAS treats its two operands differently, and may do better with the weight on the left."""
    sums = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return sums if bias is None else sums.add_(bias)


def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Through linear.cpp, if the operands are as it reads them."""
    matrix = Matrix(weight, bias)
    return native_products(x, [matrix], 0)[0] if can_read(x, matrix, 0) else linear(x, weight, bias)


def _candidates(dtype: torch.dtype, fuse: bool, rows: int) -> list[Route]:
    """In order of preference. oneDNN is last, since it generates code for each new number of rows."""
    onednn = [onednn_linear] if dtype == torch.float32 and torch.backends.mkldnn.is_available() else []
    if fuse and is_native_dtype(dtype):
        return [native_linear] if rows <= 4 else [native_linear, linear, *onednn]
    if rows == 1:
        return [linear, _in_slabs, *onednn]
    # Without the hardware for it, a half-precision matmul of many rows is too slow to time, and has one route anyway.
    return [linear, _transposed, *onednn] if dtype == torch.float32 else [linear]


@torch.no_grad()
def _timed(weights: Sequence[Tensor], fuse: bool) -> list[Route]:
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape].append(weight[: max(_TIMED_BYTES // weight[0].nbytes, 256)])
    # Each call gets the next weight of its shape, which then comes from memory, as it does in a step.
    samples = [(cycle(alike), len(alike)) for alike in by_shape.values()]
    chosen, hopeless = [], set[Route]()
    for rows in _TIMED_ROWS:
        best, *others = routes = [route for route in _candidates(weights[0].dtype, fuse, rows) if route not in hopeless]
        if others:
            seconds = _seconds(routes, samples, rows)
            for route in others:
                best = route if seconds[route] < _CLEARLY_FASTER * seconds[best] else best
            if rows >= 16:
                hopeless |= {route for route in routes if seconds[route] > _HOPELESS * seconds[best]}
        chosen.append(best)
    return chosen


def _seconds(routes: list[Route], samples: Sequence[tuple[Iterator[Tensor], int]], rows: int) -> dict[Route, float]:
    """For all weights. Other work on the machine spares some short calls, so the quickest of each shape counts."""
    totals = dict.fromkeys(routes, 0.0)
    for alike, count in samples:
        quickest, example = dict.fromkeys(routes, math.inf), next(alike)
        x = example.new_ones(1, rows, example.shape[1])
        for _, route in product(range(_TURNS), routes):
            weight, began = next(alike), time.perf_counter()
            route(x, weight, None)
            quickest[route] = min(quickest[route], time.perf_counter() - began)
        for route in routes:
            totals[route] += count * quickest[route]
    return totals
