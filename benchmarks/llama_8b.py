"""Decoding with a random-weight model of Llama-3-8B's shape at 8k tokens, beside transformers compiled.

`--tiny` shrinks it, to try this file's own code on a CPU.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import attnrewrite
from attnrewrite.bench.peers import StaticCompiled
from attnrewrite.bench.timing import Ours, bench, step_bytes
from attnrewrite.model import CompiledModel
from benchmarks.kernels import DEVICE, DTYPE, ON_CARD, copy_bandwidth

FULL_SIZE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
FULL_SIZE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
TINY = dict(zip(FULL_SIZE, (64, 96, 2, 211, 4, 2, 512), strict=True))


class Filled(StaticCompiled):
    """Its cache is filled with noise, since only its decoding is timed."""

    def start(self, ids: torch.Tensor, room: int) -> tuple[torch.Tensor, object]:
        config = self.model.config
        cache = self._cache(len(ids), ids.shape[1] + room)
        noise = torch.randn(
            len(ids), config.num_key_value_heads, ids.shape[1], config.head_dim, dtype=DTYPE, device=DEVICE
        )
        for layer in range(config.num_hidden_layers):
            cache.update(noise, noise, layer)
        return noise.new_zeros(len(ids), 1, 2), cache


def trace(fast: CompiledModel, path: Path) -> None:
    cache, token = fast.new_cache(), torch.ones(1, 1, dtype=torch.long, device=DEVICE)
    with torch.profiler.profile() as profile:
        for _ in range(4):
            fast(token, cache=cache)
    profile.export_chrome_trace(str(path))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--trace", type=Path, help="write the profile of some decode steps to this file")
    options = parser.parse_args()
    with DEVICE:
        config = LlamaConfig(**TINY if options.tiny else FULL_SIZE)
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    context, steps, bandwidth = 40 if options.tiny else 8192, 2 if options.tiny else 32, copy_bandwidth()
    ids, fuse = torch.randint(config.vocab_size, (1, context), device=DEVICE), {"fuse": ON_CARD}
    plans = {"fuse": fuse, "without fuse": {"fuse": False}, "int4 weights": fuse | {"weights": {"format": "int4"}}}
    for title, plan in plans.items():
        fast = attnrewrite.compile(model, plan)
        (ours,), _ = bench([Ours(fast)], ids, steps, repeats=2)
        share = ours.decode_tokens_per_second * step_bytes(fast, 1, context) / bandwidth
        rates = f"prefill {ours.prefill_tokens_per_second:,.0f}, decode {ours.decode_tokens_per_second:,.0f} tokens/s"
        print(f"{title}: {rates}, {share:.0%} of the bandwidth limit", flush=True)
        if options.trace and plan is fuse:
            trace(fast, options.trace)
    rows, failures = bench([Filled(model)] if ON_CARD else [], ids, steps, repeats=2)
    print(*(f"{row.contender}: decode {row.decode_tokens_per_second:,.0f} tokens/s" for row in rows), *failures)


if __name__ == "__main__":
    main()
