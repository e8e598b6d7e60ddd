"""Checks families against their originals. `python -m tests.sweep` does them all and writes docs/families.md.

With names such as `llama` or `vision:llava` it does only those, and keeps the last outcomes of the others.
"""

import inspect
import json
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from multiprocessing import get_context
from unittest import mock

import torch
import transformers

import attnrewrite
from attnrewrite.training.graph import UncachedGraph
from tests import sweep_vision
from tests.family_settings import default_config
from tests.gradients import gradient_gap, gradients, next_token_loss
from tests.helpers import ROOT, gap, in_chunks, kept_tokens_logits, mean_kl, own_logits, random_ids, real_cache_bytes
from tests.sweep_page import Outcome, worse_than_listed, write_page
from tests.tiny_families import FAMILIES, LOADERS, missing_kinds, tiny_family
from tests.tiny_models import SIZES
from tests.tiny_vlms import image_layout

LEAST_RIGHT = {"causal": 185, "vision": 60}
OUTCOMES = ROOT / "build" / "families.json"
TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 1e-4

BEYOND_ROUNDING = 1e-4
"""A change must pass this to count. Two runs that should agree differ by about 1e-5."""
FP8_CHUNKING_KL, FP8_COST_KL = 2e-3, 0.5
SINKS, SIZE = 2, 7


def one_layer(family):
    """The family's tiny model with only its first layer, or None if it cannot be built so."""
    config = tiny_family(family).config.to_dict()
    depth = next(keys for keys in SIZES if "n_layer" in keys)
    overrides = {key: 1 for key in depth if key in config} | {key: 0 for key in config if "shared_layers" in key}
    overrides |= {
        key: value[:1]
        for key, value in config.items()
        if key.endswith(("layer_types", "_layers", "_pattern")) and isinstance(value, list)
    }
    if "attention_types" in config:
        overrides = {"num_layers": 1, "attention_types": [[["global"], 1]]}
    try:
        return tiny_family(family, **overrides)
    except Exception:
        return None


def check_window(model, ids):
    """The oracle's name and the error. With one layer, against the original on the kept tokens."""
    fast = attnrewrite.compile(model, {"window": {"size": SIZE, "sinks": SINKS}})
    logits, row = in_chunks(fast, ids[:1], [5, 1, 70, 1])[0], ids[0]
    has_memory = len(fast.report.layers) > 1 or has_mixers(fast)  # Of tokens that have left the window.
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


def has_mixers(fast):
    return bool(fast.report.to_dict(1)["mixers"])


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


def check_family(family, model=None):
    """A model on text alone."""
    model, ids = model or tiny_family(family), random_ids(2, 80)
    fast = attnrewrite.compile(model, {"buckets": {"size": 16, "chunk": 24}})
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    logits, expected = in_chunks(fast, ids, [37, 1, 1, 30, 1], mask), own_logits(model, ids[:1])
    error = max(gap(logits[0], expected[0]), gap(logits[1, 5:], own_logits(model, ids[1:, 5:])[0]))
    found = what_was_found(fast)
    has_indexer = "indexer" in found
    if has_indexer or has_mixers(fast):
        error = max(error, generate_error(model, fast, 12 if has_indexer else 4))
    if has_indexer or not fast.report.layers:
        return Outcome("right" if error < TOLERANCE else "WRONG", found, error)

    with warnings.catch_warnings(action="ignore"):
        oracle, window_error = check_window(model if has_mixers(fast) else one_layer(family) or model, ids)
        positions, fp8_is_right = check_fp8(model, ids[:1], expected)
    checks = {
        "logits": error < TOLERANCE,
        "window": window_error < TOLERANCE,
        "fp8": fp8_is_right,
        "original cache": reports_the_real_cache(fast, model, ids[:, :10]),
    }
    failed = ", ".join(name for name, holds in checks.items() if not holds)
    return Outcome("WRONG" if failed else "right", failed or found, max(error, window_error), positions, oracle)


def check_vision_family(family, model):
    fast, oracle = attnrewrite.compile(model, sweep_vision.PLAN), tiny_family(family, "vision")
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        return Outcome("refused", "it compiles for text, and takes no pixel_values")
    error = sweep_vision.largest_error(image_layout(oracle), oracle, fast)
    return Outcome("right" if error < TOLERANCE else "WRONG", what_was_found(fast), error)


@torch.enable_grad()
def gradient_error(model):
    """In training mode, with the model's own rates of dropout in the graph and none of them applied."""
    ids, run = random_ids(1, 80) % 97 + 3, UncachedGraph.__call__
    with mock.patch.object(UncachedGraph, "__call__", lambda own, call, *x: run(own, replace(call, drops=False), *x)):
        try:
            logits = attnrewrite.compile(model).train()(ids).logits
        except attnrewrite.UnsupportedModel as refusal:
            return first_sentence(refusal).removeprefix("in training mode, ")
    expected = own_logits(model, ids)
    if expected.shape != logits.shape:  # It gives the last token's alone.
        logits, expected, ids = (torch.cat([x[:, -1:]] * 2, 1) for x in (logits, expected, ids))
    return gradient_gap(*(gradients(next_token_loss(x, ids), model.parameters()) for x in (logits, expected)))


def what_was_found(fast):
    parts = [part for layer in fast.report.layers for part in f"{layer.encoding}, {layer.mask}".split(", ")]
    parts += ["latent"] * ("latent" in fast.report.passes)
    parts += [mixer["op"] for mixer in fast.report.to_dict(1)["mixers"]]
    return ", ".join(part for part in dict.fromkeys(parts) if part not in ("none", "causal"))


def first_sentence(error):
    return " ".join(str(error).split()).split(". ")[0].removesuffix(".")


def built(family, kind):
    """The tiny model. An encoder-decoder is refused by its config alone, so it keeps its size and has no weights."""
    config = default_config(family)
    try:
        if kind == "causal" or not config.is_encoder_decoder:
            return tiny_family(family, kind)
    except Exception as error:
        with suppress(type(error)), torch.device("meta"):
            LOADERS[kind].from_config(config)
            raise RuntimeError("only the tiny model cannot be built") from error
        return Outcome("unbuilt", f"{type(error).__name__}: {first_sentence(error)}")
    with torch.device("meta"):
        return LOADERS[kind].from_config(config)


@torch.no_grad()
def outcome_of(family, kind):
    if isinstance(model := built(family, kind), Outcome):
        return model
    if missing := missing_kinds(family, kind, model):
        return Outcome("INCOMPLETE", ", ".join(missing))
    try:
        outcome = (check_family if kind == "causal" else check_vision_family)(family, model)
    except (attnrewrite.UnsupportedModel, attnrewrite.ContextOverflow) as refusal:
        return Outcome("refused", first_sentence(refusal))
    if outcome.status == "right":
        outcome.gradient = gradient_error(tiny_family(family, kind))
        if isinstance(outcome.gradient, float) and not outcome.gradient < GRADIENT_TOLERANCE:
            outcome.status = "WRONG"
    return outcome


def _check_in_worker(name):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    kind, family = name.split(":")
    try:
        outcome = outcome_of(family, kind)
    except Exception:
        outcome = Outcome("CRASHED", traceback.format_exc(-2))
    print(name, *astuple(outcome), sep=" | ", file=sys.stderr, flush=True)
    return asdict(outcome)


def main():
    every = [f"{kind}:{family}" for kind, families in FAMILIES.items() for family in families]
    chosen = [name if ":" in name else f"causal:{name}" for name in sys.argv[1:]]
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        new = dict(zip(chosen or every, pool.map(_check_in_worker, chosen or every), strict=True))
    known = (json.loads(OUTCOMES.read_text()) if chosen and OUTCOMES.exists() else {}) | new
    OUTCOMES.parent.mkdir(exist_ok=True)
    OUTCOMES.write_text(json.dumps(known))
    outcomes = {name: Outcome(**fields) for name, fields in known.items()}
    if failed := [name for name, outcome in outcomes.items() if outcome.status.isupper()]:
        sys.exit(f"wrong, incomplete or crashed: {' '.join(failed)}")
    if lost := worse_than_listed(outcomes):
        sys.exit(f"worse than in docs/families.md: {' '.join(lost)}. If that is meant, delete their rows first.")
    if known.keys() >= set(every):
        by_kind = {kind: {x: outcomes[f"{kind}:{x}"] for x in names} for kind, names in FAMILIES.items()}
        write_page(by_kind)
        for kind, least in LEAST_RIGHT.items():
            if (right := sum(x.status == "right" for x in by_kind[kind].values())) < least:
                sys.exit(f"only {right} {kind} families are right, and at least {least} should be")


if __name__ == "__main__":
    main()
