"""The README's first example with no plan: `generate` on SmolLM2 in its own bfloat16, in turns with transformers."""

import statistics
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
fast = attnrewrite.compile(model)
ids = tokenizer("The capital of France is", return_tensors="pt").input_ids


def rate(generator: object, tokens: int) -> float:
    began = time.perf_counter()
    generator.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens)
    return tokens / (time.perf_counter() - began)


for tokens in (16, 64):
    turns = [(rate(fast, tokens), rate(model, tokens)) for _ in range(7)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"| {tokens} | {ours:.1f} | {theirs:.1f} | {statistics.median(a / b for a, b in turns):.2f} |")
