"""The routes for a linear layer on a CPU, and the choice between them."""

import random
import time

import pytest
import torch

from attnrewrite.backends.torch import linear


def among_nan(generator, dtype, *shape):
    """Random values that start at an odd address, with NaN on both sides."""
    count = torch.Size(shape).numel()
    memory = torch.full((count + 134,), torch.nan, dtype=dtype)
    return memory[67:-67].view(shape).copy_(torch.randn(shape, generator=generator))


def assert_is_the_product(found, x, weight, bias):
    """Within what rounding the sums in float32, and the result in its own dtype, can do."""
    x, weight, bias = x.double(), weight.double(), torch.zeros(()) if bias is None else bias.double()
    exact, magnitude = x @ weight.T + bias, x.abs() @ weight.abs().T + bias.abs()
    assert found.shape == exact.shape
    assert ((found - exact).abs() <= 1e-6 * magnitude + torch.finfo(found.dtype).eps * exact.abs()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_is_right_for_any_sizes(dtype, monkeypatch):
    choose, generator = random.Random(0).choice, torch.Generator().manual_seed(0)
    monkeypatch.setattr(linear, "linear", None)  # So that the kernel cannot hand a case on.
    for rows in [*range(1, 36), 63, 64, 65, 131, 300]:
        for inputs in (choose([3, 12, 64, 101]), choose([324, 644, 2052])):
            outputs, threads = choose([1, 3, 4, 17, 47, 50, 113]), choose([1, 2, 3])
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            x, weight = among_nan(generator, dtype, 1, rows, inputs), among_nan(generator, dtype, outputs, inputs)
            bias = choose([None, among_nan(generator, dtype, outputs)])
            found = linear.native_linear(x, weight, bias)
            assert found.dtype == dtype
            assert_is_the_product(found, x, weight, bias)


def test_the_kernel_gives_a_row_the_same_result_whatever_its_neighbours_hold():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(21, 40, generator=generator), torch.randn(19, 40, generator=generator)
    clean = linear.native_linear(x, weight, None)
    x[::2], weight[::2] = torch.nan, torch.inf
    assert torch.equal(linear.native_linear(x, weight, None)[1::2, 1::2], clean[1::2, 1::2])


@pytest.mark.parametrize(
    ("route", "rows"),
    [
        (linear._in_slabs, 1),
        (linear.onednn_linear, 1),
        (linear.onednn_linear, 5),
        (linear._transposed, 5),
        (linear.native_linear, 5),
    ],
)
def test_every_route_takes_any_layout(route, rows, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    generator = torch.Generator().manual_seed(0)
    for outputs, inputs in ((24, 40), (25, 40), (24, 41)):
        shapes = (1, rows, 2 * inputs), (outputs, 2 * inputs), (2 * outputs,)
        x, weight, bias = (torch.randn(shape, generator=generator)[..., ::2] for shape in shapes)
        for matrix in (weight, weight.contiguous(), weight.T.contiguous().T):
            for operands in ((x, matrix, bias), (x.contiguous(), matrix, bias.contiguous()), (x, matrix, None)):
                assert_is_the_product(route(*operands), *operands)


def test_each_number_of_rows_takes_the_route_that_was_quickest_for_it(monkeypatch):
    clock, calls = [0.0], []

    def route(name, cost):
        def run(x, weight, bias):
            calls.append(name)
            disturbed = len(calls) % 4 == 0
            clock[0] += cost(x.shape[1]) + 1000 * disturbed
            return x @ weight.T

        run.__name__ = name
        return run

    routes = [route("steep", lambda rows: rows), route("flat", lambda _: 20), route("near", lambda _: 19.5)]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(linear, "_candidates", lambda *_: routes)
    monkeypatch.setattr(linear, "_SMALLEST_MODEL", 0)
    monkeypatch.setattr(linear, "_fastest", {})
    weights = [torch.ones(3, 4), torch.ones(3, 4), torch.ones(5, 8)]
    for is_timed in (True, False):  # The second start reads them from the disk.
        linear._fastest.clear()
        calls.clear()
        threads = linear.time_routes(weights, fuse=False)
        chosen = [linear.route_for(rows, torch.float32, False, threads).__name__ for rows in (1, 16, 17, 5000)]
        assert chosen == ["steep", "steep", "flat", "flat"] and bool(calls) == is_timed
