"""Lazy mode: the decode step replays one HPU graph a bucket.

A graph writes to the memory that it was captured with. So that it can serve any cache, that memory stays with the
backend, and the cache in use moves into it: one copy when another cache takes its turn, and none between steps.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.shapes import run_step


class Home:
    """The memory of one cache tensor, which is at first that of its first tenant."""

    def __init__(self, tenant: Tensor) -> None:
        self.memory = tenant.data
        self.tenant: Callable[[], Tensor | None] = weakref.ref(tenant)

    def admit(self, tensor: Tensor) -> None:
        tenant = self.tenant()
        if tenant is tensor:
            return
        if tenant is not None:
            tenant.data = self.memory.clone()
        self.tenant = lambda: None  # Vacant, should the copy be interrupted.
        tensor.data, self.tenant = self.memory.copy_(tensor), weakref.ref(tensor)


class _Step(nn.Module):
    def __init__(self, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        self.run = forward

    def forward(self, *args: Any) -> Tensor:
        return self.run(*args)


class Replayed:
    def __init__(self, graph: Callable[..., Tensor], bridge: Bridge, homes: dict[Any, Home]) -> None:
        self.graph, self.bridge, self.homes = graph, bridge, homes
        self.prefill = bridge.wrap_in_hpu_graph(_Step(partial(run_step, graph)))
        """Never captured: each graph would hold on to a chunk's activations, to save a few launches."""
        self.steps: dict[Any, Callable[..., Tensor]] = {}

    def __call__(self, inputs: Sequence[Tensor], stores: Sequence[Tensor], width: int, bucket: int) -> Tensor:
        decode = self._decode_step(stores, bucket) if width == 1 else None
        # Whatever is still queued would become part of the step's graph, and make it a new one.
        self.bridge.mark_step()
        if decode is None:
            logits: Tensor = self.prefill(inputs, stores, width, bucket, bypass_hpu_graphs=True)
        else:
            logits = decode(*inputs).clone()  # The next replay overwrites its output.
        self.bridge.mark_step()
        return logits

    def _decode_step(self, stores: Sequence[Tensor], bucket: int) -> Callable[..., Tensor]:
        places = [(index, store.shape, store.dtype) for index, store in enumerate(stores)]
        for place, store in zip(places, stores, strict=True):
            if place not in self.homes:
                self.homes[place] = Home(store)
            self.homes[place].admit(store)
        key = (bucket, *places)
        if key not in self.steps:
            # The stores are no arguments, since a replay copies those.
            graph, memory = self.graph, [self.homes[place].memory for place in places]
            step = _Step(lambda *inputs: run_step(graph, inputs, memory, 1, bucket))
            self.steps[key] = self.bridge.wrap_in_hpu_graph(step)
        return self.steps[key]
