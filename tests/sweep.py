"""Checks families against their originals. `python -m tests.sweep` does them all and writes docs/families.md."""

import sys
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from unittest import mock

import torch
import transformers

import attnrewrite
from attnrewrite.training.graph import UncachedGraph
from tests import sweep_vision
from tests.gradients import gradient_gap, gradients, next_token_loss
from tests.helpers import ROOT, gap, in_chunks, kept_tokens_logits, mean_kl, own_logits, random_ids, real_cache_bytes
from tests.tiny_hybrids import HYBRIDS, tiny_hybrid
from tests.tiny_models import SIZES, tiny_config, tiny_model
from tests.tiny_sparse import tiny_sparse
from tests.tiny_vlms import tiny_vlm

FAMILIES = tomllib.loads((ROOT / "tests" / "families.toml").read_text())
KINDS = ("attention", "hybrid", "indexed", "vision", "other")
TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 1e-4

BEYOND_ROUNDING = 1e-4
"""A change must pass this to count. Two runs that should agree differ by about 1e-5."""
FP8_CHUNKING_KL, FP8_COST_KL = 2e-3, 0.5
SINKS, SIZE = 2, 7


@dataclass
class Outcome:
    family: str
    status: str
    detail: str = ""
    error: float = 0.0
    positions: str = ""
    window: str = ""
    gradient: float | str = ""
    """Its error, or why training is refused."""


def one_layer(family):
    """The family's tiny model with only its first layer, or None if it cannot be built so."""
    config = tiny_config(family).to_dict()
    depth = next(keys for keys in SIZES if "n_layer" in keys)
    overrides = {key: 1 for key in depth if key in config}
    overrides |= {
        key: value[:1]
        for key, value in config.items()
        if key.endswith(("layer_types", "_layers")) and isinstance(value, list)
    }
    if "attention_types" in config:
        overrides = {"num_layers": 1, "attention_types": [[["global"], 1]]}
    try:
        return tiny_model(family, **overrides)
    except Exception:
        return None


def check_window(family, model, ids):
    """The oracle's name and the error. Where one layer can be built, against the original on the kept tokens."""
    model = model if family in HYBRIDS else one_layer(family) or model
    fast = attnrewrite.compile(model, {"window": {"size": SIZE, "sinks": SINKS}})
    logits, row = in_chunks(fast, ids[:1], [5, 1, 70, 1])[0], ids[0]
    has_memory = len(fast.report.layers) > 1 or family in HYBRIDS  # Of tokens that have left the window.
    if not has_memory and fast.report.positions == "cache":
        steps = (8, 9, 10, 76, 79)
        return "kept tokens", max(gap(logits[t], kept_tokens_logits(model, row, t, SINKS, SIZE)) for t in steps)
    dense, full = own_logits(model, ids[:1])[0], SINKS + SIZE
    error = gap(logits[:full], dense[:full])
    if has_memory:
        return "until full", error if gap(logits[full], dense[full]) > BEYOND_ROUNDING else torch.inf

    # With absolute positions, the last token must ignore what it has forgotten and heed the oldest that it has kept.
    def change(places):
        changed = row.clone()
        changed[places] = 3 + (row[places] == 3)
        return gap(fast(changed[None]).logits[0, -1], logits[-1])

    return "forgetting", max(error, change(slice(SINKS, -SIZE))) if change(-SIZE) > BEYOND_ROUNDING else torch.inf


def check_fp8(model, ids, expected):
    """Its window forgets nothing, so all that it changes is due to FP8."""
    narrow = attnrewrite.compile(model, {"window": {"size": ids.shape[1] - SINKS, "sinks": SINKS}, "fp8": {"kv": True}})
    whole, chunked = narrow(ids).logits, in_chunks(narrow, ids, [37, 1])
    is_rounded = gap(whole, expected) > BEYOND_ROUNDING
    is_right = is_rounded and mean_kl(expected, whole) < FP8_COST_KL and mean_kl(whole, chunked) < FP8_CHUNKING_KL
    return narrow.report.positions, is_right


def generate_error(model, fast, steps=4):
    """Two prompts of different lengths. The original reads each one alone, with the tokens that we chose."""
    ids, mask = random_ids(2, 12, seed=1), torch.ones(2, 12, dtype=torch.long)
    mask[1, :5] = 0
    options = {"eos_token_id": None, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    result = fast.generate(ids, attention_mask=mask, max_new_tokens=steps, do_sample=False, **options)
    rows = result.sequences[:1, :-1], result.sequences[1:, 5:-1]
    return gap(torch.stack(result.logits, 1), torch.cat([own_logits(model, row)[:, -steps:] for row in rows]))


def reports_the_real_cache(fast, model, ids):
    content, real = fast.report.to_dict(ids.shape[1], len(ids)), real_cache_bytes(model, ids)
    return content["original_cache_bytes"] == sum(real) if real else not content["original_cache_measured"]


@torch.no_grad()
def check_family(family):
    transformers.logging.set_verbosity_error()
    model, ids = (tiny_hybrid if family in HYBRIDS else tiny_model)(family), random_ids(2, 80)
    try:
        fast = attnrewrite.compile(model, {"buckets": {"size": 16, "chunk": 24}})
    except attnrewrite.UnsupportedModel as refusal:
        return Outcome(family, "refused", str(refusal).split(". ")[0])
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    logits, expected = in_chunks(fast, ids, [37, 1, 1, 30, 1], mask), own_logits(model, ids[:1])
    error = max(gap(logits[0], expected[0]), gap(logits[1, 5:], own_logits(model, ids[1:, 5:])[0]))

    if family in HYBRIDS or not fast.report.layers:
        error = max(error, generate_error(model, fast))
    if not fast.report.layers:
        status = "right" if error < TOLERANCE else "WRONG"
        return Outcome(family, status, what_was_found(fast), error, "no attention", "none")

    with warnings.catch_warnings(action="ignore"):
        oracle, window_error = check_window(family, model, ids)
        positions, fp8_is_right = check_fp8(model, ids[:1], expected)
    checks = {
        "logits": error < TOLERANCE,
        "window": window_error < TOLERANCE,
        "fp8": fp8_is_right,
        "original cache": reports_the_real_cache(fast, model, ids[:, :10]),
    }
    if failed := [name for name, holds in checks.items() if not holds]:
        return Outcome(family, "WRONG", ", ".join(failed), max(error, window_error), positions, oracle)
    return Outcome(family, "right", what_was_found(fast), max(error, window_error), positions, oracle)


@torch.no_grad()
def check_indexed_family(family):
    transformers.logging.set_verbosity_error()
    model, ids = tiny_sparse(family), random_ids(2, 90)
    fast = attnrewrite.compile(model, {"buckets": {"size": 16, "chunk": 24}})
    if fast.report.max_tokens:
        return Outcome(family, "refused", "It compiles, and is refused past the length up to which it takes every key")
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    logits = in_chunks(fast, ids, [37, 1, 1, 30, 1], mask)
    errors = gap(logits[0], own_logits(model, ids[:1])[0]), gap(logits[1, 5:], own_logits(model, ids[1:, 5:])[0])
    error = max(*errors, generate_error(model, fast, steps=12))
    return Outcome(family, "right" if error < TOLERANCE else "WRONG", what_was_found(fast), error)


@torch.no_grad()
def check_vision_family(family):
    transformers.logging.set_verbosity_error()
    fast = attnrewrite.compile(tiny_vlm(family), sweep_vision.PLAN)
    error = sweep_vision.largest_error(family, tiny_vlm(family), fast)
    return Outcome(family, "right" if error < TOLERANCE else "WRONG", what_was_found(fast), error)


@torch.enable_grad()
def gradient_error(model):
    """In training mode, with the model's own rates of dropout in the graph and none of them applied."""
    ids, run = random_ids(1, 80), UncachedGraph.__call__
    with mock.patch.object(UncachedGraph, "__call__", lambda own, call, *x: run(own, replace(call, drops=False), *x)):
        try:
            logits = attnrewrite.compile(model).train()(ids).logits
        except attnrewrite.UnsupportedModel as refusal:
            return str(refusal).split(". ")[0].removeprefix("in training mode, ")
    expected = own_logits(model, ids)
    if expected.shape != logits.shape:  # It gives the last token's alone.
        logits, expected, ids = (torch.cat([x[:, -1:]] * 2, 1) for x in (logits, expected, ids))
    return gradient_gap(*(gradients(next_token_loss(x, ids), model.parameters()) for x in (logits, expected)))


def what_was_found(fast):
    parts = [part for layer in fast.report.layers for part in f"{layer.encoding}, {layer.mask}".split(", ")]
    parts += ["latent"] * ("latent" in fast.report.passes)
    parts += [mixer["op"] for mixer in fast.report.to_dict(1)["mixers"]]
    return ", ".join(part for part in dict.fromkeys(parts) if part not in ("none", "causal"))


def _check_in_worker(family):
    torch.set_num_threads(1)
    try:
        checks = {"vision": check_vision_family, "indexed": check_indexed_family}
        outcome = next((check for kind, check in checks.items() if family in FAMILIES[kind]), check_family)(family)
        if outcome.status == "right":
            makers = {"vision": tiny_vlm, "indexed": tiny_sparse}
            make = next((make for kind, make in makers.items() if family in FAMILIES[kind]), tiny_model)
            outcome.gradient = gradient_error((tiny_hybrid if family in HYBRIDS else make)(family))
            if isinstance(outcome.gradient, float) and not outcome.gradient < GRADIENT_TOLERANCE:
                outcome.status = "WRONG"
    except Exception as error:
        outcome = Outcome(family, "CRASHED", repr(error)[:300])
    print(outcome, file=sys.stderr, flush=True)
    return outcome


PAGE = """\
# Families

A *family* is a model type in transformers. These compile and match their originals within 2e-3:

| kind | right |
|---|---|
| [Only attention mixes tokens](#attention) | {counts[attention]} |
| [Hybrids](#hybrids) | {counts[hybrid]} |
| [Models with an indexer](#models-with-an-indexer) | {counts[indexed]} |
| [Vision-language models](#vision-language-models) | {counts[vision]} |
| Other recurrences, and models that are not causal or are masked by their data | {counts[other]} |

The rest are [refused](#refused). `make families` wrote this page, on a CPU with torch {torch} and transformers
{transformers}. Each family is a tiny float32 model with random weights, and is compared with its own forward without a
cache.

The column *gradient* has the error of the loss, or of a weight's gradient as a share of the largest, in
[training mode](training.md) with no dropout applied. It must be under 1e-4. Of these families, {trained} train, and
the others are [refused there](#refused-in-training).

## Attention

Each family runs in a padded batch, through chunked prefill, decoding and bucket changes. It then runs with sinks and an
FP8 cache, where chunking must change the logits by a KL under 2e-3. The report's figure for the original's cache must
equal what transformers holds. The last column says how its window was checked:

- **kept tokens**: a one-layer model equals the original run on the kept tokens alone.
- **forgetting**: with absolute positions, a one-layer model ignores the tokens that it dropped and heeds the rest.
- **until full**: the family has no form in which one attention is all that mixes tokens. So it equals the original
  until the window fills, and departs from it at the next token.

| family | found | largest error | positions under a window | window check | gradient |
|---|---|---|---|---|---|
{rows[attention]}

## Hybrids

A [hybrid](hybrids.md) gets the same checks, and also runs through `generate`.
A model with no attention has no window or FP8 to check.

| family | found | largest error | positions under a window | window check | gradient |
|---|---|---|---|---|---|
{rows[hybrid]}

## Models with an indexer

Each [chooses its keys](choosing.md#models-with-an-indexer), about 16 of 90 for the last query. It runs in a
padded batch, in chunks and through `generate`.

| family | found | largest error | gradient |
|---|---|---|---|
{rows[indexed]}

## Vision-language models

Each reads text and [images](images.md) in mixed chunks, in padded rows with different images, and through `generate`.

| family | found | largest error | gradient |
|---|---|---|---|
{rows[vision]}

## Refused

| family | reason |
|---|---|
{refused}

## Refused in training

| family | reason |
|---|---|
{untrained}
"""


def table_row(outcome):
    cells = [outcome.family, outcome.detail, f"{outcome.error:.0e}", *filter(None, [outcome.positions, outcome.window])]
    cells.append(f"{outcome.gradient:.0e}" if isinstance(outcome.gradient, float) else "refused")
    return f"| {' | '.join(cells)} |"


def write_table(outcomes):
    right = {kind: [o for o in outcomes if o.status == "right" and o.family in FAMILIES[kind]] for kind in KINDS}
    rows = {kind: "\n".join(map(table_row, right[kind])) for kind in KINDS}
    page = PAGE.format(
        counts={kind: f"{len(right[kind])} of {len(FAMILIES[kind])}" for kind in KINDS},
        torch=torch.__version__,
        transformers=transformers.__version__,
        rows=rows | {"hybrid": f"{rows['hybrid']}\n{rows['other']}".rstrip()},
        refused="\n".join(f"| {o.family} | {o.detail} |" for o in outcomes if o.status == "refused"),
        trained=sum(isinstance(o.gradient, float) for o in outcomes),
        untrained="\n".join(
            f"| {o.family} | {o.gradient} |" for o in outcomes if o.gradient and isinstance(o.gradient, str)
        ),
    )
    (ROOT / "docs" / "families.md").write_text(page)


def main():
    chosen = sys.argv[1:]
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        outcomes = list(pool.map(_check_in_worker, chosen or [name for kind in KINDS for name in FAMILIES[kind]]))
    if failed := [outcome.family for outcome in outcomes if outcome.status not in ("right", "refused")]:
        sys.exit(f"wrong or crashed: {', '.join(failed)}")
    if not chosen:
        write_table(outcomes)
    refused = [o.family for o in outcomes if o.status == "refused" and o.family not in FAMILIES["other"]]
    refused = [family for family in refused if family != "kolibri1_1"]  # Its choice has two stages.
    allowed = 0 if chosen else len(FAMILIES["attention"]) - FAMILIES["target"]
    if len(refused) > allowed or set(refused) - set(FAMILIES["attention"]):
        sys.exit(f"refused: {', '.join(refused)}")


if __name__ == "__main__":
    main()
