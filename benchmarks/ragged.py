"""One long row among many short ones, beside running them apart, and the peak of a short turn on a full window."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

import attnrewrite
from attnrewrite.bench.timing import peak_memory

LONG, SHORT, ROWS = 4096, 8, 64
WINDOW, TURN = 4096, 20
model = AutoModelForCausalLM.from_pretrained(
    sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
)
ids = torch.randint(3, model.config.vocab_size, (ROWS, LONG))

fast = attnrewrite.compile(model, {"fuse": False, "window": {"size": WINDOW - 4, "sinks": 4}})
fast(ids[:2].reshape(1, -1)[:, : WINDOW + 64], cache=(cache := fast.new_cache()), logits_to_keep=1)
with peak_memory(fast.device) as peak:
    fast(ids[:1, :TURN], cache=cache, logits_to_keep=1)
    print(f"{TURN} tokens on a full window: the peak is {1 + peak() / cache.nbytes:.2f} times the window's bytes")

fast = attnrewrite.compile(model, {"fuse": False})
mask = torch.ones_like(ids)
mask[1:, :-SHORT] = 0


def cost(*calls: tuple[torch.Tensor, ...]) -> tuple[float, int]:
    began = time.perf_counter()
    caches = [fast.new_cache(len(call[0])) for call in calls]
    for call, cache in zip(calls, caches, strict=True):
        fast(*call, cache=cache, logits_to_keep=1)
    return time.perf_counter() - began, sum(cache.nbytes for cache in caches)


pairs = [(cost((ids, mask)), cost((ids[:1],), (ids[1:, -SHORT:],))) for _ in range(2)]
(seconds, nbytes), (seconds_apart, nbytes_apart) = map(min, zip(*pairs, strict=True))
print(f"together: {seconds:.1f} s and {nbytes / 2**20:.0f} MiB")
print(f"apart: {seconds_apart:.1f} s and {nbytes_apart / 2**20:.0f} MiB")
