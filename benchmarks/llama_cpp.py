"""Models beside llama.cpp, taking turns. It needs `pip install llama-cpp-python gguf`.

python -m benchmarks.llama_cpp [smol | experts | 1b] [float32 | int8 | int4 ...] [CONTEXT ...]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

import attnrewrite
from attnrewrite.bench.llama_cpp import LlamaCpp
from attnrewrite.bench.timing import Ours, bench, read_bytes_per_second, step_bytes

SHAPES = {
    "experts": MixtralConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=12, num_attention_heads=8, num_key_value_heads=2
    ),
    "1b": LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_attention_heads=32, num_key_value_heads=4
    ),
}
words = sys.argv[1:]
torch.manual_seed(0)
if shape := next((SHAPES[word] for word in words if word in SHAPES), None):
    model = AutoModelForCausalLM.from_config(shape).eval()
else:
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
formats = [word for word in words if word in ("float32", "int8", "int4")] or ["float32", "int8", "int4"]
for name in formats:
    weights = None if name == "float32" else name
    fast, peer = attnrewrite.compile(model, {"weights": {"format": weights}}), LlamaCpp(model, weights)
    for context in [int(word) for word in words if word.isdigit()] or [128, 2048]:
        ids = torch.randint(model.config.vocab_size, (1, context))
        rows, failures = bench([Ours(fast), peer], ids, steps=32, repeats=5 if context < 1024 else 3, against=peer.name)
        ours, theirs = rows[0], rows[-1]
        assert not failures, failures
        prefill = f"{ours.prefill_tokens_per_second:,.0f} | {theirs.prefill_tokens_per_second:,.0f}"
        decode = f"{ours.decode_tokens_per_second:.1f} | {theirs.decode_tokens_per_second:.1f}"
        bandwidth = read_bytes_per_second(model.device)  # A shared machine's changes from minute to minute.
        share = step_bytes(fast, 1, context) * ours.decode_tokens_per_second / bandwidth
        ratios = (
            f"{ours.prefill_ratio:.2f} | {decode} | {ours.decode_ratio:.2f} | {share:.0%} of {bandwidth / 1e9:.0f} GB/s"
        )
        print(f"| {name}, {peer.type} | {context:,} | {prefill} | {ratios} |", flush=True)
