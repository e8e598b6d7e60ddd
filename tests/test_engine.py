"""The engine answers each request as the library does alone, whatever its neighbours do."""

import copy
import gc
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import count, islice
from queue import SimpleQueue
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

import attnrewrite
from attnrewrite import ContextOverflow, Engine, Error, InputError, Request
from attnrewrite.engine.batcher import Batcher
from attnrewrite.engine.grammars import Grammar
from attnrewrite.engine.requests import QueueFull
from tests.helpers import PATIENCE, assert_close, byte_tokenizer, own_logits, random_ids, shared_model
from tests.test_replies import PLAIN, looping, space_mark_tokenizer
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("capture_each_model_once")

PLANS = {
    "dense": {},
    "sinks": {"window": {"size": 28, "sinks": 4}},
    "spans": {"window": {"size": [[8, "full"], 20], "sinks": 2, "positions": "absolute"}},
}
TOKENIZER = byte_tokenizer()
PROMPTS = [random_ids(1, length, seed=length)[0].tolist() for length in (1, 5, 20, 31, 63, 64, 65, 150)]
PROMPT = PROMPTS[2]
LONG = Request(PROMPT, max_tokens=400, ignore_eos=True)


def model():
    return shared_model("llama", vocab_size=259)


@cache
def _compiled(plan):
    return attnrewrite.compile(model(), PLANS[plan])


def compiled(plan="dense"):
    return _compiled(plan)


def engine_of(plan="dense", tokenizer=TOKENIZER, **options):
    return Engine(compiled(plan), tokenizer, "2MiB", **options)


@pytest.fixture
def engine():
    with engine_of() as engine:
        yield engine


def alone(fast, prompt, max_tokens=12, **settings):
    ids = torch.tensor([prompt])
    said = fast.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **settings)
    return said[0, len(prompt) :].tolist()


def answer(engine, prompt=PROMPT, **options):
    [only] = engine.generate([Request(prompt, **{"max_tokens": 12} | options)])
    return only


def assert_nothing_is_left(engine):
    """Orders are followed in turn, so this answer comes after every cancellation and long before LONG would end."""
    assert answer(engine, max_tokens=2).tokens == alone(compiled(), PROMPT, 2)
    assert engine.stats()[:3] == (0, 0, 0)


def scripted(monkeypatch, tokenizer, text, **settings):
    """Makes the checkpoint say this first."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    bias = [[tokens[:length], 100.0 * length] for length in range(1, len(tokens) + 1)]
    monkeypatch.setattr(compiled(), "generation_config", GenerationConfig(sequence_bias=bias, **settings))


# The answers.


@pytest.mark.parametrize("plan", PLANS)
def test_concurrent_greedy_answers_equal_the_librarys(plan):
    with engine_of(plan) as engine, ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = list(threads.map(lambda prompt: answer(engine, prompt), PROMPTS))
        again = list(engine.generate(Request(prompt, max_tokens=12) for prompt in PROMPTS))
    expected = [alone(compiled(plan), prompt) for prompt in PROMPTS]
    assert [each.tokens for each in answers] == [each.tokens for each in again] == expected
    assert [each.prompt_tokens for each in again] == list(map(len, PROMPTS))
    assert again[-1].cached_tokens == 128


def test_only_a_window_with_sinks_takes_a_prompt_longer_than_the_context():
    prompt = random_ids(1, 700)[0].tolist()
    with engine_of("sinks") as engine:
        assert answer(engine, prompt).tokens == alone(compiled("sinks"), prompt)
    with Engine(compiled(), TOKENIZER, "128KiB") as engine, pytest.raises(ContextOverflow):
        engine.prepare(Request(prompt))


def test_an_answer_of_no_stated_length_is_cut_to_what_fits(monkeypatch):
    with Engine(compiled(), TOKENIZER, "128KiB") as engine:
        prompt = random_ids(1, 250)[0].tolist()
        said = answer(engine, prompt, max_tokens=None, ignore_eos=True)
        assert (len(said.tokens), said.finish_reason) == (6, "length")
    monkeypatch.setattr(compiled(), "generation_config", GenerationConfig(max_new_tokens=3))
    with engine_of() as engine:
        assert len(answer(engine, max_tokens=None).tokens) == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
        {"stop_strings": list("aeiouAEIOU0123456789")},
        {"sequence_bias": [[[2], 30.0]], "min_new_tokens": 3},
        {"sequence_bias": [[[2], 30.0]], "begin_suppress_tokens": [2]},
        {"exponential_decay_length_penalty": [1, 3.0]},
        {"forced_eos_token_id": 2},
        {"suppress_tokens": list(range(3, 130))},
        {"eos_token_id": list(range(3, 130))},
        {"do_sample": True, "typical_p": 1e-6, "top_k": 0},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_checkpoints_settings_apply_as_in_the_unmodified_model(monkeypatch, settings):
    tokenizer, settings, prompts = space_mark_tokenizer(), {"eos_token_id": 2} | settings, PROMPTS[-2:]
    expected = [alone(model(), prompt, tokenizer=tokenizer, **settings) for prompt in prompts]
    monkeypatch.setattr(compiled(), "generation_config", GenerationConfig(**settings))
    with engine_of(tokenizer=tokenizer) as engine:
        assert [each.tokens for each in engine.generate(Request(each, max_tokens=12) for each in prompts)] == expected
    assert expected != [alone(model(), prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"guidance_scale": 3.0}, "guidance_scale"),
        ({"max_time": 1.0}, "max_time"),
        ({"token_healing": True}, "token_healing"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "penalty_alpha"),
        ({"bad_words_ids": [[1000]]}, "vocabulary"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(monkeypatch, settings, named):
    monkeypatch.setattr(compiled(), "generation_config", GenerationConfig(**settings))
    with pytest.raises(InputError, match=named):
        engine_of()


def test_the_checkpoints_sampler_is_the_default(engine, monkeypatch):
    settings, greedy = {"temperature": 3.0, "top_p": 0.9, "top_k": 100, "min_p": 0.3}, answer(engine).tokens
    expected = answer(engine, seed=1, **settings).tokens
    monkeypatch.setattr(compiled(), "generation_config", GenerationConfig(do_sample=True, **settings))
    with engine_of() as sampling:
        assert answer(sampling, seed=1).tokens == expected != greedy == answer(sampling, temperature=0).tokens


def test_penalties_and_biases_follow_their_formula(engine):
    bias, tokens = {7: 7.0, 8: 6.5, 9: 6.0}, []
    for _ in range(16):
        logits = own_logits(model(), torch.tensor([PROMPT + tokens]))[0, -1].double()
        for token in set(PROMPT + tokens):
            logits[token] *= 1.2 if logits[token] < 0 else 1 / 1.2
        for token in range(len(logits)):
            logits[token] += bias.get(token, 0) - 0.9 * (token in tokens) - 0.4 * tokens.count(token)
        tokens.append(int(logits.argmax()))
    options = {"logit_bias": bias, "presence_penalty": 0.9, "frequency_penalty": 0.4, "repetition_penalty": 1.2}
    assert answer(engine, max_tokens=16, ignore_eos=True, **options).tokens == tokens


def test_logprobs_are_the_unmodified_models():
    fast, prompt = attnrewrite.compile(model(), {"buckets": {"chunk": 48}}), PROMPTS[-1]
    with Engine(fast, TOKENIZER, "2MiB") as engine:
        answer(engine, prompt)  # A cached prefix must not take the place of the prompt's scores.
        said = answer(engine, prompt, logprobs=3, prompt_logprobs=True, temperature=2, seed=0, logit_bias={5: 4})
        scored = answer(engine, prompt, max_tokens=0, prompt_logprobs=True)
    ids = torch.tensor([prompt + said.tokens])
    table, got = own_logits(model(), ids)[0, :-1].double().log_softmax(-1), said.prompt_logprobs + said.logprobs
    assert [each.token for each in got] == ids[0, 1:].tolist()
    assert_close(torch.tensor([each.logprob for each in got]), table.gather(1, ids[0, 1:, None])[:, 0])
    tops = torch.tensor([each.top for each in got])
    assert_close(tops[..., 1], table.topk(3).values)
    assert_close(tops[..., 1], table.gather(1, tops[..., 0].long()))
    assert (scored.tokens, scored.text, scored.finish_reason) == ([], "", "length")
    assert_close(*(torch.tensor([each.logprob for each in one.prompt_logprobs]) for one in (scored, said)))


@pytest.mark.parametrize(
    ("template", "script", "text"),
    [(looping("{{ m.content }}<start>"), "ok<start>xy", "ok"), (looping("{{ m.content }}[END]"), "o[k[END]x", "o[k")],
)
def test_a_turn_ends_where_the_template_closes_it(monkeypatch, template, script, text):
    scripted(monkeypatch, tokenizer := byte_tokenizer(template), script)
    with engine_of(tokenizer=tokenizer) as engine:
        prompt = engine.encode_chat([{"role": "user", "content": "Hi"}])
        turn = answer(engine, prompt, continues_text=False)
        assert (turn.text, turn.finish_reason) == (text, "stop")
        assert answer(engine, prompt, special_tokens=True).text.startswith(script)
        assert len(answer(engine, prompt, continues_text=False, ignore_eos=True).tokens) == 12


@pytest.mark.parametrize("continues", [True, False])
def test_a_continued_text_keeps_its_first_space(monkeypatch, continues):
    scripted(monkeypatch, tokenizer := space_mark_tokenizer(PLAIN), "a é€ b")
    with engine_of(tokenizer=tokenizer) as engine:
        text = answer(engine, max_tokens=7, continues_text=continues).text
    assert text.startswith(" a é" if continues else "a é")


def test_a_stop_token_ends_an_answer_under_a_schema_only_once_it_is_whole(engine):
    b, seven = TOKENIZER.encode("b7")
    assert answer(engine, schema={"const": "abc"}, stop_tokens=[1, b]).text == '"abc"'
    number = answer(engine, schema={"type": "integer"}, stop_tokens=[seven], logit_bias={seven: 100})
    assert (number.text, number.tokens, number.finish_reason) == ("7", [seven, seven], "stop")


def test_a_template_gets_tools_and_variables_but_the_tokenizer_no_options():
    with engine_of(tokenizer=byte_tokenizer("{{ tools[0].name }}{{ template }}{{ messages[0].content }}")) as engine:
        talk = [{"role": "user", "content": "c"}]
        assert engine.decode(engine.encode_chat(talk, [{"name": "a"}], template="b")) == "abc"
        with pytest.raises(InputError, match="chat_template is an option"):
            engine.encode_chat(talk, chat_template="other")


# Public failures.


@pytest.mark.parametrize(
    "schema", [{"type": "nothing"}, {"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}, {"enum": []}]
)
def test_a_bad_schema_fails_only_its_request(engine, schema):
    """vllm-project/vllm#17248"""
    requests = [Request(PROMPT, max_tokens=12, schema=each) for each in (None, schema, None)]
    before, refusal, after = engine.try_generate(requests)
    assert isinstance(refusal, InputError) and "schema" in str(refusal)
    assert before.tokens == after.tokens == alone(compiled(), PROMPT)


@pytest.mark.parametrize("options", [{"temperature": 1e-4}, {"temperature": 1e-300}, {"temperature": 1, "top_p": 1e-4}])
def test_a_tiny_temperature_or_top_p_is_greedy(engine, options):
    """vllm-project/vllm#1623"""
    assert answer(engine, seed=0, **options).tokens == alone(compiled(), PROMPT)


def test_a_seed_gives_one_answer_whatever_the_neighbours(engine):
    """vllm-project/vllm#51226"""
    seeded = Request(PROMPT, max_tokens=12, temperature=1.5, seed=-3, ignore_eos=True)
    [expected] = engine.generate([seeded])
    unseeded = replace(seeded, seed=None)
    first, *others, last = engine.generate([seeded, unseeded, unseeded, replace(seeded, seed=3), seeded])
    assert first.tokens == last.tokens == expected.tokens
    assert len({tuple(each.tokens) for each in (first, *others)}) == 4


def test_a_stop_string_that_spans_tokens_is_never_sent(monkeypatch):
    """huggingface/text-generation-inference#1254"""
    scripted(monkeypatch, TOKENIZER, "aSTbéSTOPc")
    with engine_of() as engine:
        request = Request(PROMPT, max_tokens=12, stop="STOP", logprobs=0)
        pieces = list(engine.stream(request))
        assert [(piece.text, len(piece.tokens)) for piece in pieces] == [("a", 1), ("STb", 3), ("é", 2), ("", 4)]
        assert [piece.finish_reason for piece in pieces] == [None, None, None, "stop"]
        assert all(piece.tokens == [each.token for each in piece.logprobs] for piece in pieces)
        [cut] = engine.generate([replace(request, max_tokens=9)])
        assert (cut.text, cut.finish_reason) == ("aSTbéSTO", "length")


def test_a_text_that_is_being_tokenised_holds_up_no_answer(engine):
    """vllm-project/vllm#24910"""
    begun, done = threading.Event(), threading.Event()
    with (
        mock.patch("attnrewrite.engine.vocabulary.encode", lambda *_: begun.set() or done.wait(PATIENCE)),
        ThreadPoolExecutor(1) as thread,
    ):
        slow = thread.submit(engine.encode, "huge")
        assert begun.wait(PATIENCE) and answer(engine).text and engine.token_bytes(50)
        done.set()
        assert slow.result()


# Schemas.


def test_answers_follow_their_schemas(engine):
    fields = {"name": {"type": "string", "maxLength": 4}, "age": {"type": "integer", "minimum": 1, "maximum": 99}}
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    closers = dict.fromkeys(engine.encode('"}'), 8)
    options = {"max_tokens": 200, "temperature": 1, "logit_bias": closers}
    schemas = [person, {"type": "object"}, fields["age"]]
    requests = [Request(PROMPT, seed=seed, schema=schema, **options) for seed in range(3) for schema in schemas]
    answers = list(engine.generate(requests))
    assert {each.finish_reason for each in answers} == {"stop"}
    values = [json.loads(each.text) for each in answers]
    assert all(list(one) == list(fields) and len(one["name"]) <= 4 and 1 <= one["age"] <= 99 for one in values[::3])
    assert all(isinstance(one, dict) for one in values[1::3]) and all(1 <= one <= 99 for one in values[2::3])


def test_a_prepared_schema_serves_many_and_a_matcher_that_fails_harms_no_other(engine):
    prepared = engine.prepare(Request(PROMPT, schema={"const": "yes"}))
    assert [each.text for each in engine.generate([prepared] * 2)] == ['"yes"'] * 2
    add = Grammar.add
    with mock.patch.object(Grammar, "add", lambda self, token: add(self, token + 1)):
        failed, other = engine.try_generate([prepared, Request(PROMPT, max_tokens=12)])
    assert "schema could not be followed" in str(failed) and other.tokens == alone(compiled(), PROMPT)


def test_only_a_schema_needs_the_extra(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert answer(engine).tokens
    with pytest.raises(InputError, match=r"attnrewrite\[serve\]"):
        answer(engine, schema={})


# Ids that the model cannot read.


@pytest.mark.parametrize("options", [{"prompt": [259]}, {"prompt": [5, -1]}, {"logit_bias": {259: 1}}])
def test_an_id_outside_the_model_is_refused(engine, options):
    with pytest.raises(InputError, match="from 0 to 258"):
        engine.prepare(Request(**{"prompt": [5]} | options))


def test_logits_wider_than_the_embedding_and_the_tokenizer():
    wide = tiny_model("llama", vocab_size=270, num_hidden_layers=1, tie_word_embeddings=False)
    wide.lm_head = torch.nn.Linear(wide.lm_head.in_features, 300, bias=False)
    with Engine(attnrewrite.compile(wide.eval()), TOKENIZER, "1MiB") as engine:
        unspelled = answer(engine, logit_bias={265: 50, 280: 100})
        assert (unspelled.tokens, unspelled.text) == ([265] * 12, "")
        assert answer(engine, logit_bias={265: 50, 280: 100}, schema={"const": 1}).text == "1"


def test_a_token_that_has_no_position_is_never_fed():
    fast = attnrewrite.compile(tiny_model("roberta", num_hidden_layers=1))
    with Engine(fast, TOKENIZER, "1MiB") as engine:
        assert answer(engine, logit_bias={0: 100}).tokens == alone(fast, PROMPT, suppress_tokens=[0])
        with pytest.raises(InputError, match="token 0"):
            engine.prepare(Request([5, 0]))


# Every way out.


def test_nan_fails_one_request_and_a_changed_model_is_noticed():
    own = copy.deepcopy(shared_model("llama", vocab_size=259, num_hidden_layers=1, tie_word_embeddings=False))
    with Engine(attnrewrite.compile(own), TOKENIZER, "1MiB") as engine:
        expected = alone(own, PROMPT, 3)
        own.model.embed_tokens.weight[1] = torch.nan
        kinds = [{}, {"temperature": 1}, {"prompt_logprobs": True, "max_tokens": 0}]
        requests = [*(Request([1, 5], **kind) for kind in kinds), Request(PROMPT, max_tokens=3)]
        *failed, other = engine.try_generate(requests)
        assert all("NaN" in str(error) for error in failed) and other.tokens == expected
        own.train()
        with pytest.raises(InputError, match="training mode"):
            answer(engine)
        own.eval()
        assert answer(engine, max_tokens=3).tokens == expected


def test_the_passes_hear_of_a_pause_before_the_last_answer_is_given(engine):
    with mock.patch.object(Batcher, "after_call") as after_call:
        answer(engine)
        assert after_call.call_count == 1


def test_a_dropped_or_interrupted_iterator_cancels_its_requests(engine):
    short = Request(PROMPT, max_tokens=1)
    next(engine.stream(LONG))
    next(engine.generate([short, LONG, LONG]))
    assert_nothing_is_left(engine)

    def interrupted():
        yield LONG
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(engine.generate(interrupted()))
    with pytest.raises(InputError) as kept:
        next(engine.generate([Request([1000]), LONG]))
    assert_nothing_is_left(engine)
    assert "token id" in str(kept.value)


def test_generate_reads_requests_only_as_there_is_room():
    read = count()
    with engine_of(most_running=2, most_waiting=0) as engine:
        endless = (Request([5 + number % 200], max_tokens=1) for number in read)
        assert len(list(islice(engine.generate(endless), 20))) == 20 and next(read) <= 24


def test_a_full_queue_takes_all_or_none_and_cancelling_makes_room():
    with engine_of(most_running=1, most_waiting=2) as engine:
        long, heard = engine.prepare(LONG), SimpleQueue()
        tickets = engine.submit([long] * 2, lambda index, _: heard.put(index))
        with pytest.raises(QueueFull, match="2 of at most 3"):
            engine.submit([long] * 2, print)
        assert heard.get(timeout=PATIENCE) == 0 and engine.stats()[:2] == (1, 1)
        for ticket in tickets * 2:
            ticket.cancel()
        assert_nothing_is_left(engine)
        assert len(engine.submit([long] * 3, lambda *_: None)) == 3


def test_a_listener_that_raises_loses_its_request_and_no_other(engine, caplog):
    listener = mock.Mock(side_effect=SystemExit)
    engine.submit([engine.prepare(LONG)], listener)
    assert answer(engine).tokens == alone(compiled(), PROMPT)
    assert_nothing_is_left(engine)
    assert listener.call_count == 1 and "a listener failed" in caplog.text


def test_a_step_that_fails_takes_only_its_requests(engine):
    with mock.patch("attnrewrite.runtime.runner.Runner.step", side_effect=MemoryError("no room")):
        assert "no room" in str(*engine.try_generate([LONG]))
    assert_nothing_is_left(engine)


@pytest.mark.parametrize("cause", ["closed", "broken"])
def test_everyone_hears_when_the_engine_ends(engine, monkeypatch, cause):
    heard = SimpleQueue()
    engine.submit([engine.prepare(LONG)] * 2, lambda _, item: isinstance(item, Exception) and heard.put(item))
    if cause == "closed":
        engine.close()
    else:
        monkeypatch.setattr(Batcher, "step", mock.Mock(side_effect=KeyError(cause)))
    assert all(cause in str(heard.get(timeout=PATIENCE)) for _ in range(2)) and not engine.alive
    for later in (lambda: answer(engine), engine.warm_up):
        with pytest.raises(Error, match=cause):
            later()


def test_an_engine_that_is_forgotten_ends_its_thread():
    before = set(threading.enumerate())
    engine = engine_of(most_running=2)
    [thread] = set(threading.enumerate()) - before
    engine.warm_up()
    stream = engine.stream(Request(PROMPT, max_tokens=12))
    del engine
    assert [token for piece in stream for token in piece.tokens] == alone(compiled(), PROMPT)
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_engine_ends_the_idle_openmp_threads_of_its_maker():
    fast, usual = compiled(), torch.get_num_threads()

    def make_engine():
        torch.set_num_threads(2)
        before = set(os.listdir("/proc/self/task"))
        torch.ones(2**20).sum()
        team = set(os.listdir("/proc/self/task")) - before
        with Engine(fast, TOKENIZER, "2MiB"):
            deadline = time.monotonic() + PATIENCE
            while (left := team & set(os.listdir("/proc/self/task"))) and time.monotonic() < deadline:
                time.sleep(0.01)
        torch.set_num_threads(usual)
        return team, left

    with ThreadPoolExecutor(1) as maker:
        team, left = maker.submit(make_engine).result()
    assert team and not left


@pytest.mark.parametrize("write", ["data", "one row", "fused optimizer"])
def test_prefixes_of_earlier_weights_are_not_reused(write):
    changing, prompt = tiny_model("llama", vocab_size=259), PROMPTS[-1]
    with Engine(attnrewrite.compile(changing), TOKENIZER, "2MiB") as engine:
        request = Request(prompt, max_tokens=8, ignore_eos=True)
        assert [next(engine.generate([request])).cached_tokens for _ in range(2)] == [0, 128]
        if write == "one row":
            changing.model.embed_tokens.weight.data[prompt[3]] *= -1
        for weight in changing.parameters() if write != "one row" else ():
            weight.grad = torch.ones_like(weight)
            weight.data.neg_() if write == "data" else torch.optim.AdamW([weight], 0.05, fused=True).step()
        answer = next(engine.generate([request]))
    assert answer.cached_tokens == 0 and list(answer.tokens) == alone(changing, prompt, 8, eos_token_id=None)


def test_stats_count_the_values_that_fp8_clips(tmp_path):
    changing = tiny_model("llama", vocab_size=259)
    attnrewrite.calibrate(changing, torch.tensor([PROMPT]), tmp_path / "scales.json")
    changing.model.layers[0].self_attn.v_proj.weight.mul_(8)
    fast = attnrewrite.compile(changing, {"fp8": {"kv": True, "scales": str(tmp_path / "scales.json")}})
    with Engine(fast, TOKENIZER, "2MiB") as engine:
        list(engine.generate([Request(PROMPT, max_tokens=2)]))
        assert engine.stats().clipped == fast.report.clipped > 0


def test_a_request_that_overflows_spoils_no_shared_prefix():
    """Every weight is finite. One token's value passes float16, in the same chunk as the prefix."""
    model = tiny_model("llama", vocab_size=259, num_hidden_layers=2)
    table, odd = model.model.embed_tokens.weight.data, 258
    table[:, 0], table[odd] = 0, 0
    table[odd, 0], model.model.layers[0].self_attn.v_proj.weight.data[0, 0] = 1, 2e4
    prefix = [6 + index * 7 % 80 for index in range(128)]
    with Engine(attnrewrite.compile(model.half()), TOKENIZER, "4MiB") as engine:
        (expected,) = engine.generate([Request([*prefix, 8], max_tokens=2, cache_salt="apart")])
        assert "NaN" in str(next(engine.try_generate([Request([*prefix, odd, 9], max_tokens=2)])))
        first, second = (next(engine.generate([Request([*prefix, 8], max_tokens=2)])) for _ in range(2))
    assert first.tokens == second.tokens == expected.tokens and second.cached_tokens == 128
