"""One training step with a window of 256 and a learnt bias, on SmolLM2's shape in float32 with random weights."""

import statistics
import time

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import attnrewrite
from attnrewrite.bench.timing import peak_memory
from attnrewrite.passes import ScoreMod

WINDOW, TOKENS, TURNS = 256, 4096, 2
LAYERS = 12  # With all 30, the original needs more than 24 GiB.
LONGER = (5000, 10000, 20000, 40000)
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SHAPE |= {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": max(LONGER)}

torch.manual_seed(0)
table = nn.Parameter(torch.randn(SHAPE["num_attention_heads"], WINDOW))


def build(**changes):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE | changes)).eval()
    bias = ScoreMod(lambda s, b, h, q, k: s + table[h, (q - k).clamp(0, WINDOW - 1)])
    fast = attnrewrite.compile(model, {"window": {"size": WINDOW}, "fuse": False}, passes=[bias]).train()
    fast(torch.ones(1, 8, dtype=torch.long), labels=torch.ones(1, 8, dtype=torch.long)).loss.backward()
    return model, fast


def masked(model, ids):
    distance = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
    mask = table[:, distance.clamp(0, WINDOW - 1)].masked_fill((distance < 0) | (distance >= WINDOW), -torch.inf)
    return model(ids, attention_mask=mask[None], labels=ids, use_cache=False).loss


def step(fast, loss_of):
    """The seconds, the peak in MiB beside the weights, and the bias's gradient."""
    fast.zero_grad()
    with peak_memory(table.device) as peak:
        began = time.perf_counter()
        loss_of().backward()
        return time.perf_counter() - began, peak() / 2**20, table.grad


model, fast = build(num_hidden_layers=LAYERS)
ids = torch.randint(SHAPE["vocab_size"], (1, TOKENS))
turns = [(step(fast, lambda: fast(ids, labels=ids).loss), step(fast, lambda: masked(model, ids))) for _ in range(TURNS)]
ours, theirs = zip(*turns, strict=True)
print(f"The gradients of the bias differ by {float((ours[0][2] - theirs[0][2]).norm() / theirs[0][2].norm()):.0e}")
for at, unit in enumerate(("s", "MiB")):
    own, other = (statistics.median(x[at] for x in runs) for runs in (ours, theirs))
    print(f"{own:,.1f} {unit}, and {other:,.1f} {unit} with the bias as a mask: {own / other:.2f}", flush=True)

model, fast = build(num_hidden_layers=2, vocab_size=1024)
for length in LONGER:
    ids = torch.randint(1024, (1, length))
    seconds, most, _ = step(fast, lambda ids=ids: fast(ids, labels=ids).loss)
    print(f"Two layers and {length:,} tokens: {seconds:.1f} s, {most:,.0f} MiB", flush=True)
