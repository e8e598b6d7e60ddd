"""What compiles, and that a compiled step serves any cache."""

import pytest
import torch

import attnrewrite
from tests.batching import Caller, random_load
from tests.helpers import assert_close, dense_logits, in_chunks, own_logits, random_ids, shared_model
from tests.hpu.gaudi import DEVICE, compilations, gaudi, needs_standin


@pytest.fixture
def llama():
    return shared_model("llama").to(DEVICE)


def compiled(model, **plan):
    return attnrewrite.compile(model, {"backend": "hpu", **plan})


def generate(model, ids, tokens, **options):
    ids = ids.to(DEVICE)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=-1, **options)


@pytest.mark.parametrize("buckets", [{"size": 16}, {"size": 16, "max_length": 64}])
def test_changing_the_number_of_new_tokens_reuses_the_compiled_steps(card, llama, buckets):
    fast, ids, counts = compiled(llama, buckets=buckets), random_ids(1, 10), []
    expected = generate(llama, ids, 50)
    for tokens in (20, 50, 20):
        assert torch.equal(generate(fast, ids, tokens), expected[:, : 10 + tokens])
        counts.append(compilations())
    assert counts[0] != counts[1] == counts[2]


@needs_standin
def test_the_kernel_reads_one_bucket_of_unrepeated_heads(card, llama):
    fast = compiled(llama, buckets={"size": 16, "max_length": 256})
    card.attended.clear()
    in_chunks(fast, random_ids(2, 36), [16, 1, 15, 1])
    assert list(dict.fromkeys(card.attended)) == [(2, 2, length, 16) for length in (16, 32, 48, 64)]


def test_caches_that_take_turns_keep_their_own_tokens_and_logits(card, llama):
    fast, ids = compiled(llama), random_ids(2, 12).to(DEVICE)
    checked = compilations()
    caches, given, logits = [fast.new_cache(), fast.new_cache()], ids.clone(), [[], []]
    for column in range(12):
        for row in (0, 1):
            logits[row].append(fast(given[row, None, column, None], cache=caches[row]).logits)
        if column == 5:
            caches[1] = caches[1].fork()
    assert_close(torch.cat([torch.cat(row, 1) for row in logits]), own_logits(llama, ids))
    assert torch.equal(given, ids)
    if card:
        assert compilations() == checked  # The self-check has decoded in this bucket.


def test_steps_from_ids_and_from_embeddings_share_caches(llama):
    with gaudi():
        fast, ids = compiled(llama), random_ids(2, 4).to(DEVICE)
        caches, embedded, expected = (
            [fast.new_cache(), fast.new_cache()],
            llama.model.embed_tokens(ids),
            own_logits(llama, ids),
        )
        for row, column in [(0, 0), (0, 1), (1, 0), (0, 2), (0, 3), (1, 1), (1, 2), (1, 3)]:
            name, source = ("inputs_embeds", embedded) if column in (1, 2) else ("input_ids", ids)
            logits = fast(**{name: source[row, None, column, None]}, cache=caches[row]).logits
            assert_close(logits[0, 0], expected[row, column])


def test_decoding_updates_the_cache_in_place(card, llama):
    fast, ids = compiled(llama, buckets={"size": 4, "max_length": 64}), random_ids(1, 12)
    cache = fast.new_cache()
    keys = cache._state.stores[0].tensors[0].detach()
    in_chunks(fast, ids, [3, *[1] * 9], cache=cache)
    assert keys.ne(0).any(-1).sum(-1).tolist() == [[12, 12]]


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_beams_and_drafts_under_a_window(card, llama, options):
    plan, ids = {"window": {"size": 60, "sinks": 4}}, random_ids(1, 10).repeat(1, 7)
    expected = generate(attnrewrite.compile(llama, plan | {"backend": "torch"}), ids, 10, **options)
    assert torch.equal(generate(compiled(llama, **plan), ids, 10, **options), expected)


@needs_standin
@pytest.mark.parametrize(
    ("spans", "buckets"),
    [
        ([None, None], {"size": 64}),
        ([20, None], {"size": 64}),
        ([20, 100], {"size": 64, "max_length": 256}),
        ([70, 70], {"size": 64, "max_length": 80}),
    ],
    ids=["growing", "ring and growing", "two rings", "short ring"],
)
def test_nothing_compiles_after_warm_up(llama, spans, buckets):
    window = {"size": [span or "full" for span in spans], "sinks": 2, "positions": "absolute"}
    ids = random_ids(1, 192)
    expected = dense_logits(llama, ids, [[span] * 4 for span in spans], sinks=2)
    with gaudi() as card:
        fast = compiled(llama, window=window, buckets=buckets | {"chunk": 128})
        fast.warmup(length=192)
        warm = card.compilations
        for prompt in (1, 2, 45, 63, 64, 65, 81, 127, 129, 160):
            with torch.inference_mode(prompt % 2 == 0):
                assert_close(in_chunks(fast, ids, [prompt, 1, 3, 1]), expected)
                assert_close(fast(ids[:, :prompt], logits_to_keep=1).logits, expected[:, prompt - 1 : prompt])
        assert_close(fast(ids, logits_to_keep=5).logits, expected[:, -5:])
        assert card.compilations == warm > 0


@needs_standin
def test_dynamo_compiles_each_shape_once_however_many_there_are():
    model, ids = shared_model("llama", num_hidden_layers=1), random_ids(1, 4)
    with gaudi(dynamo=True) as card, torch._dynamo.config.patch(recompile_limit=2):
        fast, checked = compiled(model, buckets={"size": 1}), card.compilations
        for inference in (False, True):
            with torch.inference_mode(inference):
                assert_close(in_chunks(fast, ids, [1] * 4), own_logits(model, ids))
        assert card.compilations == checked + 4  # The attention in each new bucket.


@needs_standin
@pytest.mark.parametrize("layers", [2, 5])
def test_layers_share_their_code_and_the_report_counts_the_compilations(layers):
    model = shared_model("mixtral", num_hidden_layers=layers, sliding_window=None)
    with gaudi() as card:
        fast = compiled(model, buckets={"size": 64, "max_length": 128, "chunk": 128})
        fast.warmup(length=128)
        # Widths 1, 64 and 128 for three regions, of which the last also keeps all logits. Attention has five shapes.
        assert card.compilations == fast.report.to_dict(128)["compilations"] == 3 * 3 + 2 + 5


@needs_standin
@pytest.mark.parametrize(
    "plan",
    [{}, {"window": {"size": [70, "full"], "sinks": 2}, "fp8": {}}, {"kv": {"format": "int8", "exact": 8}}],
    ids=["plain", "two kinds of store", "no list of pages"],
)
def test_the_engine_compiles_nothing_after_its_warm_up(llama, plan):
    with gaudi() as card:
        caller = Caller(compiled(llama, buckets={"size": 48, "max_length": 300, "chunk": 128}, **plan), 2**18, 6)
        caller.batcher.warm_up()
        warm = card.compilations
        random_load(caller, seed=1, jobs=6, longest=min(caller.batcher.most_tokens, 300))
        assert card.compilations == warm and max(len(work.counts) for work in caller.works) > 2
