"""What plans cost on a real model: python -m benchmarks.quality BOOK OTHER_BOOK [--plot PLOT | --stream PLOT]

Scores the first 1,024 tokens of BOOK, with scales calibrated on OTHER_BOOK. `--stream` instead reads 32,000 tokens
of BOOK and plots the perplexity along the way.
"""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite
from attnrewrite.model import parts_of
from attnrewrite.verification.quality import compare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECE = 1000
LENGTH, PROBES, REPEAT = 1024, 3, 128


def window(sinks: int, size: int, positions: str = "absolute") -> dict:
    return {"window": {"size": size, "sinks": sinks, "positions": positions}}


def share_of_16_bits(fast) -> float:
    """The cache at LENGTH tokens, if the model were a 16-bit one, over such a model's dense cache."""
    layout, scales = parts_of(fast).layout, ("k_scale", "v_scale")
    held = sum(
        layout.slots(store.spec, LENGTH)
        * store.heads
        * size
        * (dtype.itemsize if name in scales else min(dtype.itemsize, 2))
        for store in layout.stores
        for name, size, dtype in store.parts
    )
    return held / (fast.report.to_dict(LENGTH)["original_cache_bytes"] / 2)


def recall(fast, book: torch.Tensor) -> float:
    """How much of a passage the model predicts when it comes again, about 880 tokens later."""
    pieces = book[: PROBES * LENGTH].view(PROBES, LENGTH)
    probes = torch.cat([pieces[:, :-REPEAT], pieces[:, 16 : 16 + REPEAT]], 1)
    logits = fast(probes, logits_to_keep=REPEAT).logits[:, :-1]
    return float((logits.argmax(-1) == probes[:, 1 - REPEAT :]).float().mean())


def table(model, book: torch.Tensor, scales: Path, plot: Path | None) -> None:
    int8, int4, sinks = {"kv": {"format": "int8"}}, {"kv": {"format": "int4"}}, window(4, 252, "cache")
    plans = {
        "empty": {},
        "int8": int8,
        "int4": int4,
        "int4, `exact = 0`": {"kv": {"format": "int4", "exact": 0}},
        "FP8": {"fp8": {}},
        "FP8, calibrated": {"fp8": {"scales": scales}},
        "FP8 with attention": {"fp8": {"attention": True}},
        "FP8 with attention, calibrated": {"fp8": {"attention": True, "scales": scales}},
        "window 256": window(0, 256),
        "4 sinks + 252": sinks,
        "4 sinks + 252, absolute positions": window(4, 252),
        "4 sinks + 252, int8": sinks | int8,
        "4 sinks + 252, int4": sinks | int4,
        "4 sinks + 252, FP8": sinks | {"fp8": {}},
    }
    ids, points = book[:LENGTH], {}
    original = model(ids[None]).logits[0]
    for title, plan in plans.items():
        fast = attnrewrite.compile(model, plan)
        cost, share = compare(original, fast(ids[None]).logits[0], ids), share_of_16_bits(fast)
        figures = f"{cost.perplexity:.2f} | {cost.kl:.4f} | {cost.agreement:.2f} | {recall(fast, book):.1%}"
        print(f"| {title} | {share:.2f} | {figures} |", flush=True)
        points[title.replace("`", "")] = share, cost.kl
    if plot:
        draw({title: point for title, point in points.items() if title != "empty"}, plot)


def draw(points: dict[str, tuple[float, float]], plot: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for (title, point), marker in zip(points.items(), cycle("osD^vPX"), strict=False):
        axes.plot(*point, marker, label=title, markersize=8, alpha=0.8)
    axes.set(yscale="log", xlim=(0, 0.6), xlabel="bytes, as a share of a dense 16-bit cache", ylabel="KL from dense")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(plot, dpi=100)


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
    parser.add_argument("--plot", type=Path)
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
        table(model, ids, scales, arguments.plot)


if __name__ == "__main__":
    main()
