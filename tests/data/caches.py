"""How the saved caches in this folder were made: `python -m tests.data.caches VERSION`, with that version's code."""

import sys
from pathlib import Path

import torch

import attnrewrite
from tests.own_code import OwnConfig, OwnModel
from tests.tiny_models import tiny_model

IDS = torch.arange(3, 143).view(2, 70)
MASK = torch.ones_like(IDS)
MASK[0, :3], MASK[1, 5:9] = 0, 0
WINDOW = {"window": {"size": 20, "sinks": 3}, "fp8": {"kv": True}}
CACHES = {"dense": ({}, 12), "ring": (WINDOW | {"buckets": {"max_length": 30}}, 60)}
"""The plan of each file, and the columns that it holds."""
GROWING = {"buckets": {"max_length": 200}}
"""The plan of the file "growing", which holds 12 columns from a model whose table grows with use."""


def growing_model():
    return fixed_model(OwnModel(OwnConfig("PackedRope", layers=1)).eval())


def fixed_model(model=None):
    """Its weights come from a formula, which no change to a random generator can alter."""
    model = (model or tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1)).requires_grad_(False)
    for name, weight in model.named_parameters():
        values = (torch.arange(weight.numel()).square() * (37 + len(name)) % 1009 - 504).view_as(weight)
        weight.copy_(values / 2048 + (weight.dim() == 1))
    return model


def path_of(name, version):
    return Path(__file__).with_name(f"cache_v{version}_{name}.safetensors")


if __name__ == "__main__":
    for name, (plan, columns) in CACHES.items():
        fast = attnrewrite.compile(fixed_model(), plan)
        fast(IDS[:, :columns], MASK[:, :columns], cache=(cache := fast.new_cache(2)))
        cache.save(path_of(name, sys.argv[1]))
    fast = attnrewrite.compile(growing_model(), GROWING)
    fast(IDS[:1, :12], cache=(cache := fast.new_cache()))
    cache.save(path_of("growing", sys.argv[1]))
