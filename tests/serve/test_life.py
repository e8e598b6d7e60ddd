"""Starting, failing, slow clients and metrics."""

import contextlib
import socket
from unittest import mock

import openai
import pytest

from attnrewrite.runtime.runner import Runner
from attnrewrite.serve import exchange
from attnrewrite.serve.served import Served
from attnrewrite.serve.server import Server
from tests.serve.harness import NAME, Endpoint, held, serving, until

FOR_EVER = {"max_tokens": 30_000, "extra_body": {"ignore_eos": True}}


def test_health_answers_200_only_between_warmth_and_death(server):
    with Server("127.0.0.1", 0) as cold:
        client = Endpoint(cold.port)
        assert client.health() == client.fetch("/v1/completions", {"prompt": "Hi"})[0] == 503
        cold.open(Served(NAME, server.engine, None))
        assert client.health() == 200
    with serving() as doomed:
        doomed.engine.close()
        assert doomed.health() == doomed.fetch("/v1/completions", {"prompt": "Hi"})[0] == 503


def test_a_failure_in_mid_stream_is_an_error_event(endless):
    stream = endless.chat(stream=True, **FOR_EVER)
    next(stream)
    with mock.patch.object(Runner, "step", side_effect=RuntimeError("the card is on fire")):
        with pytest.raises(openai.APIError, match="on fire"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="on fire"):
            endless.chat()
    assert endless.chat(max_tokens=2).usage.completion_tokens == 2
    endless.wait_until_empty()


def test_a_client_that_stops_reading_is_cut_off(endless, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_UNREAD_TOKENS", 64)
    before = endless.metric("output_tokens_total")
    with contextlib.closing(endless.connect()) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", endless.port))
        body = '{"prompt": "Hi", "stream": true, "ignore_eos": true, "n": 4, "max_tokens": 5000, "logprobs": 100}'
        connection.request("POST", "/v1/completions", body)
        until(lambda: endless.metric("output_tokens_total") > before)
        endless.wait_until_empty()
        assert endless.metric("output_tokens_total") - before < 4 * 5000
        assert b"tokens behind the stream" in connection.getresponse().read()[-300:]


def test_metrics_count_what_happened():
    with serving() as server:
        for _ in range(2):
            server.complete("a" * 100, max_tokens=5, extra_body={"ignore_eos": True})
        server.fetch("/v1/chat/completions", b"{")
        expected = {
            "prompt_tokens_total": 200,
            "cached_tokens_total": 64,
            "output_tokens_total": 10,
            "time_to_first_token_seconds_count": 2,
            "time_between_tokens_seconds_count": 8,
            "preemptions_total": 0,
        }
        assert {name: server.metric(name) for name in expected} == expected
        until(lambda: server.metric("requests_total", route="/v1/completions", status="200") == 2)
        assert server.metric("requests_total", route="/v1/chat/completions", status="400") == 1
        server.wait_until_empty()
        assert 0 < server.metric("cache_reusable_bytes") < server.metric("cache_bytes") <= 4 * 2**20
        with held(), server.complete(stream=True):
            until(lambda: server.metric("running") + server.metric("waiting") == 1)
