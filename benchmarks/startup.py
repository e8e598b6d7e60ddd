"""From launch to exit: `attnrewrite generate` of 4 tokens, beside a script that does the same in transformers."""

import statistics
import subprocess
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype="float32")
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
talk = [{{"role": "user", "content": "Hi"}}]
inputs = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0]))
"""
OURS = ["-m", "attnrewrite", "generate", MODEL, "--prompt", "Hi", "--max-new-tokens", "4"]
COMMANDS = {"transformers": ["-c", SCRIPT], "attnrewrite": OURS, "with fuse": [*OURS, "--set", "fuse=true"]}


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


first, *turns = ({name: seconds(arguments) for name, arguments in COMMANDS.items()} for _ in range(4))
for name in COMMANDS:
    ratio = statistics.median(turn[name] / turn["transformers"] for turn in turns)
    print(f"| {name} | {first[name]:.1f} | {statistics.median(turn[name] for turn in turns):.1f} | {ratio:.2f} |")
