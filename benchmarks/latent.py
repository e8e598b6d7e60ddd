"""Two layers with the attention of DeepSeek-V2-Lite in float32, caching the latent and the expanded heads in turns."""

import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnrewrite

TOKENS, STEPS, TURNS = 4096, 16, 3
ATTENTION = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
REST = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "intermediate_size": 256, "vocab_size": 256}

model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **ATTENTION, **REST)).float().eval()
ids = torch.randint(model.config.vocab_size, (1, TOKENS - STEPS), generator=torch.Generator().manual_seed(0))
contenders = {mode: attnrewrite.compile(model, {"fuse": True, "latent": {"mode": mode}}) for mode in ("expand", "auto")}


def turn(fast) -> tuple[float, float, int]:
    """The seconds of the prompt and of a decode step, and the cache's bytes."""
    cache, times = fast.new_cache(), [time.perf_counter()]
    for tokens in (ids, *ids[:, :STEPS].split(1, 1)):
        fast(tokens, cache=cache, logits_to_keep=1)
        times.append(time.perf_counter())
    prefill, *steps = torch.tensor(times, dtype=torch.float64).diff().tolist()
    return prefill, statistics.median(steps), cache.nbytes


for fast in contenders.values():
    fast.warmup(length=64)
turns = [[turn(fast) for fast in contenders.values()] for _ in range(TURNS)]
for mode, own in zip(contenders, zip(*turns, strict=True), strict=True):
    prefill, step, nbytes = map(statistics.median, zip(*own, strict=True))
    print(f"| {mode} | {nbytes / 2**20:.0f} | {prefill:.1f} | {step * 1000:.1f} |")
