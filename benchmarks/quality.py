"""What plans cost on a real model: python -m benchmarks.quality BOOK OTHER_BOOK [--stream PLOT]

Scores the first 1,024 tokens of BOOK, with scales calibrated on OTHER_BOOK. `--stream` instead reads 32,000 tokens
of BOOK and plots the perplexity along the way.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite
from attnrewrite.verification.quality import compare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECE = 1000


def window(sinks: int, size: int, positions: str = "absolute") -> dict:
    return {"window": {"size": size, "sinks": sinks, "positions": positions}}


def table(model, ids: torch.Tensor, scales: Path) -> None:
    plans = {
        "empty": {},
        "window 256": window(0, 256),
        "4 sinks + 252, absolute positions": window(4, 252),
        "4 sinks + 252, cache positions": window(4, 252, "cache"),
        "FP8 cache": {"fp8": {}},
        "4 sinks + 252, absolute positions, FP8 cache": window(4, 252) | {"fp8": {}},
        "4 sinks + 252, cache positions, FP8 cache": window(4, 252, "cache") | {"fp8": {}},
        "FP8 cache, calibrated": {"fp8": {"scales": scales}},
        "FP8 cache and attention": {"fp8": {"attention": True}},
        "FP8 cache and attention, calibrated": {"fp8": {"attention": True, "scales": scales}},
    }
    original = model(ids[None]).logits[0]
    for title, plan in plans.items():
        cost = compare(original, attnrewrite.compile(model, plan)(ids[None]).logits[0], ids)
        print(f"| {title} | {cost.perplexity:.2f} | {cost.kl:.4f} | {cost.agreement:.2f} |", flush=True)


def stream(model, ids: torch.Tensor, plot: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    runs = (
        ("4 sinks + 1,020", window(4, 1020, "cache"), 32),
        ("window of 1,024", window(0, 1024), 32),
        ("dense", {}, 12),
    )
    for title, plan, pieces in runs:
        fast, perplexities = attnrewrite.compile(model, plan), []
        cache = fast.new_cache()
        for first in range(0, pieces * PIECE, PIECE):
            logits = fast(ids[None, first : first + PIECE], cache=cache).logits[0]
            perplexities.append(
                float(torch.nn.functional.cross_entropy(logits, ids[first + 1 : first + PIECE + 1]).exp())
            )
        print(title, *(f"{value:.1f}" for value in perplexities), flush=True)
        axes.plot(range(PIECE, (pieces + 1) * PIECE, PIECE), perplexities, label=title, marker=".")
    axes.axvline(model.config.max_position_embeddings, color="grey", linestyle=":", label="trained length")
    axes.set(yscale="log", xlabel="tokens read", ylabel="perplexity of the last 1,000")
    axes.legend()
    figure.savefig(plot, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, nargs="+")
    parser.add_argument("--stream", type=Path)
    arguments = parser.parse_args()
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    ids = torch.tensor(tokenizer(arguments.books[0].read_text(), verbose=False).input_ids)
    if arguments.stream:
        stream(model, ids, arguments.stream)
        return
    with tempfile.TemporaryDirectory() as folder:
        attnrewrite.calibrate(
            model, arguments.books[1].read_text(), scales := Path(folder, "scales.json"), tokenizer=tokenizer
        )
        table(model, ids[:1024], scales)


if __name__ == "__main__":
    main()
