"""Bad input, limits and the API key."""

import contextlib
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnrewrite.serve import exchange
from attnrewrite.serve.bodies import ChatBody, CompletionBody
from attnrewrite.serve.response_body import ResponseBody
from attnrewrite.support import limits
from tests.helpers import byte_tokenizer
from tests.serve.harness import NAME, held, serving, until, user

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {CHAT: {"messages": user("Hi"), "max_tokens": 1}, TEXT: {"prompt": "Hi", "max_tokens": 1}}
GOOD[RESPONSES] = {"input": "Hi", "max_output_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD = {
    "empty body": (TEXT, b"", "not valid JSON"),
    "cut-off JSON": (TEXT, b'{"prompt": "a', "not valid JSON"),
    "no object": (TEXT, b"[1]", "must be a JSON object"),
    "NaN": (TEXT, b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
    "overflow": (TEXT, b'{"prompt": "a", "temperature": 1e999}', "temperature"),
    "nesting": (TEXT, b'{"prompt": ' + b"[" * 100_000, "recursion limit"),
    "surrogate": (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid JSON"),
    "Latin-1": (TEXT, b'{"prompt": "caf\xe9"}', "not valid JSON"),
    "long number": (TEXT, b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "number out of range"),
    "no prompt": (TEXT, {"prompt": None}, "prompt: Field required"),
    "empty prompt": (TEXT, {"prompt": ""}, "empty"),
    "no prompts": (TEXT, {"prompt": []}, "prompt"),
    "mixed prompt": (TEXT, {"prompt": [1, "a"]}, "prompt"),
    "unknown id": (TEXT, {"prompt": [3, 259]}, "259"),
    "huge id": (TEXT, {"prompt": [3, 10**30]}, "token"),
    "unknown bias": (TEXT, {"logit_bias": {"259": 1}}, "logit_bias"),
    "word in bias": (TEXT, {"logit_bias": {"cat": 1}}, "logit_bias"),
    "temperature": (TEXT, {"temperature": -1}, "temperature is -1"),
    "string for number": (TEXT, {"top_p": "0.5"}, "top_p"),
    "nothing asked": (TEXT, {"max_tokens": 0}, "max_tokens is 0"),
    "max_tokens": (TEXT, {"max_tokens": limits.MOST_SERVED_NEW_TOKENS + 1}, str(limits.MOST_SERVED_NEW_TOKENS)),
    "n": (TEXT, {"n": limits.MOST_CHOICES + 1}, str(limits.MOST_CHOICES)),
    "choices": (TEXT, {"prompt": ["a", "b"], "n": limits.MOST_CHOICES}, "choices"),
    "prompt tokens": (TEXT, {"prompt": "a" * 40_000, "n": 128}, "prompts times n"),
    "logprobs": (TEXT, {"n": 128, "max_tokens": 1000, "logprobs": 20}, "log probabilities"),
    "truncation": (TEXT, {"truncate_prompt_tokens": -1}, "truncate_prompt_tokens is not supported"),
    "other length": (TEXT, {"n_predict": 0}, "n_predict is not supported"),
    "other sampler": (TEXT, {"typical_p": 0.5}, "typical_p is not supported"),
    "other penalty": (CHAT, {"repeat_penalty": 1.1}, "repeat_penalty is not supported"),
    "moderation": (CHAT, {"moderation": {"model": "any"}}, "moderation is not supported"),
    "part of a token": (TEXT, {"max_tokens": 1.5}, "max_tokens"),
    "suffix": (TEXT, {"suffix": "end"}, "suffix is not supported"),
    "no messages": (CHAT, {"messages": []}, "messages"),
    "role": (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
    "no content": (CHAT, {"messages": [{"role": "user"}]}, "needs `content`"),
    "image": (CHAT, {"messages": user([{"type": "image_url"}])}, "reads only text"),
    "arguments": (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
        "function.arguments",
    ),
    "own template": (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "not a variable"),
    "effort": (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
    "alternatives": (CHAT, {"top_logprobs": 2}, "needs"),
    "no schema": (CHAT, {"response_format": {"type": "json_schema"}}, "needs"),
    "large schema": (
        CHAT,
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**17}}}},
        f"{limits.MOST_SCHEMA_BYTES:,}",
    ),
    "other choice": (CHAT, {"tools": [TOOL], "tool_choice": {"type": "custom"}}, "allowed_tools"),
    "no tools": (CHAT, {"tool_choice": "required"}, "no tools"),
    "tool twice": (CHAT, {"tools": [TOOL, TOOL]}, "same name"),
    "other tool": (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "not among the tools"),
}


@pytest.mark.parametrize(("route", "body", "cause"), BAD.values(), ids=BAD)
def test_bad_input_gets_a_400_with_its_cause(endless, route, body, cause):
    status, text = endless.fetch(route, GOOD[route] | body | {"stream": True} if isinstance(body, dict) else body)
    error = json.loads(text)["error"]
    assert (status, error["type"], set(error)) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert cause in error["message"]
    assert endless.fetch(route, GOOD[route])[0] == 200


VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 10**30, 0.5, 1e300, "", "a", "\0", "user", "required", "json_schema"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "function", "name", "self", "3"]), inner, max_size=3
        )
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(("route", "kind"), [(CHAT, ChatBody), (TEXT, CompletionBody), (RESPONSES, ResponseBody)])
def test_no_value_of_any_field_makes_the_server_fail(server, route, kind):
    @settings(max_examples=200)
    @given(st.sampled_from(sorted(kind.model_fields)), VALUES)
    def check(name, value):
        status, text = server.fetch(route, GOOD[route] | {"max_completion_tokens": 1, name: value})
        assert status in (200, 400, 404), text

    check()


def test_a_body_with_a_byte_order_mark(server):
    assert server.fetch(TEXT, json.dumps(GOOD[TEXT]).encode("utf-8-sig"))[0] == 200


def test_a_body_past_the_limit_is_refused_however_it_is_sent(server):
    declared_only = server.fetch(TEXT, b"", {"Content-Length": str(limits.MOST_BODY_BYTES + 1)})
    in_chunks = server.fetch(TEXT, iter([b" " * limits.MOST_BODY_BYTES, b"{}"]))
    assert declared_only == in_chunks and in_chunks[0] == 400 and "limit of 4 MiB" in in_chunks[1]


def test_a_body_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_STALLED_SECONDS", 0.05)
    assert server.fetch(TEXT, b"{", {"Content-Length": "9"})[0] == 408


def test_models_and_unknown_names(server):
    assert [card.id for card in server.client.models.list()] == [NAME] == [server.client.models.retrieve(NAME).id]
    with pytest.raises(openai.NotFoundError, match=f"the model here is '{NAME}'"):
        server.client.completions.create(model="gpt-4", prompt="Hi")
    assert [json.loads(server.fetch(path)[1])["error"]["message"] for path in ("/v2", TEXT)] == [
        "Not Found",
        "Method Not Allowed",
    ]


def test_a_model_without_a_chat_template_still_completes_text():
    with serving(tokenizer=byte_tokenizer(None)) as server:
        assert server.fetch(TEXT, GOOD[TEXT])[0] == 200
        with pytest.raises(openai.BadRequestError, match="Use /v1/completions"):
            server.chat()


@pytest.mark.parametrize("limit", ["queue", "open requests"])
def test_a_full_server_answers_429_and_recovers(limit, monkeypatch):
    if limit == "open requests":
        monkeypatch.setattr(exchange, "MOST_OPEN_REQUESTS", 1)
    with serving(most_running=1, most_waiting=4) as server:
        with held():
            first = server.send(TEXT, GOOD[TEXT] | {"n": 4 if limit == "queue" else 1})
            until(lambda: server.metric("running") + server.metric("waiting"))
            with pytest.raises(openai.RateLimitError):
                server.complete(n=2, stream=True)
        with contextlib.closing(first):
            assert first.getresponse().status == 200
        assert len(server.complete(n=2, max_tokens=1).choices) == 2


def test_the_key_guards_every_route_but_health():
    with serving(key="sesame") as server:
        routes = [(CHAT, GOOD[CHAT]), (TEXT, GOOD[TEXT]), ("/v1/models", None), ("/metrics", None)]
        others = [(path, None) for path in ("/", "/docs", "/openapi.json", "/health/", "/health/../metrics")]
        for header in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer sésame"):
            assert {server.fetch(*route, {"Authorization": header})[0] for route in routes + others} == {401}
            assert server.fetch("/health", None, {"Authorization": header})[0] == 200
        assert {server.fetch(*route)[0] for route in routes} == {200}
        assert server.chat(max_tokens=1).choices
