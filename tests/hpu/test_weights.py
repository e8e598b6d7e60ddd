"""FP8 weights and fused experts on Gaudi."""

import json

import pytest
import torch
from transformers import MixtralConfig

import attnrewrite
from attnrewrite.backends import load_backend
from attnrewrite.backends.pages import Pages
from attnrewrite.ir.specs import PAGE
from tests.helpers import (
    ROOT,
    assert_close,
    in_chunks,
    mean_kl,
    own_logits,
    random_ids,
    run_cli,
    shared_model,
    unwritten,
)
from tests.hpu.gaudi import DEVICE, gaudi, needs_standin
from tests.single_layer import dense, make_spec, pool_of, random_qkv, single_layer
from tests.test_weights import rounded_model

FP8 = {"format": "fp8"}


@pytest.mark.parametrize(("family", "is_fused"), [("mixtral", True), ("qwen3_moe", True), ("gpt_oss", False)])
def test_gated_experts_take_the_fused_operator(card, family, is_fused):
    model, ids = shared_model(family).to(DEVICE), random_ids(2, 12)
    fast = attnrewrite.compile(model, {"backend": "hpu"})
    assert_close(in_chunks(fast, ids, [10, 1]), own_logits(model, ids))
    if card:
        assert bool(card.calls["mixture_of_experts"]) == is_fused


def test_fp8_weights_alone_round_nothing_else(chip):
    with gaudi(chip) as card:
        model, ids = shared_model("mixtral").to(DEVICE), random_ids(1, 12)
        fast = attnrewrite.compile(model, {"backend": "hpu", "weights": FP8})
        assert_close(in_chunks(fast, ids, [11]), own_logits(rounded_model(model, fast), ids))
        assert not card or card.calls["fp8_gemm_v2"]


def test_rounded_inputs_take_the_fused_fp8_experts():
    plan = {"weights": FP8 | {"round_inputs": True}}
    with gaudi("GAUDI3", dynamo=True) as card:
        model, ids = shared_model("mixtral", num_hidden_layers=1).to(DEVICE), random_ids(1, 40)
        fast = attnrewrite.compile(model, plan | {"backend": "hpu"})
        if card:
            card.calls.clear()
        assert mean_kl(attnrewrite.compile(model, plan | {"backend": "torch"})(ids).logits, fast(ids).logits) < 2e-3
        assert not card or (card.calls["mixture_of_experts"], card.calls["fp8_gemm_v2"]) == (1, 5)


def test_integers_are_refused_with_the_way_out(card):
    with pytest.raises(attnrewrite.PlanError, match=r'weights\.format = "fp8"'):
        attnrewrite.compile(shared_model("llama").to(DEVICE), {"backend": "hpu", "weights": {"format": "int8"}})


def test_verify_runs_under_cache_positions(card):
    plan = {"backend": "hpu", "window": {"size": 12, "sinks": 2}}
    assert attnrewrite.verify(shared_model("llama", num_hidden_layers=1).to(DEVICE), plan, length=32).ok


@needs_standin
def test_a_pool_decodes_from_its_pages_in_shapes_that_follow_their_number(card):
    spec, sink_logits = make_spec(sinks=2, spans=(5, 70, 70, 300), softcap=2.0), torch.linspace(-1, 2, 4)
    runner = single_layer(spec, load_backend("hpu", torch.device("cpu")), sink_logits=sink_logits)
    qkv, (store,) = random_qkv(spec, 3, 340), runner.layout.stores
    stores = unwritten(store, 8 * PAGE, runner.device)
    tables = [[7 * PAGE, 0, 2 * PAGE, 5 * PAGE, 3 * PAGE], [PAGE], [4 * PAGE]]
    pages, lengths = {store.spec: Pages(runner.layout.capacity(store.spec), tables)}, [330, 9, 20]
    runner.step(
        pool_of(stores, pages), torch.cat([row[:n] for row, n in zip(qkv, lengths, strict=True)]), [0] * 3, lengths, [0]
    )
    expected, compilations = dense(spec, qkv, sink_logits), set()
    for step in range(3):
        starts = [length + step for length in lengths]
        got = runner.step(pool_of(stores, pages), qkv[range(3), starts], starts, [1] * 3, range(3))
        assert_close(got, expected[range(3), starts])
        compilations.add(card.compilations)
    assert len(compilations) == 1


def test_the_example_fits_mixtral_in_a_gaudi2_and_needs_no_card_to_say_so(tmp_path):
    """Two layers stand for 32, since all but the embedding and the head is the same in each."""
    MixtralConfig(num_hidden_layers=2, dtype=torch.bfloat16, max_position_embeddings=32768).save_pretrained(tmp_path)
    options = "--plan", ROOT / "examples/mixtral_hpu.toml", "--dtype", "bfloat16", "--batch", 2, "--length", 32000
    found = json.loads(run_cli("inspect", tmp_path, "--device", "cpu", *options, "--json").out)
    outer = 2 * 32000 * 4096 * 2
    assert outer + 16 * (found["weight_bytes"] - outer + found["cache_bytes"]) < 48 * 2**30
    assert 250 < found["compilations"] <= 300
