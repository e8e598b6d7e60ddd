"""Decode steps of SmolLM2 after 4,096 tokens under `fuse`, with each format of cache. The formats take turns."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import attnrewrite

CONTEXT, STEPS, TURNS = 4096, 8, 15
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
ids = torch.randint(model.config.vocab_size, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
plans = {"plain": {}, "int8": {"kv": {"format": "int8"}}, "int4": {"kv": {"format": "int4"}}}

runs, prompt_seconds = {}, {}
for name, plan in plans.items():
    fast = attnrewrite.compile(model, plan | {"fuse": True, "buckets": {"max_length": CONTEXT + 256}})
    fast.generate(ids[:, :600], max_new_tokens=2)
    began = time.perf_counter()
    fast(ids, cache=(cache := fast.new_cache()), logits_to_keep=1)
    runs[name], prompt_seconds[name] = (fast, cache), time.perf_counter() - began

seconds = {name: [] for name in runs}
for _ in range(TURNS):
    for name, (fast, cache) in runs.items():
        began = time.perf_counter()
        for _ in range(STEPS):
            fast(ids[:, :1], cache=cache)
        seconds[name].append((time.perf_counter() - began) / STEPS)
for name, own in seconds.items():
    ratio = statistics.median(plain / this for plain, this in zip(seconds["plain"], own, strict=True))
    print(f"| {name} | {CONTEXT / prompt_seconds[name]:.0f} | {1 / statistics.median(own):.1f} | {ratio:.2f} |")
