"""From launch to exit: `attnrewrite generate` of 4 tokens, beside a script that does the same in transformers.

Both run on the CPU in float32.
"""

import os
import statistics
import subprocess
import sys
import tempfile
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
OURS = [
    "-m",
    "attnrewrite",
    "generate",
    MODEL,
    "--prompt",
    "Hi",
    "--max-new-tokens",
    "4",
    "--dtype",
    "float32",
    "--device",
    "cpu",
]


def seconds(arguments: list[str], **environment: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - began


def turn() -> dict[str, float]:
    """A first start finds nothing of ours or of Inductor's on disk."""
    with tempfile.TemporaryDirectory() as folder:
        empty = {"ATTNREWRITE_DISK_CACHE": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        first = seconds(OURS, **empty)
        return {"transformers": seconds(["-c", SCRIPT]), "first start": first, "later start": seconds(OURS, **empty)}


seconds(["-c", SCRIPT])
turns = [turn() for _ in range(5)]
for name in turns[0]:
    ratio = statistics.median(each[name] / each["transformers"] for each in turns)
    print(f"| {name} | {statistics.median(each[name] for each in turns):.1f} | {ratio:.2f} |")
