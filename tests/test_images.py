"""Images through the compiled model and the engine. The oracle is the original's uncached forward."""

from functools import cache, partial

import pytest
import torch
import transformers
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.qwen3_vl import modeling_qwen3_vl

import attnrewrite
from attnrewrite import BackendUnavailable, Engine, InputError, Request, UnsupportedModel
from attnrewrite.capture.untouched import ModuleState
from attnrewrite.model import parts_of
from attnrewrite.passes import ScoreMod
from tests import sweep_vision
from tests.helpers import all_at_once, assert_close, byte_tokenizer, mean_kl
from tests.sweep_vision import PLAN, original, two_rows, words
from tests.tiny_vlms import IMAGE, followed_by, image_inputs, padded_batch, text_inputs, tiny_vlm

pytestmark = pytest.mark.usefixtures("capture_each_model_once")
DEEP, TWO_WAY = "qwen3_vl", "gemma3"
"""The first has M-RoPE and a deep stack. Between them they need all that is carried."""
BOTH = pytest.mark.parametrize("family", [DEEP, TWO_WAY])
NO_IMAGES = {"suppress_tokens": [IMAGE], "eos_token_id": None}

model_of = cache(tiny_vlm)
oracle_of = cache(tiny_vlm)
"""An equal model. Running the compiled one's own original would change that, and so cost another trace."""


@cache
def compiled(family):
    return attnrewrite.compile(model_of(family), PLAN)


@BOTH
def test_chunks_padded_rows_and_generate_match_and_the_model_stays_as_it_was(family):
    before = ModuleState(model_of(family))
    assert sweep_vision.largest_error(partial(image_inputs, family), oracle_of(family), compiled(family)) < 1e-4
    assert before.first_change() is None


@pytest.mark.parametrize(
    "family",
    [
        "gemma4",  # Each layer has an input of its own, and only the sliding ones have two-way blocks.
        "gemma3n",  # The hidden states are several streams.
        "internvl",  # The layers are given an argument that none of them reads.
        "qwen4",  # An indexer reads the positions that an image moves.
    ],
)
@pytest.mark.first_cases(1)
def test_other_things_that_images_change(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers does not have it")
    assert sweep_vision.largest_error(partial(image_inputs, family), oracle_of(family), compiled(family)) < 1e-4


def test_images_that_see_each_other_need_an_empty_cache():
    if "molmo2" not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers does not have it")
    fast, inputs = compiled("molmo2"), image_inputs("molmo2")
    assert_close(fast(**inputs, cache=(cache := fast.new_cache())).logits[0], original(oracle_of("molmo2"), inputs))
    with pytest.raises(UnsupportedModel, match="may see those that follow it"):
        fast(**inputs, cache=cache)


@pytest.mark.parametrize(("family", "reason"), [("blip", "needs pixel_values"), ("paligemma", "see the later ones")])
def test_a_model_that_cannot_run_on_text_with_a_cache_is_told_why(family, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        attnrewrite.compile(tiny_vlm(family))


@BOTH
def test_a_row_without_an_image_and_a_prompt_that_ends_in_one(family):
    ends = {name: x[:, :-1] if name.endswith(("ids", "mask")) else x for name, x in image_inputs(family, 3, 0).items()}
    rows, more, fast = [words(30), ends], words(3, seed=1), compiled(family)
    cache = fast.new_cache(2)
    fast(**padded_batch(rows), cache=cache)
    got = fast(more["input_ids"].repeat(2, 1), cache=cache).logits
    assert_close(got, torch.stack([original(oracle_of(family), followed_by(row, more))[-3:] for row in rows]))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}])
def test_other_ways_to_generate_say_what_the_original_does(options):
    rows = two_rows(partial(image_inputs, DEEP))[: 2 if "num_beams" in options else 1]
    inputs, settings = padded_batch(rows), {"max_new_tokens": 6, **NO_IMAGES}
    expected = oracle_of(DEEP).generate(**inputs, **settings, num_beams=options.get("num_beams", 1))
    assert torch.equal(compiled(DEEP).generate(**inputs, **settings, **options), expected)


def test_generate_and_stream_go_on_from_a_cache():
    fast, first, second = compiled(DEEP), image_inputs(DEEP), image_inputs(DEEP, 2, 3, seed=1)
    whole, cache = followed_by(first, second), fast.new_cache()
    expected = oracle_of(DEEP).generate(**whole, max_new_tokens=4, **NO_IMAGES)
    fast(**first, cache=cache)
    streamed = fast.stream(**second, cache=cache.fork(), max_new_tokens=4, suppress_tokens=[IMAGE])
    assert torch.equal(torch.cat(list(streamed)), expected[0, -4:])
    assert torch.equal(fast.generate(**whole, cache=cache, max_new_tokens=4, **NO_IMAGES), expected)


def test_each_rows_offset_survives_reordering_saving_and_cropping(tmp_path):
    model, fast, more = oracle_of(DEEP), compiled(DEEP), words(2)
    rows = [image_inputs(DEEP, 2, 3), words(13, seed=1)]
    cache = fast.new_cache(2)
    fast(**padded_batch(rows), cache=cache)
    cache.reorder_cache([1, 0])
    cache.save(tmp_path / "cache")
    cache = fast.load_cache(tmp_path / "cache")
    got = fast(more["input_ids"].repeat(2, 1), cache=cache.fork()).logits
    assert_close(got, torch.stack([original(model, followed_by(row, more))[-2:] for row in rows[::-1]]))

    with pytest.raises(InputError, match="part of an image"):
        cache.crop(-6)
    cache.crop(2)
    start = text_inputs(rows[0]["input_ids"][:, :2])
    got = fast(more["input_ids"].repeat(2, 1), cache=cache).logits[1]
    assert_close(got, original(model, followed_by(start, more))[-2:])


def test_sinks_are_scored_from_the_windows_end_under_m_rope():
    model = tiny_vlm("qwen2_5_vl", num_hidden_layers=1, layer_types=["full_attention"])
    inputs, sinks, size = image_inputs("qwen2_5_vl", 20, 4), 2, 10
    fast = attnrewrite.compile(model, {"window": {"size": size, "sinks": sinks}})
    assert fast.report.positions == "cache"
    got = fast(**inputs).logits[0]
    embedded = model(**inputs, output_hidden_states=True).hidden_states[0]
    positions, _ = model.model.get_rope_index(**inputs)
    for last in (27, 31):
        kept = [*range(sinks), *range(last - size + 1, last + 1)]
        own = positions[..., kept]
        own[..., sinks:] -= positions[0, 0, last] - (sinks + size - 1)
        assert_close(got[last], model(inputs_embeds=embedded[:, kept], position_ids=own).logits[0, -1])


@pytest.mark.filterwarnings("ignore:The model's own window")
def test_a_two_way_block_that_is_longer_than_the_ring():
    """A window hides earlier keys only. Five neighbouring images form one block here."""
    model, sinks, size = model_of(TWO_WAY), 2, 5
    ids = torch.cat([words(40)["input_ids"], torch.full((1, 80), IMAGE), words(6)["input_ids"]], 1)
    pixels = torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()}
    q, k, is_image = torch.arange(126)[:, None], torch.arange(126), ids[0] == IMAGE
    seen = ((k <= q) | (is_image[:, None] & is_image)) & ((q - k < size) | (k < sinks))
    masks = {"full_attention": seen[None, None], "sliding_attention": (seen & (q - k < 12))[None, None]}
    plan = {"window": {"size": size, "sinks": sinks, "positions": "absolute"}, **PLAN}
    expected = original(oracle_of(TWO_WAY), inputs | {"attention_mask": masks})
    assert_close(attnrewrite.compile(model, plan)(**inputs).logits[0], expected)


def test_chunks_change_little_under_fp8():
    model, inputs = model_of(TWO_WAY), image_inputs(TWO_WAY)
    whole, chunked = (attnrewrite.compile(model, {"fp8": {"kv": True}, **plan})(**inputs).logits for plan in ({}, PLAN))
    exact = original(oracle_of(TWO_WAY), inputs)
    assert mean_kl(whole, chunked) < 2e-3 < (whole[0] - exact).abs().max()
    assert mean_kl(exact, whole[0]) < 0.1


@pytest.mark.parametrize("family", [DEEP])
def test_triton_in_its_interpreter(family):
    model, inputs, more = model_of(family), image_inputs(family, 1, 0), words(1)
    fast = attnrewrite.compile(model, {"backend": "triton"})
    cache = fast.new_cache()
    got = torch.cat([fast(**part, cache=cache).logits[0] for part in (inputs, more)])
    assert_close(got, original(oracle_of(family), followed_by(inputs, more)))


def test_two_way_blocks_are_refused_where_they_cannot_run(monkeypatch):
    model, inputs = model_of(TWO_WAY), image_inputs(TWO_WAY)
    biased = attnrewrite.compile(model, passes=[ScoreMod(lambda score, b, h, q, k: score - torch.log1p(q - k))])
    with pytest.raises(UnsupportedModel, match="defined only for earlier keys"):
        biased(**inputs)
    fast = attnrewrite.compile(model)
    monkeypatch.setattr(parts_of(fast).runner.backend, "pads", True)
    with pytest.raises(BackendUnavailable, match="backend cannot run two-way image blocks"):
        fast(**inputs)


def _scaled_stack(own, *args):
    return own(*args) * 1.5


def _later_positions(own, *args, **kwargs):
    positions, offsets = own(*args, **kwargs)
    return positions + 100, offsets


def _marked_layer(own, model, *args, **kwargs):
    model.language_model.layers[0].has_image = True
    return own(model, *args, **kwargs)


def _hidden_first_key(own, **given):
    return {name: mask & (torch.arange(mask.shape[-1]) > 0) for name, mask in own(**given).items()}


def _shorter_block_in_one_layer(own, **given):
    masks = own(**given)
    full = masks["full_attention"]
    return masks | {"full_attention": full.tril() | (full & (torch.arange(full.shape[-1]) < 10))}


DEPARTURES = {
    "not by a sum": (DEEP, modeling_qwen3_vl.Qwen3VLTextModel, "_deepstack_process", _scaled_stack),
    "more positions": (DEEP, modeling_qwen3_vl.Qwen3VLModel, "get_rope_index", _later_positions),
    "has_image inside the layers": (DEEP, modeling_qwen3_vl.Qwen3VLModel, "get_image_features", _marked_layer),
    "not by two-way blocks": (TWO_WAY, modeling_gemma3, "create_masks_for_vision_model", _hidden_first_key),
    "from layer to layer": (TWO_WAY, modeling_gemma3, "create_masks_for_vision_model", _shorter_block_in_one_layer),
}


@pytest.mark.parametrize("message", DEPARTURES)
def test_what_is_not_carried_is_refused(monkeypatch, message):
    family, owner, name, change = DEPARTURES[message]
    fast, own = compiled(family), getattr(owner, name)
    cache = fast.new_cache()
    monkeypatch.setattr(fast, "_check_model", lambda **_: None)  # It would trace the changed class, which is slow.
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(own, *args, **kwargs))
    with pytest.raises(UnsupportedModel, match=message):
        fast(**image_inputs(family), cache=cache)
    assert cache.lengths == (0,)


def test_bad_inputs_are_refused():
    fast, inputs = compiled(TWO_WAY), image_inputs(TWO_WAY)
    with pytest.raises(InputError, match="does not take these inputs"):
        fast(**inputs | {"pixel_values": inputs["pixel_values"].repeat(2, 1, 1, 1)})
    with pytest.raises(InputError, match="not finite"):
        fast(**inputs | {"pixel_values": inputs["pixel_values"] * torch.nan})
    with pytest.raises(InputError, match="one entry for each token"):
        fast(**inputs | {"token_type_ids": inputs["token_type_ids"][:, 1:]})
    with pytest.raises(InputError, match="does not take pixel_value:"):
        fast(inputs["input_ids"], pixel_value=inputs["pixel_values"])
    with pytest.raises(InputError, match="not with inputs_embeds"):
        fast(inputs_embeds=torch.zeros(1, 3, 64), pixel_values=inputs["pixel_values"])


def assert_answers_as_the_original(model, prompt, answer):
    logits = original(model, followed_by(prompt, text_inputs(torch.tensor([answer.tokens]))))
    expected = logits[answer.prompt_tokens - 1 : -1].log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
    assert_close(torch.tensor([entry.logprob for entry in answer.logprobs]), expected)


def asking(prompt, max_tokens=3):
    return Request(prompt, max_tokens=max_tokens, logprobs=0, ignore_eos=True, logit_bias={IMAGE: -100})


@BOTH
def test_an_image_is_part_of_a_prefixs_key(family):
    """The first image lies across the end of the first page. The last prompt's comes after it."""
    one, late = image_inputs(family, 60, 70), image_inputs(family, 70, 60)
    other = one | {"pixel_values": -one["pixel_values"]}
    prompts = [one, other, one, followed_by(one, words(4)), late, late | {"pixel_values": -late["pixel_values"]}]
    with Engine(attnrewrite.compile(model_of(family), {"buckets": {"chunk": 64}}), byte_tokenizer(), "4MiB") as engine:
        answers = [next(engine.generate([asking(prompt)])) for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 128, 128, 0, 64]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_answers_as_the_original(oracle_of(family), prompt, answer)


@BOTH
def test_requests_share_steps_and_survive_preemption(family):
    fast = attnrewrite.compile(model_of(family), {"buckets": {"chunk": 20}})
    prompts = [image_inputs(family, 30, 5), words(50), image_inputs(family, 9, 30, seed=1)]
    full_page = sum(64 * store.slot_bytes for store in parts_of(fast).layout.stores)
    with Engine(fast, byte_tokenizer(), 3 * full_page) as engine:
        answers = list(engine.generate(all_at_once(engine, [engine.prepare(asking(x, 30)) for x in prompts])))
        assert engine.stats().preemptions
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_answers_as_the_original(oracle_of(family), prompt, answer)
