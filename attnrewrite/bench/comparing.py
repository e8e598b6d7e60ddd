"""Measures several plans on the same pieces of one text: what each costs, what it forgets, and how fast it is."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnrewrite.cache.cache import Cache
from attnrewrite.errors import InputError
from attnrewrite.hf.text import encode
from attnrewrite.model import CompiledModel
from attnrewrite.support.progress import Progress, no_progress, tracked

FORMAT_VERSION = 1
_SCORED, _DECODED = 256, 64
_CUE, _PASSAGE = 16, 24
_DEPTHS = (0.1, 0.7, 0.4, 0.25, 0.55)


class Context(NamedTuple):
    """A piece of the text with a key planted in it, and three ways to go on from there."""

    prompt: Tensor
    sequel: Tensor
    question: Tensor
    key: Tensor
    cue: Tensor
    passage: Tensor


@dataclass(frozen=True)
class PlanResult:
    plan: str
    cache_bytes: int
    kl: float
    """From the first plan's predictions."""
    perplexity: float
    keys_found: int
    passage_recall: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


class _Outcome(NamedTuple):
    cache_bytes: int
    log_probabilities: Tensor
    has_key: bool
    recall: float
    prefill_seconds: float
    decode_seconds: float


def contexts_of(ids: Tensor, tokenizer: Any, length: int, count: int) -> list[Context]:
    """They lie evenly apart in the text, and overlap if it is short."""
    if len(ids) < length:
        raise InputError(f"the text has {len(ids):,} tokens, and --length is {length:,}. Use a longer text, or less.")

    def tokens(text: str) -> Tensor:
        return torch.tensor(encode(tokenizer, text, special=False))

    start, contexts = torch.tensor(encode(tokenizer, ""), dtype=torch.long)[:1], []
    scored, question = min(_SCORED, length // 4), tokens("\n\nWhat is the pass key? The pass key is ")
    for index in range(count):
        key = random.Random(index).randrange(10_000, 100_000)
        needle = tokens(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
        text = ids[len(start) + index * (len(ids) - length) // count :][: length - len(start) - len(needle)]
        body, (depth, other) = text[:-scored], (_DEPTHS[(index + step) % len(_DEPTHS)] for step in (0, 1))
        at, far = int(len(body) * depth), int(max(len(body) - _CUE - _PASSAGE, 0) * other)
        prompt = torch.cat([start, body[:at], needle, body[at:]])
        cue, passage = text[far : far + _CUE + _PASSAGE].split([_CUE, _PASSAGE])
        contexts.append(Context(prompt, text[-scored:], question, tokens(str(key)), cue, passage))
    return contexts


@torch.no_grad()
def compare(
    models: Mapping[str, CompiledModel], contexts: Sequence[Context], progress: Progress = no_progress
) -> list[PlanResult]:
    """The models take turns on each context, since a machine's speed drifts."""
    outcomes: dict[str, list[_Outcome]] = {name: [] for name in models}
    divergences: dict[str, list[float]] = {name: [] for name in models}
    for context in tracked(contexts, "Comparing", progress):
        expected = None
        for name, fast in models.items():
            outcome = _measure(fast, Context(*(x.to(fast.device) for x in context)))
            got = outcome.log_probabilities
            expected = got if expected is None else expected
            divergences[name].append(float((expected.exp() * (expected - got)).sum(-1).mean()))
            outcomes[name].append(outcome._replace(log_probabilities=got.gather(1, context.sequel[1:, None])))
    return [
        PlanResult(
            plan=name,
            cache_bytes=max(x.cache_bytes for x in own),
            kl=max(fmean(divergences[name]), 0),
            perplexity=float(torch.cat([x.log_probabilities for x in own]).mean().neg().exp()),
            keys_found=sum(x.has_key for x in own),
            passage_recall=fmean(x.recall for x in own),
            prefill_tokens_per_second=1 / median(x.prefill_seconds for x in own),
            decode_tokens_per_second=1 / median(x.decode_seconds for x in own),
        )
        for name, own in outcomes.items()
    ]


def _measure(fast: CompiledModel, context: Context) -> _Outcome:
    """An eviction that follows a prompt sees the question and the cue, as it would in `generate`."""

    def fed(tokens: Tensor, cache: Cache, keep: int = 0) -> Tensor:
        logits: Tensor = fast(tokens[None], cache=cache, logits_to_keep=keep).logits[0]
        return logits.float().cpu()  # This also waits for the device.

    def hits(prompt: Tensor, answer: Tensor) -> Tensor:
        first = fed(prompt, own := cache.fork(), keep=1)
        own.evict()
        return torch.cat([first, fed(answer, own)[:-1]]).argmax(-1) == answer.cpu()

    cache, began = fast.new_cache(), time.perf_counter()
    fed(context.prompt, cache, keep=1)
    prefill = (time.perf_counter() - began) / len(context.prompt)
    has_key, recall = bool(hits(context.question, context.key).all()), hits(context.cue, context.passage).float().mean()
    cache.evict()
    singly, rest = context.sequel.tensor_split([min(_DECODED, len(context.sequel) - 1)])
    began = time.perf_counter()
    logits = [fed(token, cache) for token in singly.split(1)]
    decode = (time.perf_counter() - began) / len(singly)
    log_probabilities = torch.cat([*logits, fed(rest, cache)])[:-1].log_softmax(-1).clamp(min=-1e30)
    return _Outcome(cache.nbytes, log_probabilities, has_key, float(recall), prefill, decode)


def plot(results: Sequence[PlanResult], path: Path, title: str, file_type: str) -> None:
    from matplotlib.figure import Figure

    panels = {
        "cache, MiB": [x.cache_bytes / 2**20 for x in results],
        "KL": [x.kl for x in results],
        "keys found": [x.keys_found for x in results],
        "passage recalled": [x.passage_recall for x in results],
        "decode, tokens/s": [x.decode_tokens_per_second for x in results],
    }
    figure, rows = Figure(figsize=(12, 1.2 + 0.35 * len(results)), layout="constrained"), range(len(results))
    figure.suptitle(title, parse_math=False)
    for axes, (label, values) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        axes.barh(rows, values, color=[f"C{row}" for row in rows])
        axes.set(title=label, xlim=(0, None))
    figure.axes[0].set_yticks(rows, [x.plan for x in results], parse_math=False)
    figure.axes[0].invert_yaxis()
    figure.savefig(path, format=file_type)
