"""The attention kernels beside SDPA (flash, cuDNN) and compiled flex_attention. Results are checked, then timed.

With `--tiny` and TRITON_INTERPRET=1 it runs on a CPU, which tries this file's own code and measures nothing of use.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from attnrewrite.backends import load_backend
from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import Pages
from attnrewrite.backends.triton.launch import Side, TritonAttention
from attnrewrite.backends.triton.replay import Capturer
from attnrewrite.backends.triton.tuning import tuning
from attnrewrite.bench.timing import describe_device
from attnrewrite.expr.expressions import TRUE, K, Q
from attnrewrite.ir import codecs, reference
from attnrewrite.ir.specs import FULL, PAGE, AttentionSpec, Retention

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_CARD = DEVICE.type == "cuda" and not os.environ.get("TRITON_INTERPRET")
DTYPE = torch.bfloat16
MOST_ERROR = {"ours fp8": 0.1, "ours int4": 0.25}
Call = Callable[[], Tensor]


def seconds(call: Call) -> float:
    if ON_CARD:
        from triton.testing import do_bench

        # As a CUDA graph, so that Python's time does not count. do_bench empties the L2 cache between runs.
        with Capturer(torch.device("cuda", torch.cuda.current_device())).capturing() as graph:
            call()
        return do_bench(graph.replay, warmup=10, rep=50, return_mode="median") / 1e3
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def packed(x: Tensor) -> Tensor:
    """[rows, heads, tokens, size] as [1, heads, rows * tokens, size]."""
    return x.transpose(0, 1).flatten(1, 2)[None]


def ours(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, stored: str = "") -> Call:
    """The last queries of each row, over keys that the stores already hold. The pages are shuffled, as in a pool."""
    (batch, _, width, _), length = q.shape, k.shape[2]
    order = torch.randperm(batch * length // PAGE, generator=torch.Generator().manual_seed(0))
    store = Retention(spec.sinks, spec.reach)
    pages = Pages(FULL, (order.argsort() * PAGE).view(batch, -1).tolist())
    tensors = {"Q": packed(q)}
    for name, x in (("K", k), ("V", v)):
        tensors[name] = packed(x).unflatten(2, (-1, PAGE))[:, :, order].flatten(2, 3).contiguous()
    side, bits = Side(spec.key_size), {"int8": 8, "int4": 4}.get(stored, 0)
    for name in "KV" if stored else "":
        tensors[name], tensors[f"{name}Scale"] = codecs.encode(tensors[name], stored)
        side = Side(spec.key_size, not bits, "ranges" if bits else "dynamic", bits=bits)
    target = load_backend("triton", DEVICE).target
    kernel = TritonAttention(spec, store, side, side, None, [*tensors], DTYPE, target, DEVICE)
    step = Step([length - width] * batch, [width] * batch, width, length, DEVICE, {store: pages})
    return lambda: kernel(step, **tensors)[0].unflatten(1, (batch, width)).transpose(0, 1)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Call:
    def call() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    return call


def flex(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Call:
    spans, sinks, length = (
        torch.tensor(spec.head_spans, device=DEVICE),
        torch.tensor(spec.sinks, device=DEVICE),
        k.shape[2],
    )

    def causal(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query

    def windowed(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & ((key < sinks) | (query - key < spans[head]))

    def dilated(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & ((query - key < 64) | (key % 8 == 0))

    build, attend = (torch.compile(f, dynamic=False) if ON_CARD else f for f in (create_block_mask, flex_attention))
    mask = build(
        windowed if spec.spans else causal if spec.mask is TRUE else dilated,
        None,
        spec.heads if len(set(spec.spans)) > 1 else None,
        length,
        length,
        DEVICE,
    )
    return lambda: attend(q, k, v, block_mask=mask, enable_gqa=True)


def race(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, makers: dict[str, Callable[[], Call]]
) -> dict[str, float]:
    """Median seconds of each contender whose last queries equal the reference's."""
    last = q[-1:, :, -16:]
    extents = torch.tensor([k.shape[2] - last.shape[2]]), torch.tensor([last.shape[2]])
    expected, calls = reference.attention(last, k[-1:], v[-1:], spec.dumps(), *extents).float(), {}
    for name, make in makers.items():
        try:
            calls[name] = make()
            error = (calls[name]()[-1:, :, -16:] - expected).norm() / expected.norm()
            assert error < MOST_ERROR.get(name, 0.02), f"{name} is off by {error:.3f}"
        except Exception as failure:  # A peer must not cost us the run.
            if name.startswith("ours"):
                raise
            calls.pop(name, None)
            print(f"  ({name} does not run: {failure!r:.100})")
    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(3 if ON_CARD else 1)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def inputs(spec: AttentionSpec, batch: int, width: int, length: int) -> list[Tensor]:
    shapes = [(spec.heads, width), (spec.kv_heads, length), (spec.kv_heads, length)]
    return [torch.randn(batch, *shape, spec.key_size, dtype=DTYPE, device=DEVICE) for shape in shapes]


def sdpa_peers(*qkv: Tensor) -> dict[str, Callable[[], Call]]:
    return {
        "flash": lambda: sdpa(SDPBackend.FLASH_ATTENTION, *qkv),
        "cuDNN": lambda: sdpa(SDPBackend.CUDNN_ATTENTION, *qkv),
    }


def prefill(dense: AttentionSpec, length: int, window: int) -> None:
    by_kv_head = [FULL, window // 4, window, window // 2] * dense.kv_heads
    masks = {
        "causal": dense,
        "sinks + window": replace(dense, sinks=4, spans=(window - 4,) * dense.heads),
        "per-head spans": replace(
            dense, sinks=4, spans=tuple(by_kv_head[head // dense.group] for head in range(dense.heads))
        ),
        "dilated": replace(dense, mask=(Q - K < 64) | (K % 8).equals(0)),
    }
    qkv = inputs(dense, 1, length, length)
    for title, spec in masks.items():
        makers = {"ours": lambda spec=spec: ours(spec, *qkv), "flex": lambda spec=spec: flex(spec, *qkv)}
        times = race(spec, *qkv, makers | (sdpa_peers(*qkv) if spec is dense else {}))
        print(
            f"prefill {length:>7,} {title:<15}",
            *(f"{name} {took * 1e3:.2f} ms " for name, took in times.items()),
            flush=True,
        )


def decode(spec: AttentionSpec, batch: int, length: int, bandwidth: float) -> None:
    qkv = inputs(spec, batch, 1, length)
    narrow = {f"ours {stored}": partial(ours, spec, *qkv, stored) for stored in ("fp8", "int8", "int4")}
    times = race(spec, *qkv, {"ours": lambda: ours(spec, *qkv)} | narrow | sdpa_peers(*qkv))
    summary = f"{2 * qkv[1].nbytes / times['ours'] / bandwidth:.0%} of copy bandwidth, "
    summary += ", ".join(f"{name[5:]} {times['ours'] / times[name]:.2f}x" for name in narrow)
    print(
        f"decode  {length:>7,} batch {batch:<9}",
        *(f"{name} {took * 1e6:.0f} us " for name, took in times.items()),
        summary,
        flush=True,
    )


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, a second."""
    source = torch.zeros(2**30 if ON_CARD else 2**22, dtype=torch.uint8, device=DEVICE)
    target = source.clone()
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def tune(spec: AttentionSpec, length: int) -> None:
    """The tiles are kept on disk, where the next run finds them."""
    for width, stored in ((length, ""), (1, ""), (1, "fp8"), (1, "int4"), (1, "int8")):
        with tuning() as found:
            ours(spec, *inputs(spec, 1 if width > 1 else 8, width, length), stored)()
        print(stored or "bfloat16", *found.values(), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--tune", action="store_true", help="find the best tiles, and time nothing else")
    options = parser.parse_args()
    tiny = options.tiny
    spec = AttentionSpec(0, 4, 2, 16, 16, 0.25) if tiny else AttentionSpec(0, 32, 8, 128, 128, 128**-0.5)
    lengths, window = ([128], 32) if tiny else ([8192, 32768], 4096)
    if options.tune:
        return tune(spec, lengths[0])
    torch._dynamo.config.recompile_limit = 32
    bandwidth = copy_bandwidth()
    print(f"{describe_device(DEVICE)}, which copies {bandwidth / 1e9:,.0f} GB/s")
    print(f"bfloat16, {spec.heads} query and {spec.kv_heads} KV heads of {spec.key_size}")
    for length in lengths:
        prefill(spec, length, window)
        decode(spec, 1, length, bandwidth)
        decode(spec, 2 if tiny else 8, length, bandwidth)


if __name__ == "__main__":
    main()
