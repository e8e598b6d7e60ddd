"""The compiled model as a drop-in for the original."""

import copy
from functools import cache as memoized
from itertools import islice

import pytest
import torch
import transformers
from transformers import AutoModelForTokenClassification

import attnrewrite
from attnrewrite import InputError
from attnrewrite.hf.internals import CACHE_KEY
from tests.helpers import assert_close, byte_tokenizer, own_logits, random_ids, shared_model
from tests.plain_gpt import PlainGPT
from tests.tiny_models import tiny_model


@memoized
def pair(family="llama"):
    model = shared_model(family, vocab_size=259)
    return model, attnrewrite.compile(model)


def test_compile_leaves_the_model_untouched_and_shares_its_weights():
    model, ids = tiny_model("mixtral"), random_ids(1, 16)

    def state():
        modules = [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]
        return (
            modules,
            copy.deepcopy(vars(model.config)),
            model.generation_config.to_dict(),
            own_logits(model, ids).tolist(),
        )

    before, random_state = state(), torch.get_rng_state()
    fast = attnrewrite.compile(model, "fp8")
    fast.generate(ids, max_new_tokens=3)
    assert state() == before and torch.equal(torch.get_rng_state(), random_state)
    assert {id(weight) for weight in fast.parameters()} == {id(weight) for weight in model.parameters()}
    assert isinstance(fast.graph, torch.fx.GraphModule) and sum(buffer.nbytes for buffer in fast.buffers()) < 1000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "temperature": 1.5},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor(range(100))]},
        {"use_cache": False},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_options_give_the_tokens_of_the_original(family, options):
    ids = random_ids(2, 60)
    mask = (torch.arange(60) >= torch.tensor([[0], [7]])).long()
    results = []
    for model in pair(family):
        torch.manual_seed(0)
        results.append(model.generate(ids, attention_mask=mask, max_new_tokens=12, **options))
    assert torch.equal(*results)


@pytest.mark.parametrize("plan", [{}, {"window": {"size": 60, "sinks": 4}}])
def test_drafts_give_the_greedy_tokens_even_on_a_full_ring(plan):
    fast, draft = attnrewrite.compile(shared_model("llama"), plan), tiny_model("llama")
    draft.lm_head.weight += 0.03 * torch.randn(draft.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    draft.generation_config.assistant_confidence_threshold = 0
    ids, options = random_ids(1, 25).repeat(1, 2), {"max_new_tokens": 50, "eos_token_id": None}
    greedy = fast.generate(ids, return_dict_in_generate=True, **options)
    for drafting in (
        {"prompt_lookup_num_tokens": 5},
        {"assistant_model": draft},
        {"assistant_model": attnrewrite.compile(draft, plan)},
    ):
        drafted = fast.generate(ids, return_dict_in_generate=True, **options, **drafting)
        assert torch.equal(drafted.sequences, greedy.sequences)
        assert drafted[CACHE_KEY].nbytes == greedy[CACHE_KEY].nbytes


def test_stop_strings_streamers_and_scores():
    tokenizer, ids = byte_tokenizer(), random_ids(1, 9)
    plain = pair()[0].generate(ids, max_new_tokens=30)[0, 9:]
    stop = next(text for text in map(tokenizer.decode, plain[4:]) if text.isascii() and text.isprintable())
    results, texts = [], []
    for model in pair():
        streamer = transformers.TextIteratorStreamer(tokenizer)
        options = {"stop_strings": [stop], "tokenizer": tokenizer, "streamer": streamer, "output_scores": True}
        results.append(model.generate(ids, max_new_tokens=30, return_dict_in_generate=True, **options))
        texts.append("".join(streamer))
    assert (
        torch.equal(results[0].sequences, results[1].sequences) and texts[0] == texts[1] and len(results[1].scores) < 30
    )
    assert_close(torch.stack(results[1].scores), torch.stack(results[0].scores))


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_cache_carried_between_calls(name):
    (model, fast), ids = pair(), random_ids(1, 9)
    cache = fast.new_cache()
    longer = torch.cat([fast.generate(ids, max_new_tokens=5, **{name: cache}), random_ids(1, 4, seed=1)], 1)
    assert torch.equal(
        fast.generate(longer, max_new_tokens=5, **{name: cache}), model.generate(longer, max_new_tokens=5)
    )
    assert cache.lengths == (22,)
    with pytest.raises(InputError, match="pass the whole sequence"):
        fast.generate(ids, max_new_tokens=5, **{name: cache})


@pytest.mark.parametrize("plan", [{}, {"window": {"size": 12, "sinks": 4}}])
def test_left_padded_rows_equal_their_solo_runs(plan):
    fast, ids = attnrewrite.compile(shared_model("llama"), plan), random_ids(3, 33)
    mask, options = (
        (torch.arange(33) >= torch.tensor([[32], [28], [0]])).long(),
        {"max_new_tokens": 40, "eos_token_id": None},
    )
    together = fast.generate(ids * mask, attention_mask=mask, **options)
    for row, real in enumerate(mask.bool()):
        assert torch.equal(together[row, 33:], fast.generate(ids[row, real][None], **options)[0, -40:])


def test_stream_samples_as_generate_does():
    fast, ids, options = pair()[1], random_ids(2, 9), {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3}
    torch.manual_seed(0)
    expected = fast.generate(ids, max_new_tokens=20, eos_token_id=None, **options)[:, 9:]
    torch.manual_seed(0)
    assert torch.equal(torch.stack(list(islice(fast.stream(ids, **options), 20)), 1), expected)
    greedy = [int(token) for token in fast.stream(ids[:1], max_new_tokens=9)]
    assert [int(token) for token in fast.stream(ids[:1], eos_token_id=greedy[4])] == greedy[
        : greedy.index(greedy[4]) + 1
    ]
    with pytest.raises(InputError, match="stop_strings"):
        fast.stream(ids, stop_strings=["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 1, 1, 0]])}, "Pad on the left"),
        ({"cache_implementation": "static"}, "the plan decides"),
        ({"output_attentions": True}, "logits only"),
        ({"past_key_values": transformers.DynamicCache()}, "new_cache"),
        ({"position_ids": torch.tensor([[5, 6, 7, 8]])}, "position_ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pair()[1].generate(random_ids(1, 4), max_new_tokens=2, **options)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (random_ids(1, 0), {}, "empty"),
        (torch.tensor([[5, 259]]), {}, "token id 259"),
        (torch.tensor([5, 6]), {}, r"\[batch, tokens\]"),
        (random_ids(1, 4), {"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask is"),
        (random_ids(1, 4), {"token_type_ids": torch.ones(1, 4)}, "does not take token_type_ids"),
    ],
)
def test_bad_input_to_forward(ids, options, message):
    with pytest.raises(InputError, match=message):
        pair()[1](ids, **options)


def test_logits_to_keep_counts_columns():
    model, ids = shared_model("llama"), random_ids(2, 30)
    fast, mask = attnrewrite.compile(model, {"buckets": {"chunk": 8}}), torch.ones(2, 30)
    mask[1, :11] = 0
    expected = torch.stack([own_logits(model, ids[:1])[0, 11:], own_logits(model, ids[1:, 11:])[0]])
    assert_close(fast(ids, attention_mask=mask, logits_to_keep=13).logits, expected[:, -13:])
    assert_close(
        fast(ids, attention_mask=mask, logits_to_keep=torch.tensor([29, 11, 20])).logits, expected[:, [18, 0, 9]]
    )


def test_labels_give_the_loss():
    ids = random_ids(2, 12)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    own, ours = (model(ids, labels=labels).loss for model in pair())
    assert_close(ours, own)


@pytest.mark.parametrize("family", ["gemma", "gpt2"])
def test_inputs_embeds(family):
    model, fast = pair(family)
    embeds = fast.get_input_embeddings()(random_ids(2, 12)) * 1.5
    assert_close(fast(inputs_embeds=embeds).logits, model(inputs_embeds=embeds).logits)
    assert torch.equal(*(x.generate(inputs_embeds=embeds, max_new_tokens=6) for x in (model, fast)))


def test_pipeline():
    options = {"max_new_tokens": 8, "do_sample": False}
    own, ours = (
        transformers.pipeline("text-generation", model=x, tokenizer=byte_tokenizer(), device="cpu") for x in pair()
    )
    assert ours("Hello", **options) == own("Hello", **options)


def test_a_compiled_model_cannot_be_converted_behind_the_original():
    model, fast = pair()
    with pytest.raises(InputError, match="Move the original"):
        fast.half()
    assert fast.to("cpu") is fast and model.dtype == torch.float32


def test_torch_compile_backend():
    model, plan = shared_model("mistral"), {"window": {"size": 5, "sinks": 2}}
    fast, through_dynamo = (
        attnrewrite.compile(model, plan),
        torch.compile(model, backend="attnrewrite", options={"plan": plan}),
    )
    for shape, kept in (((1, 4), 0), ((2, 30), 2), ((3, 41), 3)):
        ids, mask = random_ids(*shape), torch.ones(shape, dtype=torch.long)
        mask[-1, 0] = 0
        got = through_dynamo(ids, attention_mask=mask, use_cache=False, logits_to_keep=kept).logits
        assert_close(got, fast(ids, attention_mask=mask, logits_to_keep=kept).logits)
    assert_close(through_dynamo(input_ids=ids, labels=ids, use_cache=False).loss, fast(ids, labels=ids).loss)
    with pytest.raises(InputError, match="use_cache=False"):
        through_dynamo(ids)
    plain = PlainGPT()
    assert_close(
        torch.compile(plain, backend="attnrewrite", options={"plan": plan})(ids),
        attnrewrite.compile(plain, plan)(ids).logits,
    )


def test_the_loss_is_the_models_own_or_is_refused():
    config, ids = tiny_model("llama", num_labels=3).config, random_ids(2, 12)
    classifier = AutoModelForTokenClassification.from_config(config).eval()
    assert_close(attnrewrite.compile(classifier)(ids, labels=ids % 3).loss, classifier(ids, labels=ids % 3).loss)
    routed = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    assert_close(attnrewrite.compile(routed)(ids, labels=ids).loss, routed(ids, labels=ids).loss)
    smoothed = tiny_model("llama")
    smoothed.loss_function = lambda logits, labels, **_: logits.logsumexp(-1).mean()
    with pytest.raises(InputError, match="own loss is not the plain cross-entropy"):
        attnrewrite.compile(smoothed)(ids, labels=ids)
