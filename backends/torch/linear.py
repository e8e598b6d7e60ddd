"""Linear layers on a CPU. The fastest route depends on the processor and the number of rows, so routes are timed."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import cycle, product

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.ir.reference import at_least_float
from attnrewrite.torch_private import build_cpp, onednn_linear
from attnrewrite.tracing_lock import TRACING

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_SMALLEST_MODEL = 2**25
"""Below this many bytes of weights, they stay in the processor's caches and the default route does well."""
_TIMED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""A product takes the route of the first of these that holds its rows, or of the last."""
_TIMED_BYTES, _TURNS = 2**22, 5
_CLEARLY_FASTER, _HOPELESS = 0.93, 6
_SMALL_PRODUCT = 2**17
"""In multiplications."""
_C_TYPES = {torch.float32: "float", torch.bfloat16: "at::BFloat16"}
_fastest: dict[tuple[torch.dtype, bool, int], list[Route]] = {}
"""For a dtype, whether the graph is fused, and a number of threads: the route for each of `_TIMED_ROWS`."""


def choose_linear(weights: Sequence[Tensor], fuse: bool) -> Route:
    """A replacement for `linear`, timed on the model's own weights, which are matrices of one dtype."""
    if sum(weight.nbytes for weight in weights) < _SMALLEST_MODEL:
        return _with_reduction(linear) if fuse else linear
    dtype, threads = weights[0].dtype, torch.get_num_threads()
    if (dtype, fuse, threads) not in _fastest:
        _fastest[dtype, fuse, threads] = _timed(weights, fuse)

    def tuned_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dim() != 2 or weight.dtype != dtype or weight.stride(1) != 1:
            return linear(x, weight, bias)
        chosen: Tensor = (_OP if fuse else _by_rows)(x, weight, bias, fuse, threads)
        return chosen

    return _with_reduction(tuned_linear) if fuse else tuned_linear


def _by_rows(x: Tensor, weight: Tensor, bias: Tensor | None, fuse: bool, threads: int) -> Tensor:
    routes, rows = _fastest[weight.dtype, fuse, threads], math.prod(x.shape[:-1])
    if not rows:
        return linear(x, weight, bias)
    return routes[min((rows - 1).bit_length(), len(routes) - 1)](x, weight, bias).contiguous()


# As an op, the choice is left to run time by a stretch that is compiled for any number of rows.
_LIBRARY = torch.library.Library("attnrewrite_cpu", "DEF")
_LIBRARY.define("linear(Tensor x, Tensor weight, Tensor? bias, bool fuse, int threads) -> Tensor")
_LIBRARY.impl("linear", _by_rows, "CPU")
_LIBRARY.impl("linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
_OP = torch.ops.attnrewrite_cpu.linear.default


def _with_reduction(otherwise: Route) -> Route:
    """For one row, a BLAS call reaches half of the memory's bandwidth, and Inductor's own loop nearly all of it."""

    def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dim() != 2 or weight.stride(1) != 1 or math.prod(x.shape[:-1]) != 1:
            return otherwise(x, weight, bias)
        sums = (at_least_float(x).unsqueeze(-2) * at_least_float(weight)).sum(-1)
        return (sums if bias is None else sums + bias).to(x.dtype)

    return fused_linear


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
    (outputs, inputs), (*leading, size), dtype = weight.shape, x.shape, x.dtype
    fits = size == inputs and inputs % 4 == 0 and weight.dtype == dtype and weight.is_contiguous() and weight.numel()
    if not fits or dtype not in _C_TYPES or not (bias is None or (bias.shape == (outputs,) and bias.dtype == dtype)):
        return linear(x, weight, bias)
    out, added = x.new_empty((*leading, outputs)), weight if bias is None else bias.contiguous()
    sizes = int(bias is not None), math.prod(leading), inputs, outputs
    _kernel(dtype)(x.contiguous(), weight, added, out, *sizes, torch.get_num_threads())
    return out


@cache
def _kernel(dtype: torch.dtype) -> Callable[..., None]:
    source = f"using Value = {_C_TYPES[dtype]};\n{(files(__package__) / 'linear.cpp').read_text()}"
    with TRACING:  # Inductor's caches and settings belong to the process.
        return build_cpp([*["const Value*"] * 3, "Value*", *["int64_t"] * 5], source)


def _candidates(dtype: torch.dtype, fuse: bool, rows: int) -> list[Route]:
    """In order of preference. oneDNN is last, since it generates code for each new number of rows."""
    if fuse and rows == 1:
        return [linear]
    onednn = [onednn_linear] if dtype == torch.float32 and torch.backends.mkldnn.is_available() else []
    if rows == 1:
        return [linear, _in_slabs, *onednn]
    if fuse and dtype in _C_TYPES:
        return [linear, native_linear, *onednn] if rows == _TIMED_ROWS[-1] else [native_linear, linear, *onednn]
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
