"""Real processes: a plain server and one under torchrun, behind the SMG router, and SIGTERM for each.

Starting them takes most of the time, so they are shared by one test that goes through their whole lives.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys

import pytest

import attnrewrite
from tests.helpers import ROOT
from tests.serve.harness import NAME, PATIENCE, PLANS, Endpoint, compiled, own_answer, until, user

KEY = "sesame"
TORCHRUN = (
    "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "NO_PROXY": "127.0.0.1"}


class Process:
    def __init__(self, log, *arguments):
        self.log, environment = log, os.environ | ENVIRONMENT | {"ATTNREWRITE_API_KEY": KEY}
        with log.open("w") as file:
            command = [sys.executable, "-m", *map(str, arguments)]
            self.child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)

    def output(self):
        """While it runs."""
        assert self.child.poll() is None, self.log.read_text()
        return self.log.read_text()

    def endpoint(self):
        found = until(lambda: re.search(r"Serving \S+ at http://127.0.0.1:(\d+)/v1", self.output()))
        return Endpoint(int(found[1]), KEY)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments):
        started.append(Process(tmp_path / f"{len(started)}.log", *arguments))
        return started[-1]

    yield start
    for process in reversed(started):
        process.child.terminate()  # torchrun passes this on to its ranks, and would not pass on a kill.
        try:
            process.child.wait(PATIENCE)
        finally:
            process.child.kill()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def start_router(start, replicas):
    """With the options of the recipe in docs/serving.md."""
    recipe = re.search(r"python -m (smg\.launch_router.*?)--host", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    port, metrics_port = free_ports(2)
    process = start(
        *recipe[1].replace("\\", "").replace('"$ATTNREWRITE_API_KEY"', KEY).split(),
        *("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
        *("--worker-urls", *(f"http://127.0.0.1:{replica.port}" for replica in replicas)),
    )
    router = Endpoint(port, KEY)

    def knows_all():
        process.output()
        workers = json.loads(router.fetch("/workers")[1])["workers"] if router.health() == 200 else []
        return sum(worker["is_healthy"] for worker in workers) == len(replicas)

    until(knows_all)
    return router


def text_of(stream):
    chunks = [chunk.choices[0] for chunk in stream]
    assert chunks[-1].finish_reason
    return "".join(chunk.delta.content or "" for chunk in chunks)


@contextlib.contextmanager
def terminated(process, replica):
    """Sends SIGTERM in the middle of a request, which is computed only once the server has stopped listening."""
    body = json.dumps({"prompt": "Once", "max_tokens": 16, "temperature": 0}).encode()
    headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
    with contextlib.closing(replica.send("/v1/completions", b"", headers)) as connection:
        assert connection.sock.recv(1, socket.MSG_PEEK)  # The server has asked for the body.
        process.child.terminate()
        until(lambda: replica.health() is None)
        yield
        connection.send(body)
        answer = json.load(connection.getresponse())
    assert answer["choices"][0]["text"] == own_answer(compiled("sinks"), "Once", 16)
    process.child.wait(PATIENCE)


def test_two_replicas_behind_the_router_until_sigterm_ends_each(start, model_folder, tmp_path, capture_each_model_once):
    pytest.importorskip("smg")
    processes = []
    for ranks, launcher in [(1, []), (2, [*TORCHRUN.split(), "-m"])]:
        attnrewrite.Plan(**PLANS["sinks"], parallel={"tensor": ranks}).save(plan := tmp_path / f"plan{ranks}.json")
        options = ["--plan", plan, "--port", 0, "--cache-bytes", "4MiB", "--served-name", NAME, "--no-fuse"]
        processes.append(start(*launcher, "attnrewrite", "serve", model_folder, *options))
    talks = [user(f"{letter * 7} " * 20) for letter in "abcdefgh"]
    expected = [own_answer(compiled("sinks"), talk, 16) for talk in talks]
    alone, parallel = replicas = [process.endpoint() for process in processes]
    assert Endpoint(alone.port).fetch("/v1/models")[0] == 401
    router = start_router(start, replicas)

    def answers():
        return list(map(text_of, [router.chat(talk, max_tokens=16, stream=True) for talk in talks]))

    # Both replicas answer as the library does, and a second turn finds the one that holds its first.
    assert answers() == expected
    assert all(replica.metric("output_tokens_total") for replica in replicas)
    for talk, answer in zip(talks, expected, strict=True):
        longer = [*talk, {"role": "assistant", "content": answer}, *user("And?")]
        assert router.chat(longer, max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 128

    # One stops in the middle of a stream, which ends well. New requests go to the other.
    stream = alone.chat(stream=True, max_tokens=300, extra_body={"ignore_eos": True})
    with terminated(processes[0], alone):
        assert answers() == expected
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert processes[0].child.returncode == 0, processes[0].log.read_text()
    assert answers() == expected

    # torchrun signals both ranks, and the second must go on working for the first.
    with terminated(processes[1], parallel):
        pass
    assert "error:" not in processes[1].log.read_text()
