"""attnrewrite as a backend of `torch.compile`."""

import pytest
import torch
from transformers import DynamicCache

import attnrewrite
from attnrewrite import InputError, UnsupportedModel
from attnrewrite.dynamo import _convert
from attnrewrite.hf.internals import CACHE_KEY
from tests.helpers import assert_close, kept_tokens_logits, random_ids
from tests.plain_gpt import PlainGPT
from tests.tiny_models import tiny_model

PLAN = {"window": {"size": 5, "sinks": 2}}
BACKEND = {"backend": "attnrewrite", "options": {"plan": PLAN}}
IDS = random_ids(1, 20)


@pytest.fixture(autouse=True)
def _afresh():
    torch._dynamo.reset()


def llama(seed=0):
    return tiny_model("llama", num_hidden_layers=1, seed=seed)


def in_place(model):
    model.compile(**BACKEND)


def by_forward(model):
    model.forward = torch.compile(model.forward, **BACKEND)


@pytest.mark.parametrize("way", [in_place, by_forward])
def test_a_model_that_is_compiled_in_place_generates_under_the_plan(way):
    way(model := llama())
    settings, fast = {"max_new_tokens": 6, "eos_token_id": None}, attnrewrite.compile(llama(), PLAN)
    for more in ({"num_beams": 2}, {}, {"prompt_lookup_num_tokens": 2}):
        assert torch.equal(model.generate(IDS, **settings, **more), fast.generate(IDS, **settings, **more))


@pytest.mark.parametrize("given", [None, DynamicCache])
def test_a_cache_is_carried_from_call_to_call(given):
    in_place(model := llama())
    for _ in range(2):  # The first call goes through Dynamo, and later ones do not.
        cache = given and given()
        result = model(IDS[:, :19], **{CACHE_KEY: cache})
        got = model(IDS[:, 19:], **{CACHE_KEY: result[CACHE_KEY] if cache is None else cache}).logits
        assert_close(got[0, 0], kept_tokens_logits(llama(), IDS[0], 19, 2, 5))
    with pytest.raises(InputError, match="not filled under the plan"):
        model(IDS[:, 19:], **{CACHE_KEY: llama()(IDS[:, :19])[CACHE_KEY]})


def test_two_static_caches_share_no_memory():
    fast, caches = attnrewrite.compile(llama(), {"buckets": {"max_length": 32}}), [DynamicCache(), DynamicCache()]
    for cache in caches:
        _convert(cache, fast, 1)
    fast(IDS[:, :19], cache=caches[0])
    fast(random_ids(1, 19, seed=1), cache=caches[1])
    assert_close(fast(IDS[:, 19:], cache=caches[0]).logits, fast(IDS).logits[:, 19:])


def test_two_models_of_one_class_each_get_their_own_logits():
    for model in (llama(), llama(seed=1)):
        got = torch.compile(model, **BACKEND)(IDS, use_cache=False).logits
        assert_close(got[0, -1], kept_tokens_logits(model, IDS[0], 19, 2, 5))


def test_what_the_backend_cannot_stand_for_is_refused():
    model = PlainGPT()
    with pytest.raises(UnsupportedModel, match="a whole model"):
        torch.compile(lambda ids: 2 * model(ids), **BACKEND)(IDS)
    model.register_forward_hook(lambda *call: 2 * call[2])
    with pytest.raises(UnsupportedModel, match="hooks would run twice"):
        torch.compile(model, **BACKEND)(IDS)
    with pytest.raises(InputError, match="output_hidden_states"):
        torch.compile(llama(), **BACKEND)(IDS, use_cache=False, output_hidden_states=True)
