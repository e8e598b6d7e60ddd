"""What /metrics reports."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from attnrewrite.engine.engine import Engine

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_GAUGES = {
    "running": ("running", "Choices that are being computed."),
    "waiting": ("waiting", "Choices in the queue."),
    "bytes_used": ("cache_used_bytes", "The part of the pool that running choices hold."),
    "bytes_cached": ("cache_reusable_bytes", "The part of the pool that holds prefixes for later requests."),
    "bytes_total": ("cache_bytes", "The size of the pool."),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineStats(engine))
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


@dataclass(eq=False)
class _EngineStats(Collector):
    engine: Engine

    def collect(self) -> Iterator[Metric]:
        stats = self.engine.stats()
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"attnrewrite_{name}", meaning, getattr(stats, field))
        yield CounterMetricFamily("attnrewrite_preemptions", "Choices set aside for lack of memory.", stats.preemptions)
        yield CounterMetricFamily("attnrewrite_clipped_values", "Values past their FP8 scale's range.", stats.clipped)
