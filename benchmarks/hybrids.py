"""Two hybrids of about 150M parameters with random float32 weights, taking turns with transformers eager."""

import sys

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import attnrewrite
from attnrewrite.bench.peers import Eager
from attnrewrite.bench.timing import Ours, bench

CONTEXT = 512
SHARED = {"vocab_size": 32768, "hidden_size": 768, "tie_word_embeddings": True}
SHAPES = {
    # Three gated delta rules to one attention, as in the real model, and its sizes of heads.
    "qwen3_next": {
        "num_hidden_layers": 8,
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 12,
        "num_experts": 24,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 192,
        "shared_expert_intermediate_size": 192,
    },
    # Seven Mamba-2 layers to one attention.
    "bamba": {
        "num_hidden_layers": 16,
        "attn_layer_indices": [5, 13],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "intermediate_size": 2048,
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
    },
}


def main(families: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    for family in families or SHAPES:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHARED, **SHAPES[family])).eval()
        fused = Ours(attnrewrite.compile(model, {"fuse": True}), "fuse")
        ids = torch.randint(model.config.vocab_size, (1, CONTEXT))
        rows, failures = bench([fused, Eager(model)], ids, steps=16, repeats=5)
        name = f"{family}, {model.num_parameters() / 1e6:.0f}M"
        for row in rows:
            prefill = f"{row.prefill_tokens_per_second:.0f} | {row.prefill_ratio:.2f}"
            decode = f"{row.decode_tokens_per_second:.1f} | {row.decode_ratio:.2f}"
            print(f"| {name} | {row.contender} | {prefill} | {decode} |", *failures, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
