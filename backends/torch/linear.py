"""Linear layers on a CPU. Which of torch's routes is fastest differs by processor, so they are timed once."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnrewrite.torch_private import onednn_linear

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_SMALLEST_MODEL = 2**25
"""Below this many bytes of weights, they stay in the processor's caches and the default route does well."""
_ONE_ROW_BYTES, _MANY_ROWS_BYTES = 2**27, 2**24
_MANY_ROWS = 256
_CLEARLY_FASTER = 0.93
_fastest: dict[tuple[torch.dtype, int, int], Route] = {}


def _in_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One slab of output rows a thread. BLAS often runs a single row on one thread."""
    threads, (outputs, inputs), (row, column) = torch.get_num_threads(), weight.shape, weight.stride()
    if outputs % threads:
        return linear(x, weight, bias)
    # One call for each view, since between two weights the interpreter runs from cold caches.
    slabs = weight.as_strided((threads, inputs, outputs // threads), (outputs // threads * row, column, row))
    product = torch.bmm(x.as_strided((threads, 1, inputs), (0, inputs, x.stride(-1))), slabs).view(*x.shape[:-1], -1)
    return product if bias is None else product + bias


def choose_linear(weights: Sequence[Tensor]) -> Route:
    """A replacement for `linear`, timed on the model's own weights."""
    if sum(weight.nbytes for weight in weights) < _SMALLEST_MODEL:
        return linear
    onednn = [onednn_linear] if torch.backends.mkldnn.is_available() and weights[0].dtype == torch.float32 else []
    one_row = _timed([linear, _in_slabs, *onednn], weights, 1, _ONE_ROW_BYTES)
    # Without the hardware for it, a half-precision matmul of many rows is too slow to time, and has one route anyway.
    many_rows = _timed([linear, *onednn], weights, _MANY_ROWS, _MANY_ROWS_BYTES) if onednn else linear

    def tuned_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (one_row if x.numel() == weight.shape[1] else many_rows)(x, weight, bias)

    return tuned_linear


@torch.no_grad()
def _timed(routes: Sequence[Route], weights: Sequence[Tensor], rows: int, budget: int) -> Route:
    key = (weights[0].dtype, rows, torch.get_num_threads())
    if key not in _fastest:
        sample = [weights[0]]
        sample += [
            weight for index, weight in enumerate(weights[1:], 2) if sum(w.nbytes for w in weights[:index]) <= budget
        ]
        inputs = [weight.new_ones(1, rows, weight.shape[1]) for weight in sample]

        def seconds(route: Route) -> float:
            began = time.perf_counter()
            for x, weight in zip(inputs, sample, strict=True):
                route(x, weight, None)
            return time.perf_counter() - began

        best = torch.tensor([[seconds(route) for route in routes] for _ in range(4)], dtype=torch.float64).amin(0)
        best[0] *= _CLEARLY_FASTER
        _fastest[key] = routes[int(best.argmin())]
    return _fastest[key]
