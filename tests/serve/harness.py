"""A real server on loopback, in a thread of this process, and ways to steer the model behind it."""

import contextlib
import http.client
import json
import threading
import time
from functools import cache
from unittest import mock

import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

import attnrewrite
from attnrewrite.engine.batcher import Batcher
from attnrewrite.serve.served import Served
from attnrewrite.serve.server import Server
from tests.helpers import PATIENCE, byte_tokenizer, shared_model

NAME = "tiny/llama"
END = 2
PLANS = {
    "dense": {},
    "sinks": {"window": {"size": 60, "sinks": 4}},
    "spans": {"window": {"size": [[8, 8, "full", "full"], [24, 40, 8, 8]], "sinks": 2}},
}
TOKENIZER = byte_tokenizer()


def model(vocabulary=259):
    return shared_model("llama", vocab_size=vocabulary)


@cache
def compiled(plan, vocabulary=259):
    return attnrewrite.compile(model(vocabulary), PLANS[plan])


def user(text):
    return [{"role": "user", "content": text}]


def ids_of(prompt):
    if isinstance(prompt, str):
        return TOKENIZER(prompt).input_ids
    return TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def own_answer(generator, prompt, max_tokens):
    """The greedy text of a model, compiled or not, for this prompt alone."""
    ids = torch.tensor([ids_of(prompt)])
    tokens = generator.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False)
    return TOKENIZER.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Endpoint:
    """A client of a port on loopback. Answers are greedy unless a test says otherwise."""

    def __init__(self, port, key=None, name=NAME):
        self.port, self.name = port, name
        self.headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, talk="Hi", **fields):
        talk = user(talk) if isinstance(talk, str) else talk
        return self.client.chat.completions.create(model=self.name, messages=talk, **{"temperature": 0} | fields)

    def complete(self, prompt="Once", **fields):
        return self.client.completions.create(model=self.name, prompt=prompt, **{"temperature": 0} | fields)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, path, body=None, headers=None):
        """An open connection on which the request has been sent."""
        connection = self.connect()
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, self.headers | (headers or {}))
        return connection

    def fetch(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def health(self):
        try:
            return self.fetch("/health")[0]
        except ConnectionError:
            return None

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == f"attnrewrite_{name}"]
        assert samples or labels, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_empty(self):
        until(lambda: not any(map(self.metric, ("running", "waiting", "cache_used_bytes"))))


@contextlib.contextmanager
def serving(
    plan="dense", tokenizer=TOKENIZER, response_template=None, key=None, cache_bytes="4MiB", sites=(), **options
):
    fast = compiled(plan) if len(tokenizer) == 259 else compiled(plan, 320)
    with (
        attnrewrite.Engine(fast, tokenizer, cache_bytes, **options) as engine,
        Server("127.0.0.1", 0, key, *sites) as server,
    ):
        server.open(Served(NAME, engine, tokenizer.chat_template, response_template))
        endpoint = Endpoint(server.port, key)
        endpoint.engine, endpoint.server = engine, server
        with endpoint.client:
            yield endpoint


def around_steps(wrapper):
    """`wrapper(step)` takes the place of each step of every batcher."""
    step = Batcher.step
    return mock.patch.object(Batcher, "step", lambda *given: wrapper(lambda: step(*given)))


@contextlib.contextmanager
def held():
    """No step runs until the block ends."""
    released = threading.Event()
    with around_steps(lambda step: released.wait(PATIENCE) and step()):
        try:
            yield
        finally:
            released.set()


@contextlib.contextmanager
def saying(text, tokenizer=TOKENIZER):
    """The model prefers to answer with this text, and then to end. Yields the prompts that it is given."""
    script, lengths, prompts = [*tokenizer(text).input_ids, END], {}, []

    def steered(step):
        results = step()
        for scored in results:
            if scored.job not in lengths:
                lengths[scored.job] = len(scored.job.tokens)
                prompts.append(tokenizer.decode(scored.job.tokens))
            with torch.inference_mode():
                for said, logits in enumerate(scored.logits, scored.first + 1 - lengths[scored.job]):
                    if said >= 0:
                        logits[script[min(said, len(script) - 1)]] += 1000
        return results

    with around_steps(steered):
        yield prompts
