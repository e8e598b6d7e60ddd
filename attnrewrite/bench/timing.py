"""Times a compiled model beside transformers. The contenders take turns, since a machine's speed drifts."""

import gc
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx import Node

from attnrewrite.backends.triton.tuning import tuning
from attnrewrite.bench.llama_cpp import LlamaCpp
from attnrewrite.bench.peers import Eager, StaticCompiled
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, Varies, ancestors, aten, operand, shape_at, shape_of, varies
from attnrewrite.ir.program import Store
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.support.devices import trim_heap
from attnrewrite.support.progress import Progress, no_progress, tracked

FORMAT_VERSION = 1
OURS, EAGER = "attnrewrite", Eager.name
SETTLING_STEPS = 4
"""Untimed, after the prompt: they cross into the next bucket, and let a CUDA graph be captured."""

_PROBED_BYTES, _TURNS = 2**29, 7


class Contender(Protocol):
    name: str

    def start(self, ids: Tensor, room: int) -> tuple[Tensor, Any]:
        """The prompt's last logits, and a cache with `room` for more tokens."""

    def step(self, token: Tensor, cache: Any) -> Tensor: ...

    def cache_bytes(self, cache: Any) -> int: ...


class Ours:
    def __init__(self, fast: CompiledModel, name: str = OURS) -> None:
        self.fast, self.name = fast, name

    def start(self, ids: Tensor, room: int) -> tuple[Tensor, Any]:
        cache = self.fast.new_cache(len(ids))
        logits = self.step(ids, cache)
        cache.evict()
        return logits, cache

    def step(self, token: Tensor, cache: Any) -> Tensor:
        logits: Tensor = self.fast(token, cache=cache, logits_to_keep=1).logits
        return logits

    def cache_bytes(self, cache: Any) -> int:
        return int(cache.nbytes)


@dataclass(frozen=True)
class Run:
    prefill_seconds: float
    decode_seconds: float
    whole_seconds: float
    cache_bytes: int
    peak_bytes: int | None


@dataclass(frozen=True)
class Measurement:
    """Medians over the repeats. A ratio is the median of each repeat's own ratio to one of the peers."""

    contender: str
    context: int
    batch: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    prefill_ratio: float | None
    decode_ratio: float | None
    cache_bytes: int
    peak_bytes: int | None
    compile_seconds: float
    """What the first run took beyond a usual one, plus `compile` itself in our first result."""


def describe_device(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name())
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def contenders(fast: CompiledModel, model: nn.Module, peers: Sequence[str]) -> list[Contender]:
    kinds: dict[str, Callable[[nn.Module], Contender]] = {
        "eager": Eager,
        "compiled": StaticCompiled,
        "llama.cpp": partial(LlamaCpp, weights=fast.plan.weights.format),
    }
    return [Ours(fast), *(kinds[peer](model) for peer in peers)]


@torch.no_grad()
def tune(fast: CompiledModel, ids: Tensor) -> list[str]:
    """Tunes the Triton kernels on the last chunk of a prompt and on the next token, and says what was found."""
    cache, (*earlier, last) = fast.new_cache(len(ids)), ids.split(parts_of(fast).runner.chunk, 1)
    for chunk in earlier:
        fast(chunk, cache=cache, logits_to_keep=1)
    with tuning() as found:
        fast(last, cache=cache, logits_to_keep=1)
        fast(last[:, -1:], cache=cache)
    return list(found.values())


@torch.no_grad()
def bench(
    entrants: Sequence[Contender],
    ids: Tensor,
    steps: int,
    repeats: int,
    setup_seconds: float = 0.0,
    progress: Progress = no_progress,
    against: str = EAGER,
) -> tuple[list[Measurement], list[str]]:
    """Measurements for one prompt [batch, context], and a line for each peer that failed on it."""
    batch, context = ids.shape
    runs: dict[str, list[Run]] = {entrant.name: [] for entrant in entrants}
    failures, stage = [], f"{batch} x {context:,} tokens"
    for _ in tracked(range(repeats + 1), stage, progress):
        for entrant in (entrant for entrant in entrants if entrant.name in runs):
            try:
                runs[entrant.name].append(_run(entrant, ids, steps))
            except Exception as error:  # A peer may run out of memory, or not support this model.
                if isinstance(entrant, Ours):
                    raise
                failures.append(f"{entrant.name} failed at {stage}: {type(error).__name__}: {str(error)[:200]}")
                del runs[entrant.name]

    def median(timed: list[Run], field: str) -> float:
        return float(statistics.median(getattr(run, field) for run in timed))

    def ratio(timed: list[Run], field: str) -> float | None:
        pairs = list(zip(runs.get(against, [])[1:], timed, strict=False))
        return statistics.median(getattr(own, field) / getattr(run, field) for own, run in pairs) if pairs else None

    results = [
        Measurement(
            contender=name,
            context=context,
            batch=batch,
            prefill_tokens_per_second=batch * context / median(timed, "prefill_seconds"),
            decode_tokens_per_second=batch * steps / median(timed, "decode_seconds"),
            prefill_ratio=ratio(timed, "prefill_seconds"),
            decode_ratio=ratio(timed, "decode_seconds"),
            cache_bytes=timed[-1].cache_bytes,
            peak_bytes=timed[-1].peak_bytes,
            compile_seconds=max(first.whole_seconds - median(timed, "whole_seconds"), 0)
            + setup_seconds * (name == OURS),
        )
        for name, (first, *timed) in runs.items()
    ]
    return results, failures


def _run(entrant: Contender, ids: Tensor, steps: int) -> Run:
    def now() -> float:
        if ids.device.type != "cpu":
            torch.get_device_module(ids.device).synchronize()
        return time.perf_counter()

    with peak_memory(ids.device) as peak:
        began = now()
        logits, cache = entrant.start(ids, SETTLING_STEPS + steps)
        prefilled = settled = now()
        for step in range(SETTLING_STEPS + steps):
            settled = now() if step == SETTLING_STEPS else settled
            logits = entrant.step(logits[:, -1:].argmax(-1), cache)
        ended = now()
        return Run(prefilled - began, ended - settled, ended - began, entrant.cache_bytes(cache), peak())


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int | None]]:
    """Yields a function that gives the most memory in use since entry, beyond what was in use then."""
    gc.collect()
    if device.type != "cpu":
        card = torch.get_device_module(device)
        card.reset_peak_memory_stats()
        before = card.memory_allocated()
        yield lambda: int(card.max_memory_allocated() - before)
    elif trim_heap():

        def resident(field: str) -> int:
            return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        except OSError:
            yield lambda: None
        else:
            before = resident("VmRSS")
            yield lambda: resident("VmHWM") - before
    else:
        yield lambda: None


def plot(results: Sequence[Measurement], path: Path, title: str, file_type: str) -> None:
    from matplotlib.figure import Figure

    panels = {
        "prefill_tokens_per_second": "prefill, tokens/s",
        "decode_tokens_per_second": "decode, tokens/s",
        "cache_bytes": "cache, MiB",
    }
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (field, label) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for contender, batch in dict.fromkeys((result.contender, result.batch) for result in results):
            line = [result for result in results if (result.contender, result.batch) == (contender, batch)]
            values = [getattr(result, field) / (2**20 if field == "cache_bytes" else 1) for result in line]
            axes.plot([result.context for result in line], values, marker="o", label=f"{contender}, batch {batch}")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="context, tokens", title=label, ylim=(0, None))
    figure.axes[-1].legend()
    figure.savefig(path, format=file_type)


def read_bytes_per_second(device: torch.device) -> float:
    """The quickest of several sums over a tensor that no cache can hold."""
    values, quickest = torch.ones(_PROBED_BYTES // 4, device=device), math.inf
    # A processor reads several streams more quickly than one, so both ways are tried.
    ways: list[Callable[[], torch.Tensor]] = [values.sum, partial(torch.dot, *values.chunk(2))]
    for read in ways * _TURNS:
        began = time.perf_counter()
        float(read())
        quickest = min(quickest, time.perf_counter() - began)
    return _PROBED_BYTES / quickest


def step_bytes(fast: CompiledModel, batch: int, length: int) -> float:
    """What a decode step must read: the weights, of experts the share that is expected to be chosen, and the cache."""
    program = parts_of(fast).program
    shares: dict[Node, float] = {}
    for node in program.calls(ops.routed_linear) + program.calls(ops.packed_routed_linear):
        (choices,), count = shape_at(shape_of(Operands(node).experts), 1), shape_of(operand(node, 1))[0]
        stacks = ancestors(node.all_input_nodes, stop=lambda used: varies(used) > Varies.WITH_WEIGHTS)
        shares |= dict.fromkeys(stacks, 1 - (1 - min(choices / count, 1)) ** batch)
    read = {
        id(weight := program.attributes[str(node.target)]): weight.nbytes * shares.get(node, 1)
        for node in program.graph.find_nodes(op="get_attr")
        if any(user.target is not aten.embedding.default for user in node.users)
    }
    specs = (ops.choice_of(node) for node in program.calls(ops.choose))
    chosen = max(((x.keep + 1) * x.page for x in specs), default=length)
    layers = {spec.layer for spec in map(ops.spec_of, program.attentions()) if spec.page and not spec.pooled}

    def tokens_read(store: Store) -> int:
        is_chosen_from = store.layer in layers and store.parts[0][0] in ("k", "latent")
        return min(
            store.spec.held(length, length), store.spec.sinks + store.spec.reach, chosen if is_chosen_from else length
        )

    cached = (tokens_read(store) * store.slot_bytes for store in program.stores)
    return float(sum(read.values()) + batch * (sum(cached) + sum(mixer.nbytes for mixer in program.mixers)))
