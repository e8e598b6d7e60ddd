"""SmolLM2 in float32 under masks and score functions, taking turns with the plan's own window in one run."""

import runpy
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import attnrewrite
from attnrewrite.passes import MaskMod

TOKENS, TURNS = 4096, 5
PLAN = {"fuse": False}
EXAMPLES = Path(__file__).parent.parent / "examples" / "passes"

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
contenders = {
    "the plan's window of 256": attnrewrite.compile(model, PLAN | {"window": {"size": 256}}),
    "a MaskMod window of 256": attnrewrite.compile(model, PLAN, passes=[MaskMod(lambda b, h, q, k: q - k < 256)]),
    "no window": attnrewrite.compile(model, PLAN),
}
for name in ("dilated_mask.py", "relative_bias.py"):
    contenders[name] = attnrewrite.compile(model, PLAN, passes=runpy.run_path(str(EXAMPLES / name))["passes"])

ids = torch.randint(model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
seconds: dict[str, list[float]] = {name: [] for name in contenders}
for _ in range(TURNS):
    for name, fast in contenders.items():
        start = time.perf_counter()
        fast(ids, logits_to_keep=1)
        seconds[name].append(time.perf_counter() - start)
for name, own in seconds.items():
    ratios = [time_taken / base for time_taken, base in zip(own, next(iter(seconds.values())), strict=True)]
    print(f"| {name} | {statistics.median(own):.1f} | {statistics.median(ratios):.2f} |")
