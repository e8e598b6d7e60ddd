"""Each kind of model, codec and retention on each backend: in chunks, under beams, through a file and in the engine.

The cells are drawn so that every two values meet at least once. `make combinations` runs all of them.
"""

import os
import random
from contextlib import nullcontext
from functools import cache
from itertools import combinations, product

import pytest
import torch

import attnrewrite
from attnrewrite import PlanError
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.model import parts_of
from attnrewrite.passes import MaskMod
from attnrewrite.runtime.runner import Runner
from examples import own_codec
from tests.batching import Caller, tokens
from tests.helpers import DEVICE, assert_close, mean_kl, modded_logits, random_ids
from tests.hpu.gaudi import gaudi
from tests.test_export import exported
from tests.tiny_hybrids import FULL, LINEAR, tiny_hybrid
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("capture_each_model_once", "only_our_kernels")

MODELS = {
    "grouped": lambda: tiny_model("llama", num_hidden_layers=1),
    "latent": lambda: tiny_model("deepseek_v3", kv_lora_rank=32, num_hidden_layers=1),
    "hybrid": lambda: tiny_hybrid("qwen3_next", layer_types=[LINEAR, FULL], num_hidden_layers=2),
    "mixers": lambda: tiny_hybrid("lfm2", layer_types=["conv"], num_hidden_layers=1),
}
CODECS = {
    "plain": ({}, 1e-8),
    "fp8": ({"fp8": {}}, 0.02),
    "int8": ({"kv": {"format": "int8"}}, 1e-3),
    "int4": ({"kv": {"format": "int4", "exact": 8}}, 0.1),
    "own": ({own_codec.BellSection.section: {"exact": 8}}, 0.2),
}
"""The plan of each, and the most KL that its rounding may cost. tests/test_kv.py and the like have exact formulas."""
SPANS = [9, 9, 1000, 30]


def recent_or_first(b, h, q, k):
    return (q - k < 30) | (k < 2)


RETENTIONS = {
    "all": ({}, None),
    "window": ({"window": {"size": 30, "sinks": 2, "positions": "absolute"}}, recent_or_first),
    "spans": ({"window": {"size": [SPANS], "sinks": 2}}, lambda b, h, q, k: (q - k < torch.tensor(SPANS)[h]) | (k < 2)),
    "mask": ({}, recent_or_first),
}
BACKENDS = ("torch", "c++", "triton", "hpu", "onnx", "pt2")
CUTS = [60, 61, 70, 71]
"""A ring of 64 slots goes round in a chunk, and then in a single step."""


def refusal(model, codec, retention, backend):
    """docs/plans.md gives these with their reasons."""
    if (model, retention) == ("mixers", "mask"):
        return "has no attention"
    return "ONNX" if (codec, backend) == ("fp8", "onnx") and model != "mixers" else None


def cells():
    every = list(product(MODELS, CODECS, RETENTIONS, BACKENDS))
    if "ATTNREWRITE_SWEEP" in os.environ:
        return every
    random.Random(0).shuffle(every)
    chosen = [next(cell for cell in every if refusal(*cell) == cause) for cause in ("has no attention", "ONNX")]
    every = [cell for cell in every if not refusal(*cell)]
    wanted = {pair for cell in every for pair in combinations(cell, 2)}
    while wanted:
        chosen.append(max(every, key=lambda cell: len(wanted.intersection(combinations(cell, 2)))))
        wanted -= set(combinations(chosen[-1], 2))
    return chosen


@cache
def model_of(kind, device="cpu"):
    return MODELS[kind]().to(device)


@pytest.mark.parametrize("cell", cells(), ids="-".join)
@pytest.mark.filterwarnings("ignore:Sinks and window keep")
def test_a_cell_is_right_or_refused(cell, tmp_path):
    kind, codec, retention, backend = cell
    model = model_of(kind, DEVICE.type if backend == "triton" else "cpu")
    plan, passes = CODECS[codec][0] | RETENTIONS[retention][0], [MaskMod(recent_or_first)] * (retention == "mask")
    with gaudi("GAUDI3") if backend == "hpu" else nullcontext():
        with pytest.raises(PlanError, match=cause) if (cause := refusal(*cell)) else nullcontext():
            if backend in ("onnx", "pt2"):
                file = exported(model, plan, tmp_path / "out", backend, passes=passes, max_length=128)
                plan |= {"backend": "torch", "latent": {"mode": "expand"}}  # As in every export.
            else:
                plan |= {"backend": "torch", "fuse": True} if backend == "c++" else {"backend": backend}
            fast = attnrewrite.compile(model, plan, passes=passes)
        if cause:
            return
        ids, defined = random_ids(1, 76), definition_of(fast)
        dense = modded_logits(model, ids, RETENTIONS[retention][1])
        assert mean_kl(dense, defined(ids)) < CODECS[codec][1]
        if backend in ("onnx", "pt2"):
            assert_same(file.logits(ids, torch.tensor([0, *CUTS]).diff().tolist()), defined(ids), codec)
        else:
            check_runtime(fast, defined, ids, codec, tmp_path / "cache")


def definition_of(fast):
    runner = Runner(parts_of(fast).program, ReferenceBackend(), fast.plan.buckets)
    return lambda ids: runner(ids, None, runner.new_cache(len(ids))).cpu()


def assert_same(got, expected, codec):
    """One rounding the other way moves a logit visibly, so a codec is promised a small KL and no more."""
    if codec == "plain":
        assert_close(got, expected, 2e-4)
    assert mean_kl(expected, got) < 2e-3


def check_runtime(fast, defined, ids, codec, path):
    cache, pieces = fast.new_cache(), []
    for piece in ids.tensor_split(CUTS, 1):
        pieces.append(fast(piece, cache=cache).logits.cpu())
        cache.save(path)
        cache = fast.load_cache(path)
    assert_same(torch.cat(pieces, 1), defined(ids), codec)

    options = {"max_new_tokens": 4, "eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
    beams = fast.generate(ids[:, :62].to(fast.device), num_beams=2, **options)
    best = beams.sequences.cpu()
    scores = defined(best)[0, 61:-1].log_softmax(-1).gather(1, best[0, 62:, None])
    assert_close(beams.sequences_scores, scores.mean()[None], 2e-4 if codec == "plain" else 0.02)

    caller = Caller(fast, 2**20, most_running=2, drafts=1)
    caller.run(tokens(66), tokens(7, 1))
    jobs = [caller.add(tokens(66) + tokens(3, 2), tokens(3, 3)), caller.add(tokens(5, 4), tokens(3, 5))]
    caller.finish()
    assert jobs[0].cached == 64
    for job, rows in caller.logits.items():
        script, first = caller.scripts[job]
        assert_same(torch.stack(rows), defined(torch.tensor([script]))[0, first : first + len(rows)], codec)
