"""SmolLM2 on a prompt of 8,000 tokens and after it, with each format of cache. The formats take turns throughout."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import attnrewrite

CONTEXT, CHUNK, STEPS, TURNS = 8000, 512, 4, 30
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
ids = torch.randint(model.config.vocab_size, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
plans = {"plain": {}, "int8": {"kv": {"format": "int8"}}, "int4": {"kv": {"format": "int4"}}}
models = {name: attnrewrite.compile(model, plan | {"buckets": {"max_length": 8192}}) for name, plan in plans.items()}
caches = {name: fast.new_cache() for name, fast in models.items()}


def seconds(name: str, tokens: torch.Tensor, steps: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        models[name](tokens, cache=caches[name], logits_to_keep=1)
    return (time.perf_counter() - began) / steps


prompt = [{name: seconds(name, chunk) for name in plans} for chunk in ids.split(CHUNK, 1)]
decode = [{name: seconds(name, ids[:, :1], STEPS) for name in plans} for _ in range(TURNS)]
for name in plans:
    whole, plain = (sum(turn[own] for turn in prompt) for own in (name, "plain"))
    step = statistics.median(turn[name] for turn in decode)
    ratio = statistics.median(turn["plain"] / turn[name] for turn in decode)
    print(f"| {name} | {CONTEXT / whole:.0f} | {plain / whole:.2f} | {1 / step:.1f} | {ratio:.2f} |")
