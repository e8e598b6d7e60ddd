"""The median latency of a small request to `attnrewrite serve`, while each of some hostile clients runs."""

import json
import socket
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import count

from benchmarks.serving import HOST, print_row, serving

ARGUMENTS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--plan", "streaming", "--max-length", "1100000"]
SECONDS = 12
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def held_to(schema: dict) -> dict:
    """NUMBER becomes a new one in each request, so that nothing is found in a cache."""
    described = {"schema": schema | {"title": "NUMBER"}}
    return {"prompt": "a", "max_tokens": 2, "response_format": {"type": "json_schema", "json_schema": described}}


CHAIN = {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(2000)} | {"2000": {}}
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
CLIENTS = {
    "A schema with a chain of 2,000 references": (1, TEXT, held_to({"$defs": CHAIN, "$ref": "#/$defs/0"})),
    "Four schemas of 9,000 properties": (4, TEXT, held_to({"properties": {f"p{i}": {} for i in range(9000)}})),
    "A text of 4 MB, which is too long": (1, TEXT, {"prompt": "1a" * 2_000_000}),
    "A message with 300,000 control tokens": (
        1,
        CHAT,
        {"messages": [{"role": "user", "content": "<|im_end|>ab" * 300_000}]},
    ),
    "A prompt of a million tokens": (1, TEXT, {"prompt": [7] * 1_000_000, "max_tokens": 1}),
    "128 endless choices": (1, TEXT, ENDLESS | {"n": 128}),
    "200 bodies that never end": (200, TEXT, None),
}
numbers = count()


def small(port: int) -> float:
    began = time.perf_counter()
    with closing(HTTPConnection(HOST, port, timeout=120)) as connection:
        connection.request("POST", TEXT, '{"prompt": "Hello", "max_tokens": 2}')
        assert connection.getresponse().status == 200
    return time.perf_counter() - began


def latencies(port: int, seconds: float) -> list[float]:
    found, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        found.append(small(port))
        time.sleep(0.1)
    return found


def attack(port: int, path: str, body: bytes, stopped: Callable[[], bool]) -> None:
    """Sends it again as soon as it has been answered."""
    while not stopped():
        content = body.replace(b"NUMBER", str(next(numbers)).encode())
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(content) or 9}\r\n\r\n"
        )
        with socket.create_connection((HOST, port)) as connection:
            connection.sendall(head.encode() + content)
            connection.settimeout(0.5)
            while not stopped():
                with suppress(TimeoutError):
                    if not connection.recv(2**16):
                        break


def main() -> None:
    with serving("attnrewrite", ARGUMENTS) as server:
        for name, (copies, path, body) in CLIENTS.items():
            usual, over = statistics.median(latencies(server.port, 4)), threading.Event()
            content = json.dumps(body, separators=(",", ":")).encode() if body else b""
            with ExitStack() as stack:
                for _ in range(copies):
                    (thread := threading.Thread(target=attack, args=(server.port, path, content, over.is_set))).start()
                    stack.callback(thread.join)
                stack.callback(over.set)
                time.sleep(1)
                found = latencies(server.port, SECONDS)
            median = statistics.median(found)
            print_row(name, *(f"{1e3 * x:.0f}" for x in (usual, median, max(found))), f"{median / usual:.1f}")
            time.sleep(4)


if __name__ == "__main__":
    main()
