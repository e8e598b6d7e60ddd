"""Rounds a model to int4 with GPTQ on a calibration text, through llm-compressor. attnrewrite then reads it packed.

python examples/gptq.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt smol-gptq
attnrewrite generate smol-gptq --set weights.format=int4 --prompt "Hello"
"""

import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLES, LENGTH = 32, 512
INT4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": False, "observer": "mse"}

name, text, out = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
ids = tokenizer(Path(text).read_text()).input_ids
pieces = [ids[first : first + LENGTH] for first in range(0, len(ids) - LENGTH, max(len(ids) // SAMPLES, LENGTH))]
samples = Dataset.from_dict({"input_ids": pieces, "attention_mask": [[1] * LENGTH] * len(pieces)})
recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": INT4}}, ignore=["lm_head"])
oneshot(model=model, processor=tokenizer, dataset=samples, recipe=recipe, num_calibration_samples=len(pieces))
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
