"""Peak memory of a tiny Mixtral at batch 2, with an FP8 cache and buckets of 128, as the prompt grows."""

import torch

import attnrewrite
from attnrewrite.bench.timing import peak_memory
from tests.tiny_models import VOCAB, tiny_model

model = tiny_model("mixtral", sliding_window=None, max_position_embeddings=32768)
fast = attnrewrite.compile(model, {"fp8": {"kv": True}, "buckets": {"size": 128}})
for length in (3200, 8000, 16000, 32000):
    ids = torch.randint(3, VOCAB, (2, length))
    with peak_memory(fast.device) as peak:
        out = fast.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=100, max_new_tokens=100)
        print(f"{length:>6} + {out.shape[1] - length} tokens: peak memory grew by {peak() / 2**20:.0f} MiB", flush=True)
