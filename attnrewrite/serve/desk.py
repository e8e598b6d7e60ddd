"""What the requests to one model share: the threads that prepare them, the memory that they may hold, and metrics."""

import asyncio
import os
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from attnrewrite.engine.engine import Engine
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served
from attnrewrite.support.limits import MOST_BODY_BYTES, MOST_HELD_BYTES, MOST_IMAGE_BODY_BYTES

T = TypeVar("T")

_SIZES = (2**15, 2**19)
"""The largest small body, and the largest of middle size."""
_SWITCH_SECONDS = 2e-4
_SMALL_BYTES = 2**18
"""A request may always hold this much, so that large ones cannot shut it out."""

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_GAUGES = {
    "running": ("running", "Choices that are being computed."),
    "waiting": ("waiting", "Choices in the queue."),
    "bytes_used": ("cache_used_bytes", "The part of the pool that running choices hold."),
    "bytes_cached": ("cache_reusable_bytes", "The part of the pool that holds prefixes for later requests."),
    "bytes_total": ("cache_bytes", "The size of the pool."),
}


class Desk:
    """Only the event loop uses it."""

    def __init__(self, served: Served) -> None:
        self.served, self.metrics = served, Metrics(served.engine)
        self.most_body_bytes = MOST_IMAGE_BODY_BYTES if served.engine.takes_images else MOST_BODY_BYTES
        self.open_requests = 0
        self._held: dict[object, int] = {}
        self._workers: dict[tuple[int, str], ThreadPoolExecutor] = {}

    def hold(self, owner: object, size: int) -> None:
        """`size` is all that the owner holds from now on."""
        self._held.pop(owner, None)
        if size > _SMALL_BYTES:
            if self._held and sum(self._held.values()) + size > MOST_HELD_BYTES:
                message = f"large requests hold the limit of {MOST_HELD_BYTES // 2**20} MiB already. Try again later."
                raise Refusal(message, status=429, code="queue_full")
            self._held[owner] = size

    async def work(self, size: int, slow_work: str, function: Callable[..., T], *arguments: Any) -> T:
        """Runs it in a thread. A request waits only for others of about its size that need the same slow work."""
        kind = bisect_left(_SIZES, size), slow_work
        if kind not in self._workers:
            count = 1 if kind[0] or slow_work == "images" else 4
            # The vision tower's threads would inherit a low priority, and then hold up each other.
            begin = _step_back if kind[0] and slow_work != "images" else None
            self._workers[kind] = ThreadPoolExecutor(count, "attnrewrite-prepare", begin)
        job = self._workers[kind].submit(function, *arguments)
        if kind[0]:
            _SWITCHING.hasten_during(job)
        return await asyncio.wrap_future(job)

    def close(self) -> None:
        for workers in self._workers.values():
            workers.shutdown(wait=False, cancel_futures=True)


class _Switching:
    """Each kernel gives up the interpreter's lock, and would wait 5 ms for it while Python works on a large request."""

    def __init__(self) -> None:
        self._jobs: set[Future[Any]] = set()
        self._usual, self._lock = sys.getswitchinterval(), threading.Lock()

    def hasten_during(self, job: Future[Any]) -> None:
        self._toggle(job)
        job.add_done_callback(self._toggle)

    def _toggle(self, job: Future[Any]) -> None:
        with self._lock:
            self._jobs ^= {job}
            sys.setswitchinterval(_SWITCH_SECONDS if self._jobs else self._usual)


_SWITCHING = _Switching()


def _step_back() -> None:
    """The model's threads wait for each other after every product, so a rival for one core slows them all."""
    if sys.platform == "linux":  # Only there has a thread a priority of its own.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"attnrewrite_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"attnrewrite_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests that have ended. 499 is a client that left.", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, counted for each choice.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were reused, and not computed.")
        self.output_tokens = counter("output_tokens", "Tokens that were generated.")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to each choice's first token.")
        self.between_tokens = seconds("time_between_tokens", "From one token of a choice to the next.")

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"attnrewrite_{name}", meaning, getattr(stats, field))
        yield CounterMetricFamily("attnrewrite_preemptions", "Choices set aside for lack of memory.", stats.preemptions)
        yield CounterMetricFamily("attnrewrite_clipped_values", "Values past their FP8 scale's range.", stats.clipped)
