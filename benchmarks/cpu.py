"""SmolLM2 in float32 under several plans, all taking turns with transformers eager in one run."""

import torch
from transformers import AutoModelForCausalLM

import attnrewrite
from attnrewrite.bench.peers import Eager
from attnrewrite.bench.timing import Ours, bench

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
plans = {
    "none": {},
    "4 sinks + 1,020": {"window": {"size": 1020, "sinks": 4}},
    "`fuse = false`": {"fuse": False},
}
fused, *others = (Ours(attnrewrite.compile(model, plan), name) for name, plan in plans.items())
for context, entrants in ((128, [fused]), (4096, [fused, *others])):
    ids = torch.randint(model.config.vocab_size, (1, context), generator=torch.Generator().manual_seed(0))
    rows, failures = bench([*entrants, Eager(model)], ids, steps=16, repeats=5)
    for row in rows:
        prefill = f"{row.prefill_tokens_per_second:.0f} | {row.prefill_ratio:.2f}"
        decode = f"{row.decode_tokens_per_second:.1f} | {row.decode_ratio:.2f}"
        print(f"| {row.contender} | {context:,} | {prefill} | {decode} |", *failures, flush=True)
