"""SmolLM2 with int8 weights on a prompt of 8,000 tokens and after it: dense, H2O and Quest, which take turns."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite
from attnrewrite.hf.corpus import built_in_text, token_ids

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNK, STEPS = 8000, 512, 64
"""A turn of decoding is long enough to hold one of H2O's evictions."""
PLANS = {
    "dense": {},
    "H2O": {"evict": {"policy": "h2o", "keep": 1024}},
    "Quest": {"select": {"policy": "quest", "keep": 1024}},
}

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
ids = token_ids(built_in_text(), model, AutoTokenizer.from_pretrained(MODEL), 8192)[None]
models = {name: attnrewrite.compile(model, plan | {"weights": {"format": "int8"}}) for name, plan in PLANS.items()}
for fast in models.values():
    fast.warmup(length=2048)
caches = {name: fast.new_cache() for name, fast in models.items()}


def seconds(name: str, tokens: torch.Tensor, width: int) -> float:
    began = time.perf_counter()
    for piece in tokens.split(width, 1):
        models[name](piece, cache=caches[name], logits_to_keep=1)
    return time.perf_counter() - began


prompt = [{name: seconds(name, chunk, CHUNK) for name in PLANS} for chunk in ids[:, :CONTEXT].split(CHUNK, 1)]
nbytes = {name: cache.nbytes for name, cache in caches.items()}
decode = [{name: seconds(name, turn, 1) for name in PLANS} for turn in ids[:, CONTEXT:].split(STEPS, 1)]
for name in PLANS:
    whole, dense = (sum(turn[own] for turn in prompt) for own in (name, "dense"))
    rate = STEPS / statistics.median(turn[name] for turn in decode)
    ratio = statistics.median(turn["dense"] / turn[name] for turn in decode)
    share = nbytes[name] / nbytes["dense"]
    print(f"| {name} | {CONTEXT / whole:.0f} | {dense / whole:.2f} | {rate:.1f} | {ratio:.2f} | {share:.3f} |")
