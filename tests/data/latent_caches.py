"""How the saved caches of expanded heads were made: `python -m tests.data.latent_caches VERSION`.

Commit 0c15823 wrote version 1, and commit a03b578 version 2. The file "logits" holds how each went on.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import attnrewrite
from tests.tiny_models import tiny_model

IDS = torch.arange(3, 93).view(2, 45)
MASK = torch.ones_like(IDS)
MASK[0, :3], MASK[1, 5:9] = 0, 0
CACHES = {"dense": ({}, 8), "ring": ({"window": {"size": 9, "sinks": 3}, "buckets": {"max_length": 16}}, 40)}
"""The plan of each file, and the columns that it holds."""
LATER = 5


def fixed_model():
    """Its weights come from a formula, which no change to a random generator can alter."""
    model = tiny_model("deepseek_v3", num_hidden_layers=1).requires_grad_(False)
    for name, weight in model.named_parameters():
        values = (torch.arange(weight.numel()).square() * (37 + len(name)) % 1009 - 504).view_as(weight)
        weight.copy_(values / 2048 + (weight.dim() == 1))
    return model


def path_of(name, version):
    return Path(__file__).with_name(f"expanded_v{version}_{name}.safetensors")


def go_on(fast, cache, columns):
    return fast(IDS[:, columns : columns + LATER], cache=cache).logits


if __name__ == "__main__":
    logits = {}
    for name, (plan, columns) in CACHES.items():
        fast = attnrewrite.compile(fixed_model(), plan)
        fast(IDS[:, :columns], MASK[:, :columns], cache=(cache := fast.new_cache(2)))
        cache.save(path_of(name, sys.argv[1]))
        logits[name] = go_on(fast, cache, columns)
    save_file(logits, path_of("logits", sys.argv[1]))
