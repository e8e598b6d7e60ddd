"""Generate with attention sinks and an FP8 cache: python examples/quickstart.py [MODEL]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")

fast = attnrewrite.compile(model, {"window": {"size": 252, "sinks": 4}, "fp8": {"kv": True}})
print(fast.report)

question = [{"role": "user", "content": "Name the capital of France."}]
inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(fast.generate(**inputs, max_new_tokens=16)[0]))
