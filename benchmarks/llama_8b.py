"""Decoding with a random-weight model of Llama-3-8B's shape at 32k tokens, beside transformers compiled.

`--tiny` shrinks it, to try this file's own code on a CPU.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import attnrewrite
from attnrewrite.bench.peers import StaticCompiled
from attnrewrite.bench.timing import Ours, bench
from benchmarks.kernels import DEVICE, DTYPE, copy_bandwidth

FULL_SIZE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
FULL_SIZE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
TINY = dict(zip(FULL_SIZE, (64, 96, 2, 211, 4, 2, 512), strict=True))


class Filled(StaticCompiled):
    """Its cache is filled with noise: a masked prefill of 8 x 32k tokens would take most of the time allowed."""

    def start(self, ids: torch.Tensor, room: int) -> tuple[torch.Tensor, object]:
        self.batch, config = len(ids), self.model.config
        cache = self._cache(ids.shape[1] + room)
        noise = torch.randn(
            len(ids), config.num_key_value_heads, ids.shape[1], config.head_dim, dtype=DTYPE, device=DEVICE
        )
        for layer in range(config.num_hidden_layers):
            cache.update(noise, noise, layer)
        return noise.new_zeros(len(ids), 1, 2), cache


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    with DEVICE:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**TINY if tiny else FULL_SIZE), dtype=DTYPE).eval()
    context, window = (96, 28) if tiny else (32768, 4092)
    weight_bytes = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    bandwidth, peer = copy_bandwidth(), Filled(model)
    for title, batch, plan in (
        ("dense", 1, {"buckets": {"max_length": context + 128}}),
        (f"4 sinks + {window}", 8, {"window": {"size": window, "sinks": 4}}),
    ):
        ids = torch.randint(model.config.vocab_size, (batch, context), device=DEVICE)
        (ours, *others), failures = bench(
            [Ours(attnrewrite.compile(model, plan | {"fuse": not tiny})), peer], ids, steps=32, repeats=2
        )
        share = ours.decode_tokens_per_second / batch * (weight_bytes + ours.cache_bytes) / bandwidth
        rates = (f"{row.contender} {row.decode_tokens_per_second:,.0f} tokens/s," for row in (ours, *others))
        print(f"{title}, batch {batch}:", *rates, f"ours at {share:.0%} of the bandwidth limit", *failures, flush=True)


if __name__ == "__main__":
    main()
