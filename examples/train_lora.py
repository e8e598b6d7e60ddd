"""Train LoRA under a sink window, and serve it: python examples/train_lora.py FOLDER [MODEL] [STEPS]"""

import math
import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import attnrewrite

folder, *options = sys.argv[1:]
name, steps = options[0] if options else "HuggingFaceTB/SmolLM2-135M-Instruct", int(options[1]) if options[1:] else 24
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")

# The text is Python's language reference, which repeats some paragraphs. Its last pieces are held out.
text = "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
pieces = torch.tensor(tokenizer(text[:100_000], verbose=False).input_ids).unfold(0, 384, 384).tolist()
rows = [{"input_ids": piece, "labels": piece} for piece in pieces]
training, held_out = rows[:-4], rows[-4:]

model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
fast = attnrewrite.compile(model, {"window": {"size": 60, "sinks": 4}})
arguments = TrainingArguments(folder, max_steps=steps, learning_rate=1e-3, per_device_train_batch_size=1, report_to=[])
trainer = Trainer(fast, arguments, train_dataset=training, eval_dataset=held_out)
before = math.exp(trainer.evaluate()["eval_loss"])
trainer.train()
after = math.exp(trainer.evaluate()["eval_loss"])
trainer.save_model()

# `attnrewrite serve FOLDER` loads the same files into the same engine.
loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), folder)
with attnrewrite.Engine(
    attnrewrite.compile(loaded.merge_and_unload(), f"{folder}/attnrewrite_plan.toml"), tokenizer
) as engine:
    answers = engine.generate(
        attnrewrite.Request(x["input_ids"], max_tokens=0, prompt_logprobs=True, logprobs=0) for x in held_out
    )
    scores = [entry.logprob for answer in answers for entry in answer.prompt_logprobs if entry]
served = math.exp(-sum(scores) / len(scores))
print(f"Held-out perplexity under the window: {before:.3f} before, {after:.3f} after, and {served:.3f} when served.")
