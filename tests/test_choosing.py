"""`Select` and `Evict` against their dense definitions."""

import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite import InputError, Plan, PlanError
from attnrewrite.errors import BackendUnavailable
from attnrewrite.model import parts_of
from attnrewrite.passes import Evict, MaskMod, ScoreMod, Select
from examples.own_codec import BellSection
from tests.batching import Caller, bytes_for, random_load, tokens
from tests.choosing import chosen_logits, evicting, selecting
from tests.helpers import (
    DEVICE,
    assert_close,
    byte_tokenizer,
    gap,
    in_chunks,
    mean_kl,
    own_logits,
    random_ids,
    run_cli,
    shared_model,
)
from tests.tiny_hybrids import FULL, tiny_hybrid
from tests.tiny_models import tiny_model
from tests.tiny_vlms import image_inputs, tiny_vlm

pytestmark = pytest.mark.usefixtures("capture_each_model_once", "only_our_kernels")

BACKENDS = {"torch": {"backend": "torch"}, "c++": {"backend": "torch", "fuse": True}, "triton": {"backend": "triton"}}
TILT = torch.linspace(-1, 1, 16)


def heavy_hitters(seen):
    return seen.scores + seen.weights.unflatten(0, (len(seen.keys), -1)).sum((1, 2))


def pooled_weights(seen):
    return F.max_pool1d(seen.weights.unflatten(0, (len(seen.keys), -1)).mean((1, 2)), 7, 1, 3)


def a_bit_of_each(seen):
    looked_at = (seen.queries.sum((0, 1)) * seen.keys).sum(-1)
    return seen.scores / 2 + looked_at + seen.values.norm(dim=-1) + (seen.positions * (seen.layer + 1)).sin()


def all_ties(seen):
    return seen.positions % 3


def dot(queries, summaries):
    return queries @ summaries.mT


def extremes(keys):
    return torch.cat([keys.amin(-2), keys.amax(-2)], -1)


def bound(queries, summaries):
    low, high = summaries.chunk(2, -1)
    return queries.clamp(max=0) @ low.mT + queries.clamp(min=0) @ high.mT


def shared_and_tilted(queries, summaries):
    return torch.einsum("hnd,hpd->hnp", queries * TILT, summaries).relu().add(1).log().sum(0, keepdim=True)


def by_page_alone(queries, summaries):
    return (torch.arange(summaries.shape[1]) % 3).expand(1, queries.shape[1], -1)


def holes(b, h, q, k):
    return (q == k) | ((q + k + h) % 5 > 0)


def nearby(score, b, h, q, k):
    return score - (q - k) * (h + 1) / 64


@cache
def llama(backend="torch"):
    return shared_model("llama") if backend != "triton" else tiny_model("llama", num_hidden_layers=1).to(DEVICE)


def compiled(kind, options, backend="torch", plan=None, passes=(), model=None):
    passes = [(Evict if kind is evicting else Select)(**options), *passes]
    return attnrewrite.compile(model or llama(backend), BACKENDS[backend] | (plan or {}), passes=passes)


H2O = evicting, {"score": heavy_hitters, "keep": 24, "every": 16, "first": 2, "last": 6, "queries": 16}
SNAP = evicting, {"score": pooled_weights, "keep": 20, "every": "prompt", "first": 2, "last": 4, "queries": 4}
QUEST = selecting, {"rank": bound, "keep": 16, "page": 4, "summary": extremes, "first": 4, "last": 4}
POLICIES = {"h2o": H2O, "quest": QUEST}


def random_policy(rng):
    layers = rng.choice([None, None, [1]])
    if rng.random() < 0.5:
        every, first, last = rng.choice([1, 5, 16, 40]), rng.randrange(4), rng.randrange(6)
        keep = rng.choice([9, 32, 70, [[12, 30], "full"], [10, [66, 10]]])
        score = rng.choice([heavy_hitters, pooled_weights, a_bit_of_each, all_ties])
        counts = {"every": every, "first": first, "last": last, "queries": rng.randint(1, every)}
        return evicting, {"score": score, "keep": keep, **counts, "layers": layers}
    page = rng.choice([1, 3, 4, 16, 24])
    rank, summary = rng.choice([(dot, None), (bound, extremes), (shared_and_tilted, None), (by_page_alone, None)])
    first, last, more = rng.randrange(2), rng.randrange(2), rng.randint(1, 2) * (5 if page == 1 else 1)
    counts = {"keep": (first + last + more) * page, "first": first * page, "last": last * page}
    return selecting, {"rank": rank, "page": page, "summary": summary, **counts, "layers": layers}


@pytest.mark.parametrize("seed", range(14))
def test_a_random_policy_equals_its_definition_in_any_chunks(seed):
    rng = random.Random(seed)
    kind, options = random_policy(rng)
    mods = rng.choice([(), (), (holes,), (holes, nearby)])
    passes = [mod(function) for mod, function in zip((MaskMod, ScoreMod), mods, strict=False)]
    plan = {"buckets": rng.choice([{}, {"size": 50}, {"chunk": 23}, {"max_length": 140}])}
    fast, ids = compiled(kind, options, plan=plan, passes=passes), random_ids(2, 135, seed)
    mask = torch.ones_like(ids)
    mask[1, : rng.randrange(40)] = 0
    got = in_chunks(fast, ids, [rng.choice([1, 1, 1, 2, 7, 33, 70]) for _ in range(12)], mask)
    for row, real in enumerate(mask.bool()):
        assert_close(got[row, real], chosen_logits(llama(), ids[row, real], kind(**options), *mods))


@pytest.mark.parametrize(
    "case", ["h2o c++", "h2o mods c++", "quest c++", "quest mods c++", "h2o triton", "quest mods triton"]
)
def test_native_and_triton_kernels_equal_the_definition(case):
    (kind, options), mods, backend = POLICIES[case.split()[0]], (holes, nearby) * ("mods" in case), case.split()[-1]
    passes = [mod(function) for mod, function in zip((MaskMod, ScoreMod), mods, strict=False)]
    fast, ids = compiled(kind, options, backend, passes=passes), random_ids(2, 75 if backend == "c++" else 31)
    got = in_chunks(fast, ids, [26, *[1] * (45 if backend == "c++" else 3)])
    for row in range(2):
        assert_close(got[row], chosen_logits(llama(backend), ids[row], kind(**options), *mods))
    if backend == "c++":
        assert any(parts_of(fast).runner.execute.recorded.values())


def test_a_rank_that_vmap_refuses_is_run_a_row_at_a_time():
    def rank(queries, summaries):
        return torch.zeros(len(queries), queries.shape[1], summaries.shape[1], device=queries.device).add_(
            queries @ summaries.mT
        )

    fast, ids = compiled(selecting, {"rank": rank, "keep": 8, "page": 4}, "triton"), random_ids(2, 23)
    got = in_chunks(fast, ids, [21, 1])
    for row in range(2):
        assert_close(got[row], chosen_logits(llama("triton"), ids[row], selecting(rank=rank, keep=8, page=4)))


def test_the_choice_decides_the_logits():
    ids = random_ids(1, 80)
    for kind, options in POLICIES.values():
        assert gap(chosen_logits(llama(), ids[0], kind(**options)), own_logits(llama(), ids)[0]) > 0.1


def last_query(seen):
    return seen.weights[:, -1].mean(0).expand(len(seen.keys), -1)


def unlike_the_mean(seen):
    units = seen.keys / seen.keys.norm(dim=-1, keepdim=True)
    return -F.cosine_similarity(seen.keys, units.mean(1, keepdim=True), dim=-1)


EVICTING = {"keep": 24, "every": 16, "first": 2, "last": 6, "queries": 8}


@pytest.mark.parametrize(
    ("section", "keys", "sees"),
    [
        ("evict", {"policy": "h2o", **EVICTING}, evicting(heavy_hitters, **EVICTING)),
        ("evict", {"policy": "snapkv", **EVICTING}, evicting(pooled_weights, **EVICTING)),
        ("evict", {"policy": "TOVA", **EVICTING}, evicting(last_query, **EVICTING)),
        ("evict", {"policy": "keydiff", "keep": 8, "every": 9}, evicting(unlike_the_mean, 8, 9, 4, 4)),
        ("select", {"policy": "quest", "keep": 16, "page": 4}, selecting(bound, 16, 4, extremes, 4, 4)),
        ("select", {"policy": "top", "keep": 9, "layers": [0]}, selecting(dot, 9, layers=[0])),
    ],
    ids=["h2o", "snapkv", "tova", "keydiff", "quest", "top"],
)
def test_a_plan_names_a_policy(section, keys, sees, tmp_path):
    Plan.load({section: keys}).save(tmp_path / "plan.toml")
    fast, ids = attnrewrite.compile(llama(), tmp_path / "plan.toml"), random_ids(1, 70)
    assert_close(fast(ids).logits[0], chosen_logits(llama(), ids[0], sees))
    assert keys["policy"].lower() in fast.report.layers[0].mask


def test_each_head_holds_its_own_budget():
    fast = compiled(evicting, H2O[1] | {"keep": [[48, 304], 48], "queries": 0, "score": all_ties})
    fast(random_ids(1, 1000), cache=(cache := fast.new_cache()), logits_to_keep=1)
    a_slot = 4 * (2 * 16 + 2)
    assert cache.nbytes == (3 * 64 + 320) * a_slot == fast.report.to_dict(1000)["cache_bytes"]


def test_the_top_tokens_need_no_second_copy_of_the_keys():
    reports = (attnrewrite.compile(llama(), plan).report for plan in (None, {"select": {"policy": "top", "keep": 8}}))
    assert len({report.to_dict()["cache_bytes"] for report in reports}) == 1


def test_evicting_after_prompts_frees_memory_and_survives_a_file(tmp_path):
    fast, ids = compiled(*SNAP), random_ids(1, 330)
    cache, pieces = fast.new_cache(), []
    for piece in ids.tensor_split([300, 321], 1):
        pieces.append(fast(piece, cache=cache).logits)
        before = cache.nbytes
        cache.evict()
        assert cache.nbytes < before / 3 or len(pieces) > 1
        cache.save(tmp_path / "cache")
        cache = fast.load_cache(tmp_path / "cache")
    assert_close(torch.cat(pieces, 1)[0], chosen_logits(llama(), ids[0], evicting(**SNAP[1], at=[300, 321])))
    with pytest.raises(InputError, match="has evicted since"):
        cache.crop(-1)


@pytest.mark.parametrize("policy", [H2O, SNAP, QUEST], ids=["h2o", "snapkv", "quest"])
def test_generation_follows_the_definition(policy, tmp_path):
    kind, options = policy
    fast, prompt = compiled(kind, options), random_ids(1, 12).repeat(1, 5)

    def defined(sequence, length=60):
        return chosen_logits(llama(), sequence, kind(**options, **({"at": [length]} if policy is SNAP else {})))

    settings = {"max_new_tokens": 24, "eos_token_id": None, "do_sample": False}
    greedy = fast.generate(prompt, **settings)
    assert torch.equal(greedy[0, 60:], defined(greedy[0])[59:-1].argmax(-1))
    assert torch.equal(torch.stack(list(fast.stream(prompt, max_new_tokens=24, do_sample=False)), 1), greedy[:, 60:])
    assert torch.equal(fast.generate(prompt, prompt_lookup_num_tokens=7, **settings), greedy)
    assert torch.equal(fast.generate(prompt, assistant_model=llama(), **settings), greedy)

    padded, mask = prompt.repeat(2, 1), torch.ones(2, 60, dtype=torch.long)
    mask[1, :9] = 0
    beams = fast.generate(
        padded, attention_mask=mask, num_beams=2, output_scores=True, return_dict_in_generate=True, **settings
    )
    for sequence, score, skipped in zip(beams.sequences, beams.sequences_scores, (0, 9), strict=True):
        scores = defined(sequence[skipped:], 60 - skipped)[59 - skipped : -1].log_softmax(-1)
        assert_close(score, scores.gather(1, sequence[60:, None]).mean())

    cache = fast.new_cache()
    fast.generate(prompt, cache=cache, **settings | {"max_new_tokens": 11})
    cache.save(tmp_path / "cache")
    assert_close(fast(greedy[:, 70:], cache=fast.load_cache(tmp_path / "cache")).logits[0], defined(greedy[0])[70:])
    with pytest.raises(InputError, match="another plan"):
        compiled(kind, options | {"first": 0}).load_cache(tmp_path / "cache")


def test_a_crop_undoes_evictions():
    fast, ids = compiled(evicting, H2O[1] | {"every": 4, "queries": 4}), random_ids(2, 90)
    cache = fast.new_cache(2)
    fast(ids[:, :40], cache=cache)
    with pytest.raises(InputError, match="activate_past_recording"):
        cache.crop(-9)
    cache.activate_past_recording()
    fast(torch.cat([ids[:, 40:48], random_ids(2, 19, 1)], 1), cache=cache)
    cache.crop(-19)
    assert_close(fast(ids[:, 48:], cache=cache).logits, fast(ids).logits[:, 48:])


@pytest.mark.parametrize("policy", [H2O, SNAP, QUEST], ids=["h2o", "snapkv", "quest"])
def test_the_engine_with_prefixes_drafts_and_preemption(policy):
    kind, options = policy[0], policy[1] | ({} if policy is QUEST else {"keep": 100})
    fast = compiled(kind, options)
    caller, prompts = (
        Caller(fast, bytes_for(fast, 200) * (3 if policy is H2O else 2), drafts=1),
        {},
    )
    add = caller.add
    caller.add = lambda prompt, *more, **named: (
        prompts.setdefault(job := add(prompt, *more, **named), len(prompt)) and job
    )
    caller.batcher.warm_up()
    caller.run(tokens(140), tokens(30, 1))
    assert caller.run(tokens(140) + tokens(5, 2), tokens(20, 3)).cached == 128
    for seed in range(4, 9):
        caller.add(tokens(50, seed), tokens(110, seed + 10))
    caller.finish()
    assert caller.batcher.stats().preemptions
    random_load(caller, 3, 5, 200)
    for job, rows in caller.logits.items():
        script, first = caller.scripts[job]
        sees = kind(**options, **({"at": [prompts[job]]} if policy is SNAP else {}))
        if rows:
            assert_close(torch.stack(rows), chosen_logits(llama(), script, sees)[first : first + len(rows)])


CODECS = {
    "fp8": {"fp8": {}},
    "int8": {"kv": {"format": "int8"}},
    "int4": {"kv": {"format": "int4", "exact": 8}},
    "own": {BellSection.section: {"exact": 8}},
}


@pytest.mark.parametrize(
    ("codec", "policy", "backend"),
    [
        *((codec, policy, "torch") for codec in CODECS for policy in POLICIES),
        ("int4", "h2o", "c++"),
        ("fp8", "quest", "c++"),
        ("int4", "h2o", "triton"),
        ("fp8", "quest", "triton"),
    ],
)
def test_a_codec_changes_little_and_chunks_nothing(codec, policy, backend):
    kind, options = POLICIES[policy]
    fast, ids = compiled(kind, options, backend, CODECS[codec]), random_ids(1, 40 if backend == "triton" else 150)
    got, planned = in_chunks(fast, ids, [30, 1, 1, 1, 1, 90]), parts_of(fast).planned
    defined = planned.uncached.module()(ids.to(fast.device), torch.arange(ids.shape[1]))
    assert mean_kl(defined, got) < 2e-3
    assert mean_kl(chosen_logits(llama(backend), ids[0], kind(**options)), got[0]) < (0.01 if codec == "int8" else 0.3)


def test_a_score_sees_the_model_s_own_vectors_under_a_rotating_codec():
    seen = {}
    for name, plan in (("plain", {}), ("int8", CODECS["int8"])):
        note = lambda given, name=name: seen.setdefault(name, given).weights.sum(1)[::2] + 0 * given.values.sum()  # noqa: E731
        compiled(evicting, H2O[1] | {"score": note, "layers": [0]}, plan=plan)(random_ids(1, 16))
    for field in ("keys", "values", "queries", "weights"):
        assert_close(getattr(seen["int8"], field), getattr(seen["plain"], field), 0.05)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", ["latent", "hybrid", "window"])
def test_other_kinds_of_model(family, policy):
    kind, options = POLICIES[policy]
    model, mask = llama(), None
    if family == "window":
        plan, mask = {"window": {"size": 30, "sinks": 2}}, lambda b, h, q, k: (q - k < 30) | (k < 2)
    elif family == "latent":
        model, plan = shared_model("deepseek_v3", kv_lora_rank=32), {}
    else:
        model, plan = hybrid(), {}
    fast, ids = compiled(kind, options, plan=plan, model=model), random_ids(1, 110)
    assert_close(in_chunks(fast, ids, [35, 1, 1, 70])[0], chosen_logits(model, ids[0], kind(**options), mask), 2e-4)
    if family == "latent":
        assert ("holds the latent" in str(fast.report)) == (policy == "quest")


@cache
def hybrid():
    return tiny_hybrid("lfm2", layer_types=["conv", FULL], num_hidden_layers=2)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda x: x[:, 1:], r"the shape \[2, 39\]"), (lambda x: x / 0 * 0, "NaN"), (lambda x: x.nope, "AttributeError")],
    ids=["shape", "nan", "raises"],
)
def test_a_score_that_fails_is_named_and_leaves_the_cache_as_it_was(fault, words):
    is_broken = False

    def fickle(seen):
        is_due = is_broken and seen.layer == 1 and seen.positions.max() > 70
        return fault(heavy_hitters(seen)) if is_due else heavy_hitters(seen)

    fast, ids = compiled(evicting, H2O[1] | {"score": fickle}), random_ids(1, 100)
    cache = fast.new_cache()
    fast(ids[:, :45], cache=cache)
    is_broken = True
    with pytest.raises(PlanError, match=f"layer 1, the score fickle of Evict .*{words}"):
        fast(ids[:, 45:], cache=cache)
    is_broken = False
    assert_close(fast(ids[:, 45:], cache=cache).logits[0], chosen_logits(llama(), ids[0], evicting(**H2O[1]))[45:])


def late_nan(queries, summaries):
    return dot(queries, summaries) + (12.5 - torch.arange(summaries.shape[1])).sqrt().clamp(max=0)


def fails_late(seen):
    assert seen.positions.max() < 50
    return heavy_hitters(seen)


@pytest.mark.parametrize(
    ("policy", "backend"),
    [
        (Select(late_nan, 8, 4), "torch"),
        (Select(late_nan, 8, 4), "c++"),
        (Evict(**H2O[1] | {"score": fails_late}), "torch"),
    ],
    ids=["rank", "native rank", "score"],
)
def test_a_failure_ends_only_its_own_request(policy, backend):
    fast = attnrewrite.compile(llama(), BACKENDS[backend], passes=[policy])
    prompts = [tokens(45), tokens(10, 1)]
    with attnrewrite.Engine(fast, byte_tokenizer(), drafts=0) as engine:
        requests = (attnrewrite.Request(x, max_tokens=30, temperature=0, ignore_eos=True) for x in prompts)
        long, short = engine.try_generate(requests)
    assert isinstance(long, PlanError) and ("late_nan" in str(long) or "fails_late" in str(long))
    assert (
        short.tokens == fast.generate(torch.tensor(prompts[1:]), max_new_tokens=30, eos_token_id=None)[0, 10:].tolist()
    )
    with pytest.raises(PlanError, match=r"late_nan|fails_late"):
        fast(random_ids(1, 70), cache=(cache := fast.new_cache()))
    assert cache.lengths == (0,)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [Evict(all_ties, 8)], "less than the 4 first and 32 last"),
        (lambda: [Evict(all_ties, 64, every=8, queries=9)], "only 8 tokens come between"),
        (lambda: [Evict(all_ties, 64, every="often")], 'or "prompt"'),
        (lambda: [Evict("h2o", 64)], r"name a policy in \[evict\]"),
        (lambda: [Evict(all_ties, [[64, 65, 64, 64], 64])], "share their keys"),
        (lambda: [Evict(all_ties, 64, layers=[2])], "the model's are 0 to 1"),
        (lambda: [Evict(all_ties, 64), Select(dot, 8)], "one way only"),
        (lambda: [Select(dot, 10, page=4)], "no multiple of the page"),
        (lambda: [Select(lambda q, s: dot(q, s).mT, 8)], "rank <lambda> of Select returned the shape"),
        (lambda: [Select(lambda q, s: dot(q, s).softmax(-1), 8)], "on no later page"),
        (lambda: [Select(lambda q, s: dot(q - q.mean(1, keepdim=True), s), 8)], "on no other query"),
        (lambda: [Select(lambda q, s: dot(q, s) * (-1 if s.shape[1] > 500 else 1), 8)], "branches on them"),
        (lambda: [Select(lambda q, s: dot(q, s) if q.sum() > 0 else -dot(q, s), 8)], "cannot be traced"),
        (lambda: [Select(lambda q, s: dot(q, s) + torch.rand(1), 8)], "random numbers"),
        (lambda: [Select(dot, 8, 4, lambda keys: keys)], "summary <lambda> of Select maps keys"),
        (lambda: [Select(dot, 8, 4, lambda keys: keys.mean(-2).cumsum(1))], "its own keys alone"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(PlanError, match=words):
        attnrewrite.compile(llama(), passes=make())


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"evict": {"policy": "lru", "keep": 8}}, "choose one of h2o, snapkv"),
        ({"evict": {"policy": "h2o"}}, "evict.keep is missing"),
        ({"evict": {"policy": "tova", "keep": 8, "queries": 0}}, "evict.queries"),
        ({"select": {"policy": "quest", "keep": 24}}, "select.keep is 24"),
        ({"select": {"policy": "top", "keep": 8}, "window": {"size": 9, "positions": "cache"}}, "keep their positions"),
        ({"select": {"policy": "top", "keep": 8}, "fp8": {"attention": True}}, "fp8.kv alone works"),
    ],
)
def test_bad_plans_are_refused(plan, words):
    with pytest.raises((PlanError, BackendUnavailable), match=words):
        attnrewrite.compile(llama(), plan)


@pytest.mark.parametrize("section", [{"select": {"policy": "top", "keep": 8}}, {"evict": {"policy": "h2o", "keep": 8}}])
def test_verify_checks_it_and_export_refuses_it(section, tmp_path):
    found = attnrewrite.verify(llama(), section, length=96)
    assert found.ok and found.cost.kl > 1e-3 and "a choice of keys" in found.lowering.covered
    with pytest.raises(BackendUnavailable, match="chooses its keys"):
        attnrewrite.export(llama(), section, tmp_path / "out", max_length=128)


@pytest.mark.parametrize("policy", POLICIES)
def test_images(policy):
    """The oracle reads the embeddings that the original has made of the image."""
    (kind, options), model, inputs = POLICIES[policy], tiny_vlm("llava"), image_inputs("llava", 20, 30)
    embedded = model(**inputs, output_hidden_states=True).hidden_states[0]
    got, decoder = compiled(kind, options, model=model)(**inputs).logits[0], model.model.language_model
    text = tiny_model("llama", **{x: getattr(decoder.config, x) for x in ("rms_norm_eps", "rope_parameters")})
    text.model, text.lm_head, text.config = decoder, model.lm_head, decoder.config
    decoder.embed_tokens = torch.nn.Embedding.from_pretrained(embedded[0])
    assert_close(got, chosen_logits(text, torch.arange(embedded.shape[1]), kind(**options)), 2e-4)


@pytest.mark.parametrize("section", ["evict.policy=h2o evict.keep=16 evict.every=8", "select.policy=top select.keep=8"])
def test_commands(section, model_folder):
    options = [word for setting in section.split() for word in ("--set", setting)]
    shown = run_cli("inspect", model_folder, *options, "--diff", "--mask", "--kernel", "--backend", "triton")
    assert shown.code == 0 and "triton.jit" in shown.out, shown.err
    assert section.split()[0].partition("=")[2] in run_cli("inspect", model_folder, *options).out
    options += ["--plan", "exact", "--max-new-tokens", 12, "--dtype", "bfloat16"]
    talk = run_cli("chat", model_folder, *options, "--temperature", 0, stdin="Hello there\nAgain\n")
    assert talk.code == 0, talk.err
    assert talk.out.startswith(run_cli("generate", model_folder, *options, "--prompt", "Hello there").out[:6])
