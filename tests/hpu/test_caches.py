"""Whole models whose caches hold states, codes or latents."""

from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnrewrite
import examples.own_codec  # noqa: F401
from tests.batching import Caller, tokens
from tests.helpers import assert_close, in_chunks, mean_kl, own_logits, random_ids, shared_model
from tests.hpu.gaudi import DEVICE, compilations, gaudi, needs_standin
from tests.hpu.standin.dtypes import check_dtypes
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model

HYBRIDS = {
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "falcon_h1": {"num_hidden_layers": 1},  # Its mixers run beside its attention.
    "mamba": {},
}
PLAN = {"backend": "hpu", "buckets": {"size": 64, "max_length": 128, "chunk": 64}}
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


@cache
def hybrid(family):
    return tiny_hybrid(family, **HYBRIDS[family]).to(DEVICE)


def three_requests(fast):
    """They decode beside a prompt, and with a spare row. The last begins with a prefix of the first."""
    caller = Caller(fast, most_running=4)
    for length in (70, 5, 9):
        caller.add(tokens(length, length), tokens(5))
        caller.step()
    caller.finish()
    caller.run(tokens(70, 70) + tokens(3), tokens(2))
    return caller


@pytest.mark.parametrize("family", HYBRIDS)
def test_states_through_padded_rows_beams_drafts_and_the_engine(card, family):
    model, ids = hybrid(family), random_ids(3, 90)
    fast, mask = attnrewrite.compile(model, PLAN), torch.ones_like(ids)
    mask[1, :40] = mask[2, 2:9] = mask[2, 70:] = 0
    got = in_chunks(fast, ids, [3, 1, 1, 80, 1], mask)
    for row, real in enumerate(mask.bool()):
        assert_close(got[row, real], own_logits(model, ids[None, row, real])[0], 2e-4)

    prompt = random_ids(1, 6).repeat(1, 3).to(DEVICE)
    beams = model.generate(prompt, num_beams=3, use_cache=False, **GREEDY)
    assert torch.equal(fast.generate(prompt, num_beams=3, **GREEDY), beams)
    greedy = model.generate(prompt, use_cache=False, **GREEDY)
    assert torch.equal(fast.generate(prompt, prompt_lookup_num_tokens=4, **GREEDY), greedy)
    three_requests(fast).check_logits(lambda ids: model(ids.to(DEVICE), use_cache=False))


@needs_standin
def test_a_mixer_compiles_once_a_width_and_not_for_a_crop():
    model, ids = hybrid("qwen3_next"), random_ids(1, 80)
    with gaudi() as card:
        fast = attnrewrite.compile(model, PLAN)
        fast.warmup(length=128)
        # Two widths for two mixers and four regions, of which two also keep all logits. Attention has two buckets.
        assert card.compilations == fast.report.to_dict(128)["compilations"] == 2 * (2 + 4) + 2 + 2 * 2
        warm, cache = compilations(), fast(ids[:, :60]).past_key_values
        cache.activate_past_recording()
        in_chunks(fast, ids[:, 60:75], [6, 1], cache=cache)
        cache.crop(-11)
        assert_close(fast(ids[:, 64:], cache=cache).logits, own_logits(model, ids)[:, 64:])
        assert compilations() == warm


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        ("llama", {"kv": {"format": "int8"}}),
        ("llama", {"kv": {"format": "int4", "exact": 8}, "window": {"size": 40, "sinks": 2}}),
        ("llama", {"bell": {"exact": 0}}),
        ("deepseek_v3", {"kv": {"format": "int8"}}),
        ("deepseek_v3", {}),
    ],
)
def test_the_engine_reads_any_codec(card, family, plan):
    model = shared_model(family, num_hidden_layers=1).to(DEVICE)
    caller, plain = three_requests(attnrewrite.compile(model, PLAN | plan)), attnrewrite.compile(model, plan)
    for job, (script, first) in caller.scripts.items():
        wanted = plain(torch.tensor([script[:-1]])).logits[0, first:]
        assert mean_kl(wanted, torch.stack(caller.logits[job])) < (2e-3 if plan else 1e-8)


def test_dynamo_takes_mixers_and_codes_whole():
    model, ids, plan = hybrid("qwen3_next"), random_ids(1, 20), {"kv": {"format": "int4", "exact": 4}}
    with gaudi(dynamo=True):
        got = in_chunks(attnrewrite.compile(model, {"backend": "hpu", **plan}), ids, [19])
    assert mean_kl(attnrewrite.compile(model, {"backend": "torch", **plan})(ids).logits, got) < 2e-3


@needs_standin
def test_no_op_on_fp8_falls_back_to_the_cpu_between_the_regions_either():
    seen = set()

    class OnFp8(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if any(torch.is_tensor(x) and x.dtype == torch.float8_e4m3fn for x in tree_leaves((args, result))):
                check_dtypes(op, args, result)
                seen.add(op)
            return result

    plan = {"backend": "hpu", "fp8": {}, "window": {"size": [60, "full"], "sinks": 2}, "buckets": {"chunk": 64}}
    # On a CPU FP8 is moved as bytes, which Gaudi's code does not do.
    with gaudi(), mock.patch("attnrewrite.backends.pages.movable", lambda x: x):
        fast = attnrewrite.compile(shared_model("llama"), plan)
        with OnFp8():
            three_requests(fast)
            fast.generate(random_ids(1, 62), num_beams=2, **GREEDY)
            fast.generate(random_ids(1, 10).repeat(1, 7), prompt_lookup_num_tokens=3, **GREEDY)
    assert torch.ops.aten.index_copy_.default in seen


def test_one_requests_nan_reaches_no_other(card):
    model = tiny_model("llama", num_hidden_layers=1).to(DEVICE)
    model.model.embed_tokens.weight[2] = torch.nan
    caller = Caller(attnrewrite.compile(model, PLAN))
    spoilt = caller.add([5, 2, 7], tokens(4))
    caller.add(tokens(9), tokens(4))
    caller.finish()
    assert torch.stack(caller.logits.pop(spoilt)).isnan().all()
    caller.check_logits()
