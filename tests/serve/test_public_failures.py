"""Ten ways in which other servers have failed in public. Each test's docstring says where."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest

from tests.serve.harness import (
    PATIENCE,
    PLANS,
    compiled,
    held,
    model,
    own_answer,
    saying,
    serving,
    until,
    user,
)

pytestmark = pytest.mark.usefixtures("capture_each_model_once")

TEXT = "/v1/completions"
LONG = {"prompt": "Tell me everything", "max_tokens": 30_000, "ignore_eos": True}


def test_aborted_streams_do_not_leak():
    """InternLM/lmdeploy#1788."""
    with serving("spans", cache_bytes="256KiB") as server:
        for turn in range(20):
            bodies = ({"prompt": f"{turn} {index} " * 3 * index, "max_tokens": 300} for index in range(1, 11))
            with held():  # Or the first answers could end while the last requests are still on their way.
                connections = [server.send(TEXT, LONG | body | {"stream": True}) for body in bodies]
                responses = [connection.getresponse() for connection in connections]
            assert responses[0].readline().startswith(b"data: ")
            for closable in (*responses, *connections):
                closable.close()
        server.wait_until_empty()
        assert server.metric("requests_total", status="499") > 150
        assert server.complete(max_tokens=8).choices[0].text == own_answer(compiled("spans"), "Once", 8)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_a_disconnect_is_noticed_through_middleware(stream):
    """sgl-project/sglang#20623."""
    with serving("sinks", key="sesame", most_running=1) as server:
        running = server.send(TEXT, LONG | {"stream": stream})
        until(lambda: server.metric("output_tokens_total"))
        queued = server.send(TEXT, LONG | {"stream": stream})
        until(lambda: server.metric("waiting") == 1)
        queued.close()
        until(lambda: server.metric("waiting") == 0)
        assert server.metric("running") == server.metric("time_to_first_token_seconds_count") == 1
        running.close()
        server.wait_until_empty()
        assert server.metric("requests_total", status="499") == 2


def test_a_request_larger_than_the_pool_does_not_block_the_queue():
    """vllm-project/vllm#39734. This pool holds 256 tokens, and the model's context is 512."""
    with serving(cache_bytes="128KiB") as server:
        for prompt, max_tokens in [("a" * 300, 1), ("a", 300)]:
            with pytest.raises(openai.BadRequestError, match="holds a request of 256 tokens") as refusal:
                server.complete(prompt, max_tokens=max_tokens, stream=True)
            assert refusal.value.code == "context_length_exceeded"
        assert server.complete("a" * 200, max_tokens=8).choices[0].text == own_answer(model(), "a" * 200, 8)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "strng"},
        {"$ref": "#/nowhere"},
        {"type": "string", "pattern": "("},
        {"type": "array", "uniqueItems": True},
    ],
    ids=["type", "reference", "pattern", "not enforced"],
)
def test_an_invalid_schema_fails_only_its_own_request(server, schema):
    """vllm-project/vllm#17248."""
    with held():
        neighbour = server.complete(max_tokens=8, stream=True)
        with pytest.raises(openai.BadRequestError, match="schema"):
            server.chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    assert "".join(chunk.choices[0].text for chunk in neighbour) == own_answer(model(), "Once", 8)


@pytest.mark.parametrize("tiny", [1e-4, 1e-45, 5e-324])
def test_a_tiny_temperature_or_top_p_is_greedy(server, tiny):
    """vllm-project/vllm#1623."""
    for fields in ({"temperature": tiny}, {"temperature": 1, "top_p": tiny}):
        assert server.complete(max_tokens=8, seed=0, **fields).choices[0].text == own_answer(model(), "Once", 8)


def test_a_seed_holds_beside_a_neighbour_without_one(endless):
    """vllm-project/vllm#51226."""
    alone = endless.complete(temperature=1, seed=5, max_tokens=24).choices[0].text
    with contextlib.closing(endless.send(TEXT, LONG | {"temperature": 1})):
        until(lambda: endless.metric("running"))
        assert endless.complete(temperature=1, seed=5, max_tokens=24).choices[0].text == alone
    endless.wait_until_empty()


@pytest.mark.parametrize(("said", "shown"), [("a ST b STOP c", "a ST b "), ("ends in STO", "ends in STO")])
def test_a_stop_string_split_over_chunks_is_held_back(server, said, shown):
    """huggingface/text-generation-inference#1254. Each letter is a token."""
    with saying(said):
        chunks = [chunk.choices[0] for chunk in server.chat(stop="STOP", stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == shown and chunks[-1].finish_reason == "stop"


@pytest.mark.parametrize("plan", PLANS)
def test_old_bytes_in_the_pool_are_never_read(plan):
    """vllm-project/vllm#35219."""
    prompts = ["a", "Some more " * 7, "And more still " * 9]
    expected = [own_answer(compiled(plan), prompt, 8) for prompt in prompts]
    with serving(plan) as server:
        stores = server.engine._batcher._executor.pool.tensors
        for store in stores:
            store.fill_(math.nan)
        assert [choice.text for choice in server.complete(prompts, max_tokens=8).choices] == expected
        assert all(store.isnan().any() and not store.isnan().all() for store in stores)


@pytest.mark.parametrize("plan", PLANS)
def test_a_second_turn_does_not_read_the_first_again(served_under, plan):
    """ggml-org/llama.cpp#21831."""
    server, talk = served_under(plan), user("Remember all of these words. " * 9)
    first = server.chat(talk, max_tokens=8)
    talk += [{"role": "assistant", "content": first.choices[0].message.content}, *user("And now?")]
    second = server.chat(talk, max_tokens=8)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 64 > 128
    assert second.choices[0].message.content == own_answer(compiled(plan), talk, 8)


def test_tokenising_does_not_freeze_health_or_other_streams(endless):
    """vllm-project/vllm#24910, and vllm-project/vllm#40949 for a tokenizer that threads share."""
    begun, done, prepare = threading.Event(), threading.Event(), endless.engine.prepare

    def slowly(request):
        begun.set()
        done.wait(2 * PATIENCE)
        return prepare(request)

    with ThreadPoolExecutor(8) as clients:
        with held():
            stream = endless.complete(max_tokens=8, stream=True)
            with mock.patch.object(endless.engine, "prepare", slowly):
                answers = clients.map(lambda count: endless.complete("a b " * count, max_tokens=1), range(1, 9))
                assert begun.wait(PATIENCE)
        try:
            assert endless.health() == 200
            assert list(stream)[-1].choices[0].finish_reason
        finally:
            done.set()
        assert [answer.usage.prompt_tokens for answer in answers] == [4 * count for count in range(1, 9)]
