"""What `fuse = "auto"` and `backend = "auto"` choose, on machines unlike this one too."""

import io
import sys
from types import SimpleNamespace

import pytest
import torch

import attnrewrite
from attnrewrite import BackendUnavailable
from attnrewrite.backends import load_backend
from attnrewrite.backends.torch import native, products, sources
from attnrewrite.plan import planner
from tests.helpers import DEVICE, assert_close, in_chunks, own_logits, random_ids, shared_model

on_a_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="is about the C++ kernels")
pytestmark = pytest.mark.usefixtures("capture_each_model_once")


@pytest.fixture
def model(monkeypatch):
    """One that counts as large."""
    monkeypatch.setattr(planner, "_LEAST_FUSED_BYTES", 0)
    return shared_model("llama").to(DEVICE)


def checked_report(model, plan=None):
    fast, ids = attnrewrite.compile(model, plan), random_ids(1, 9)
    assert_close(in_chunks(fast, ids, [6, 1, 1]), own_logits(model, ids))
    return fast.report


def test_a_small_model_is_not_fused():
    report = checked_report(shared_model("llama"))
    assert not report.fused and "too small" in report.to_dict(64)["fuse_reason"] and "too small" in repr(report)


@pytest.mark.gpu
def test_a_large_model_is_fused(model):
    assert checked_report(model).fused and not checked_report(model, {"fuse": False}).fused


@pytest.fixture
def nothing_built():
    def forget():
        sources.build.cache_clear()
        products.product_kernel.cache_clear()

    yield forget()
    forget()


def no_compiler(monkeypatch, _):
    monkeypatch.setenv("CXX", "no-such-compiler")


def broken_compiler(monkeypatch, folder):
    (script := folder / "g++").write_text('#!/bin/sh\ncase "$*" in *.cpp*) echo error: no >&2; exit 1;; esac\ng++ "$@"')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (None, str(script)))  # It reads CXX as it is imported.


def no_avx2(monkeypatch, _):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")


def windows(monkeypatch, _):
    monkeypatch.setattr("attnrewrite.backends.toolchain.sys", SimpleNamespace(platform="win32"))


@on_a_cpu
@pytest.mark.usefixtures("nothing_built")
@pytest.mark.parametrize(
    ("machine", "cause"),
    [(no_compiler, "no C.. compiler"), (broken_compiler, "error: no"), (no_avx2, "no AVX2"), (windows, "MSVC")],
)
def test_where_nothing_can_be_built_it_runs_unfused_and_true_is_refused(model, machine, cause, monkeypatch, tmp_path):
    machine(monkeypatch, tmp_path)
    report = checked_report(model)
    assert not report.fused
    with pytest.raises(BackendUnavailable, match=f"fuse = true.*{cause}") as refusal:
        attnrewrite.compile(model, {"fuse": True})
    assert report.fuse_reason in str(refusal.value)


@on_a_cpu
def test_a_wrong_native_kernel_never_gives_a_result(model, monkeypatch):
    right = native.NativeAttention.__call__
    monkeypatch.setattr(native.NativeAttention, "__call__", lambda *given, **named: right(*given, **named) * 0)
    report = checked_report(model)
    assert not report.fused and "off by" in report.fuse_reason and any("unfused" in note for note in report.notes)
    with pytest.raises(BackendUnavailable, match="torch backend's kernels"):
        attnrewrite.compile(model, {"fuse": True})


@pytest.mark.gpu
def test_a_triton_kernel_that_returns_zeros_is_refused_or_replaced(monkeypatch):

    def lower(target, lowering, node):
        lowering.call(node, torch.zeros_like, node.args[0])

    model = shared_model("llama").to(DEVICE)
    monkeypatch.setattr("attnrewrite.backends.triton.lower_attention", lower)
    with pytest.raises(BackendUnavailable, match="triton backend's kernels"):
        attnrewrite.compile(model, {"backend": "triton"})
    monkeypatch.setitem(attnrewrite.backends._BY_DEVICE, DEVICE.type, "triton")
    report = checked_report(model)
    assert report.backend == "torch" and any("triton backend's kernels" in note for note in report.notes)


@pytest.mark.parametrize("cause", ["ROCm", "7.5", "needs Triton"])
def test_a_card_that_triton_cannot_drive_gets_the_torch_backend(cause, monkeypatch):
    monkeypatch.setattr("triton.knobs.runtime.interpret", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    if cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    elif cause == "needs Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    backend = load_backend("auto", torch.device("cuda", 0))
    assert backend.name == "torch" and cause in backend.note


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_the_stages(is_terminal, monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    attnrewrite.compile(shared_model("llama"))
    shown = screen.getvalue()
    assert ("Tracing the model (step 1 of 5)" in shown and "Checking the result" in shown) if is_terminal else not shown
