"""`attnrewrite bench`."""

import time
from dataclasses import asdict
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from attnrewrite.cli.console import note, plain, print_json, progress, size, stderr, stdout, table
from attnrewrite.cli.options import Json, check_plot, file_option, whole_number
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError
from attnrewrite.support.files import replacing
from attnrewrite.support.limits import MOST_REPEATS, MOST_ROWS, MOST_TIMED_TOKENS

if TYPE_CHECKING:
    from attnrewrite.bench.timing import Measurement


class Peers(StrEnum):
    all = "all"
    eager = "eager"
    compiled = "compiled"
    llama_cpp = "llama.cpp"
    none = "none"


def _numbers(option: str, text: str, most: int) -> list[int]:
    numbers = [whole_number(part) or 0 for part in text.replace(",", " ").split()]
    if not numbers or not all(1 <= number <= most for number in numbers):
        raise InputError(f"{option} is {text!r}; give whole numbers from 1 to {most:,}, such as 128,4k")
    return numbers


def bench(
    source: Source,
    context: Annotated[str, Option(metavar="N,N", help="Prompt lengths.")] = "128,1024",
    batch: Annotated[str, Option(metavar="N,N", help="Batch sizes.")] = "1",
    steps: Annotated[int, Option(min=1, max=MOST_REPEATS, help="Decode steps to time.")] = 32,
    repeats: Annotated[int, Option(min=1, max=MOST_REPEATS, help="Timed turns for each contender.")] = 5,
    peers: Annotated[
        Peers, Option(metavar="NAME", help="eager or compiled transformers, llama.cpp, all or none.")
    ] = Peers.all,
    random_weights: Annotated[bool, Option("--random-weights", help="Build the model from its config alone.")] = False,
    tune: Annotated[bool, Option("--tune", help="On a CUDA card, first find and keep the best tiles.")] = False,
    plot: Annotated[Path | None, file_option("Draw the results, as PNG, SVG or PDF.")] = None,
    as_json: Json = False,
) -> None:
    """Time a plan beside transformers and llama.cpp."""
    plan = source.load_plan()
    contexts = _numbers("--context", context, MOST_TIMED_TOKENS)
    batches = _numbers("--batch", batch, MOST_ROWS)
    if (tokens := max(contexts) * max(batches)) > MOST_TIMED_TOKENS:
        raise InputError(f"--batch times --context is {tokens:,} tokens; use at most {MOST_TIMED_TOKENS:,}")
    if random_weights and source.load_in_4bit:
        raise InputError("--load-in-4bit quantises a checkpoint as it loads, so it cannot go with --random-weights")
    picture = plot and check_plot(plot)

    from attnrewrite.bench import timing as tool
    from attnrewrite.bench.llama_cpp import is_installed
    from attnrewrite.model import parts_of
    from attnrewrite.runtime.selfcheck import random_ids

    device, dtype = source.torch_device(), source.torch_dtype()
    if tune and (device.type != "cuda" or plan.backend not in ("auto", "triton")):
        raise InputError("--tune is for the triton backend on a CUDA card. A CPU's products are timed without it.")
    if peers is Peers.llama_cpp and not is_installed():
        raise InputError("--peers llama.cpp needs two more packages: pip install llama-cpp-python gguf")
    every = ["eager", "compiled", *["llama.cpp"] * (is_installed() and device.type == "cpu")]
    chosen = {Peers.all: every, Peers.none: []}.get(peers, [peers])

    model = source.checkpoint().random_model(device, dtype) if random_weights else source.load_model()
    began = time.perf_counter()
    fast = source.compile(plan, model)
    setup = time.perf_counter() - began
    runner = parts_of(fast).runner
    layout = runner.layout
    longest = max(contexts) + steps + tool.SETTLING_STEPS
    layout.check_fits(longest)
    layout.check_memory(layout.nbytes(longest, max(batches)), longest, max(batches))

    if tune:
        with stderr.status("Tuning"):
            for line in tool.tune(fast, random_ids(runner, max(batches), max(contexts)).to(fast.device)):
                note(line)
    entrants = tool.contenders(fast, model, chosen)
    against = entrants[-1].name if peers is Peers.llama_cpp else tool.EAGER
    results: list[Measurement] = []
    failures: list[str] = []
    with progress() as update:
        for shape in product(batches, contexts):
            ids = random_ids(runner, *shape).to(fast.device)
            found, failed = tool.bench(entrants, ids, steps, repeats, 0 if results else setup, update, against)
            results += found
            failures += failed

    bandwidth = tool.read_bytes_per_second(fast.device)
    steps_a_second = {x: x.decode_tokens_per_second / x.batch for x in results if x.contender == tool.OURS}
    shares = {x: tool.step_bytes(fast, x.batch, x.context) * rate / bandwidth for x, rate in steps_a_second.items()}
    title = f"{fast.report.model}, {str(fast.dtype).removeprefix('torch.')}, {tool.describe_device(fast.device)}"
    if plot and picture:
        with replacing(plot, picture) as scratch:
            tool.plot(results, scratch, title, plot.suffix[1:].lower())
    if as_json:
        about = {
            "version": tool.FORMAT_VERSION,
            "setting": title,
            "plan": plan.to_dict(),
            "backend": fast.report.backend,
            "memory_bytes_per_second": bandwidth,
        }
        rows = [asdict(result) | {"bandwidth_share": shares.get(result)} for result in results]
        print_json(about | {"failures": failures, "results": rows})
    else:
        _print_table(title, results)
        reached = ", ".join(f"{share:.0%} at {result.batch}x{result.context}" for result, share in shares.items())
        stdout.print(f"\nThe memory can be read at {bandwidth / 1e9:,.0f} GB/s. Decoding reaches {reached}.")
    for failure in failures:
        note(failure, "yellow")


def _print_table(title: str, results: list["Measurement"]) -> None:
    def speed(rate: float, ratio: float | None) -> str:
        return f"{rate:,.{int(rate < 100)}f}" + (f" {ratio:.2f}x" if ratio else "")

    shown = table("tokens", "", "prefill/s", "decode/s", "cache", "peak", "compile", numbers=5)
    for result in results:
        shown.add_row(
            f"{result.batch}x{result.context}",
            result.contender,
            speed(result.prefill_tokens_per_second, result.prefill_ratio),
            speed(result.decode_tokens_per_second, result.decode_ratio),
            size(result.cache_bytes),
            "-" if result.peak_bytes is None else size(result.peak_bytes),
            f"{result.compile_seconds:.0f} s",
        )
    stdout.print(plain(title), style="bold")
    stdout.print(shown)
