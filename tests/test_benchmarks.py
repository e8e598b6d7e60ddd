"""The GPU benchmarks' own code, at tiny sizes. Nothing here looks at a timing."""

import sys

import pytest

from benchmarks import kernels


@pytest.mark.filterwarnings("ignore")
def test_the_kernel_benchmark_checks_results_before_it_times_them(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kernels", "--tiny"])
    kernels.main()
    assert capsys.readouterr().out.count(" ms  flex ") == 4
    honest = kernels.ours
    monkeypatch.setattr(kernels, "ours", lambda spec, q, k, v: honest(spec, q, k, v.flip(1)))
    with pytest.raises(AssertionError, match="ours is off"):
        kernels.main()
