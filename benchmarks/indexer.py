"""One layer with DeepSeek-V3.2's attention in float32, with an eighth of its heads and a quarter of its indexer's."""

import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import attnrewrite
from attnrewrite.bench.peers import Eager
from attnrewrite.bench.timing import Ours, peak_memory

TOKENS, CHUNK, TURNS = 16000, 500, 12
ATTENTION = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 16}
REST = {"num_hidden_layers": 1, "first_k_dense_replace": 1, "intermediate_size": 256, "vocab_size": 256}

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **ATTENTION, **REST)).float().eval()
ids = torch.randint(model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
ours, theirs = Ours(attnrewrite.compile(model)), Eager(model)
ours.fast.warmup(length=64)

for length in (TOKENS // 4, TOKENS // 2, TOKENS):
    with peak_memory(ids.device) as peak:
        began = time.perf_counter()
        logits, cache = ours.start(ids[:, :length], TURNS)
        print(f"{length:,} tokens: {time.perf_counter() - began:.1f} s, a peak of {peak() / 2**20:.0f} MiB", flush=True)

# In one call, transformers would hold 16 GB of the indexer's scores.
caches = {ours: cache, theirs: DynamicCache(config=model.config)}
for chunk in ids.split(CHUNK, 1):
    expected = theirs.step(chunk, caches[theirs])[:, -1:]
print(f"The last logits differ by {float((logits - expected).abs().max()):.0e}")


def seconds(contender) -> float:
    began = time.perf_counter()
    contender.step(ids[:, :1], caches[contender])
    return time.perf_counter() - began


turns = [(seconds(ours), seconds(theirs)) for _ in range(TURNS)]
own, other = map(statistics.median, zip(*turns, strict=True))
print(f"A step takes {own * 1000:.1f} ms, and {other * 1000:.0f} ms in transformers: {other / own:.0f} times as long")
