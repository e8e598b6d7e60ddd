"""The example passes, and functions drawn at random, on every backend against a dense float64 formula.

`make mods` sets ATTNREWRITE_SWEEP, which multiplies the number of draws, and runs each example alone everywhere.
"""

import os
import random
import runpy
from contextlib import nullcontext

import pytest
import torch

import attnrewrite
from attnrewrite.backends import load_backend
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.backends.triton import TritonBackend
from attnrewrite.backends.triton.target import Target
from attnrewrite.capture.functions import trace_mask, trace_score
from attnrewrite.ir.specs import FULL
from tests.helpers import DEVICE, ROOT, assert_close, in_chunks, modded_logits, own_logits, random_ids, shared_model
from tests.hpu.gaudi import gaudi
from tests.plain_gpt import PlainGPT
from tests.portable import PortableBackend
from tests.random_mods import HEADS, random_mods
from tests.single_layer import dense, feed, make_spec, random_qkv, single_layer
from tests.tiny_models import tiny_model

SWEEP = int(os.environ.get("ATTNREWRITE_SWEEP", 1))
DRAWS = {"reference": 10, "torch": 60, "C++": 2, "triton": 6, "hpu": 15, "portable": 20}
EXAMPLES = {path.stem: runpy.run_path(str(path)) for path in sorted((ROOT / "examples" / "passes").glob("*.py"))}


def on(backend):
    return gaudi() if backend == "hpu" else nullcontext()


def backend_named(name):
    if name == "triton" and DEVICE.type == "cpu":
        return TritonBackend(Target(None, processors=8))  # As if on a card, so that decoding splits its keys.
    own = {"reference": ReferenceBackend, "portable": PortableBackend}
    device = DEVICE if name == "triton" else torch.device("cpu")
    return own[name]() if name in own else load_backend("torch" if name == "C++" else name, device)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.gpu] if x == "triton" else []) for x in DRAWS])
def test_random_functions_in_any_chunks(name, monkeypatch):
    monkeypatch.setattr("attnrewrite.backends.lowering.fused", lambda graph, *_: graph)  # Just the kernel.
    first = 1000 * list(DRAWS).index(name) * SWEEP
    for seed in range(first, first + DRAWS[name] * SWEEP):
        pick, (mask, score) = random.Random(seed).choice, random_mods(seed)
        window = pick([{}, {}, {"span": 150}, {"sinks": 3, "span": 9}, {"sinks": 3, "spans": (7, 7, 130, FULL)}])
        spec = make_spec(HEADS, 2, mask=trace_mask(mask).result, score=trace_score(score).result, **window)
        widest = 700 if name == "torch" else 140
        sizes = [pick([1, 3, 40, widest]), 1, pick([1, 1, 3, 40, widest]), 1, 1]
        sizes += [1] * 150 if name == "C++" else []
        qkv, sink_logits = random_qkv(spec, 1, sum(sizes)), pick([None, None, torch.tensor([0.5, -2, 3, 0])])
        with on(name):
            device = DEVICE if name == "triton" else "cpu"
            runner = single_layer(spec, backend_named(name), device=device, sink_logits=sink_logits, fuse=name == "C++")
            error = (feed(runner, qkv, sizes) - dense(spec, qkv, sink_logits, mask, score)).abs().max()
        assert error < 1e-4, f"seed {seed}"


def with_own_functions(mask, score):
    """A model whose own code computes them."""

    def changed(scores):
        k = torch.arange(scores.shape[-1])
        places = None, torch.arange(HEADS)[:, None, None], k[:, None], k
        return score(scores, *places).expand_as(scores).masked_fill(~mask(*places) & (k[:, None] != k), -torch.inf)

    return PlainGPT(scores=changed)


def test_random_functions_in_a_models_own_code_are_right_or_refused():
    ids, refusals, draws = random_ids(1, 200), [], 6 * SWEEP
    for seed in range(draws):
        model = with_own_functions(*random_mods(seed))
        try:
            got = in_chunks(attnrewrite.compile(model), ids, [37, 1, 1, 120, 1])
        except attnrewrite.UnsupportedModel as refusal:
            refusals.append(f"seed {seed}: {refusal}")
        else:
            assert (got - model(ids)).abs().max() < 1e-4, f"seed {seed}"
    print(*refusals, sep="\n")
    assert len(refusals) <= draws / 2


def expected_logits(names, ids):
    """Written from the examples' descriptions, not from their functions."""
    model, bias = tiny_model("llama"), EXAMPLES["relative_bias"]["bias"].double()
    for layer, head in [(0, 1), (1, 0), (1, 2)] if "drop_heads" in names else []:
        model.model.layers[layer].self_attn.o_proj.weight[:, 16 * head : 16 * head + 16] = 0

    def dilated(b, h, q, k):
        return (k > q - 64) | (q % 8 == k % 8)

    def biased(score, b, h, q, k):
        return score + bias[h, (q - k).clamp(0, 63)]

    return modded_logits(model, ids, "dilated_mask" in names and dilated, "relative_bias" in names and biased)


ALONE, TOGETHER = [[name] for name in EXAMPLES], [list(EXAMPLES)]
SLOW = ALONE if SWEEP > 1 else TOGETHER
CASES = {"torch": ALONE, "hpu": ALONE, "triton": SLOW, "fuse": SLOW, "onnx": SLOW}


@pytest.mark.usefixtures("capture_each_model_once")
@pytest.mark.parametrize(
    ("way", "names"), [pytest.param(way, x, id=f"{way}-{'+'.join(x)}") for way, cases in CASES.items() for x in cases]
)
@pytest.mark.first_cases(7)
def test_the_examples(way, names, tmp_path):
    model, ids, sizes = shared_model("llama"), random_ids(2, 110), [70, 1, 1, 30, 1]
    passes = [current for name in names for current in EXAMPLES[name]["passes"]]
    if way == "onnx":
        from tests.test_export import exported

        got = exported(model, None, tmp_path, max_length=128, passes=passes).logits(ids, sizes)
    else:
        if way == "triton":
            model = model if DEVICE.type == "cpu" else tiny_model("llama").to(DEVICE)
        with on(way):
            plan = {"fuse": True} if way == "fuse" else {"backend": way}
            got = in_chunks(attnrewrite.compile(model, plan, passes=passes), ids, sizes)
    assert_close(got, expected_logits(names, ids))
    assert (got - own_logits(model, ids)).abs().max() > 0.01


def test_the_graph_pass_has_at_most_30_lines():
    assert len((ROOT / "examples" / "passes" / "drop_heads.py").read_text().splitlines()) <= 30
