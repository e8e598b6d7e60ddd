"""The server's answers, through the official client, against the library's and the unmodified model's."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import own_logits
from tests.serve.harness import (
    END,
    NAME,
    PLANS,
    TOKENIZER,
    compiled,
    held,
    ids_of,
    model,
    own_answer,
    saying,
    until,
    user,
)

STORY = "It was the best of times, it was the worst of times, it was the age of wisdom. " * 3


@pytest.mark.parametrize("plan", PLANS)
def test_eight_concurrent_answers_equal_the_librarys_own(served_under, plan, capture_each_model_once):
    server, talks = served_under(plan), [user(STORY[start : start + 3 + 27 * start]) for start in range(8)]
    expected = [own_answer(compiled(plan), talk, 24) for talk in talks]

    def ask(index):
        if index % 2:
            return server.chat(talks[index], max_tokens=24).choices[0].message.content
        return "".join(x.choices[0].delta.content or "" for x in server.chat(talks[index], max_tokens=24, stream=True))

    with ThreadPoolExecutor(8) as clients:
        with held():
            answers = clients.map(ask, range(8))
            until(lambda: server.metric("running") + server.metric("waiting") == 8)
        assert list(answers) == expected
    assert len(set(expected)) == 8


def test_a_chat_may_be_longer_than_the_context_under_a_window(endless):
    talk = [*user(STORY), {"role": "assistant", "content": STORY}, *user(STORY * 2)]
    answer = endless.chat(talk, max_tokens=12)
    assert answer.usage.prompt_tokens == len(ids_of(talk)) > 1.5 * model().config.max_position_embeddings
    assert answer.choices[0].message.content == own_answer(compiled("sinks"), talk, 12)


def test_lm_eval_scores_as_the_library_does(server, model_folder, monkeypatch):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    url = f"http://127.0.0.1:{server.port}/v1/completions"
    options = {"tokenizer": str(model_folder), "tokenizer_backend": "huggingface", "batch_size": 3, "max_retries": 1}
    remote = get_model("local-completions")(base_url=url, model=NAME, **options)
    local = get_model("hf")(compiled("dense"), tokenizer=TOKENIZER, backend="causal", batch_size=3)
    likeliest = ((text, own_answer(model(), text, 1)) for text in (f"{number} is" for number in range(50)))
    greedy = next(pair for pair in likeliest if pair[1].isascii() and pair[1].strip())
    pairs = [("The capital of Peru is", " Lima"), (STORY[:150], " é and more"), ("1 + 1", " = 2"), greedy]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    (got, got_greedy), (expected, expected_greedy) = (
        zip(*x.loglikelihood(requests), strict=True) for x in (remote, local)
    )
    assert got == pytest.approx(expected, abs=1e-4)
    assert got_greedy == expected_greedy == (False, False, False, True)


def test_every_form_of_prompt(server):
    texts = ["Once upon", "Twice"]
    expected = [own_answer(model(), text, 6) for text in texts]
    for prompt, count in [(texts[0], 1), (ids_of(texts[0]), 1), (texts, 2), (list(map(ids_of, texts)), 2)]:
        answer = server.complete(prompt, max_tokens=6, n=2)
        assert [(x.index, x.text) for x in answer.choices] == [(i, expected[i // 2]) for i in range(2 * count)]
        assert answer.usage.prompt_tokens == len("".join(texts[:count]))
        assert answer.usage.completion_tokens == 12 * count == answer.usage.total_tokens - answer.usage.prompt_tokens


def test_every_form_of_message(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    talk = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    with saying("Yes") as prompts:
        answer = server.chat(talk, max_tokens=None, stop=None, tools=None, extra_body={"added_by_a_router": 1})
    assert prompts == ["<start>system\nBe brief<end>\n<start>user\na\nb<end>\n<start>assistant\n"]
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Yes", "stop")


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_a_stream_is_the_plain_answer_in_chunks(server, route):
    is_chat = route.startswith("chat")
    body = {"messages": user("Hi"), "logprobs": True} if is_chat else {"prompt": "Hi", "logprobs": 0, "echo": True}
    body |= {"n": 2, "seed": 1, "temperature": 1, "max_completion_tokens": 9}
    plain = json.loads(server.fetch(f"/v1/{route}", body)[1])
    stream = server.fetch(f"/v1/{route}", body | {"stream": True, "stream_options": {"include_usage": True}})[1]
    *events, done, rest = stream.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert last["choices"] == [] and last["usage"] == plain["usage"]
    heads = {(x["id"], x["created"], x["model"], x["object"]) for x in (*chunks, last)}
    assert [head[2:] for head in heads] == [(NAME, "chat.completion.chunk" if is_chat else "text_completion")]
    for whole in plain["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == whole["index"]]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [whole["finish_reason"]]
        if is_chat:
            assert [part["delta"].get("role") for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
            assert "".join(part["delta"].get("content", "") for part in parts) == whole["message"]["content"]
        else:
            assert "".join(part["text"] for part in parts) == whole["text"]
        key = "content" if is_chat else "tokens"
        assert sum(len(part["logprobs"][key]) for part in parts) == len(whole["logprobs"][key])
    assert "usage" not in server.fetch(f"/v1/{route}", body | {"stream": True})[1]


def test_choices_differ_and_a_seed_repeats_them(server):
    def texts(seed):
        return [choice.text for choice in server.complete(n=3, seed=seed, temperature=1, max_tokens=12).choices]

    assert texts(7) == texts(7)
    assert len({*texts(7), *texts(8), *texts(-7), *texts(None), *texts(None)}) == 15


@pytest.mark.parametrize("sampler", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}], ids=str)
def test_a_narrow_sampler_is_greedy(server, sampler):
    def text(**fields):
        return server.complete(temperature=5, seed=0, max_tokens=8, extra_body=fields).choices[0].text

    assert text(**sampler) == own_answer(model(), "Once", 8) != text(top_k=-1)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_breaks_up_repeats(server, penalty):
    def repeats(**fields):
        answer = server.complete(max_tokens=100, logprobs=0, extra_body={"ignore_eos": True, **fields})
        return 100 - len(set(answer.choices[0].logprobs.tokens))

    assert repeats(**{penalty: 2}) < repeats()


def test_logit_bias_and_ignore_eos(server):
    assert server.complete(max_tokens=3, logit_bias={str(ids_of("x")[0]): 100}).choices[0].text == "xxx"
    for ignore, reason, count in [(False, "stop", 1), (True, "length", 5)]:
        answer = server.complete(max_tokens=5, logit_bias={str(END): 100}, extra_body={"ignore_eos": ignore})
        assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == (reason, count)


def test_chat_logprobs_are_the_models(server):
    with saying("é!"):
        entries = server.chat(logprobs=True, max_tokens=3).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["bytes:\\xc3", "bytes:\\xa9", "!"]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é!"
    (entry,) = server.chat(logprobs=True, top_logprobs=3, max_tokens=1).choices[0].logprobs.content
    expected = own_logits(model(), torch.tensor([ids_of(user("Hi"))]))[0, -1].log_softmax(-1).topk(3).values.tolist()
    assert [entry.logprob, *(top.logprob for top in entry.top_logprobs)] == pytest.approx(
        expected[:1] + expected, abs=1e-4
    )


def test_echo_scores_a_prompt_without_answering(server):
    text, ids = "Café au", torch.tensor([ids_of("Café au")])
    (choice,) = (answer := server.complete(text, echo=True, logprobs=2, max_tokens=0)).choices
    expected, scores = own_logits(model(), ids)[0, :-1].log_softmax(-1), choice.logprobs
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == (text, "length", 0)
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected.gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=1e-4)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert scores.text_offset == [0, 1, 2, 3, 3, 4, 5, 6]
    assert server.complete([END, *ids[0].tolist()], echo=True, max_tokens=0).choices[0].text == f"<end>{text}"


def test_response_formats(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "XL"]}}}
    schema |= {"required": ["ok", "size"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "shirt", "schema": schema}}
    for choice in server.chat(response_format=wanted, n=4, temperature=2, seed=0).choices:
        shirt = json.loads(choice.message.content)
        assert isinstance(shirt.pop("ok"), bool) and shirt in ({"size": "S"}, {"size": "XL"})
    with saying('x"a": 1}'):
        content = server.chat(response_format={"type": "json_object"}, max_tokens=8).choices[0].message.content
    assert content.startswith('{"a":')


def test_a_prefix_is_shared_only_under_one_salt(server):
    def cached(salt):
        answer = server.complete(STORY, max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("ann"), cached("bob")] == [0, 0]
    assert len(STORY) - 64 <= cached("ann") < len(STORY)
