"""Works out an export's inputs, outputs and buckets from the planned graph."""

from collections import Counter
from dataclasses import replace

import torch

from attnrewrite.exporting.formats import Format
from attnrewrite.exporting.manifest import CacheEntry, Interface, Port, StateEntry
from attnrewrite.hf.internals import trained_length
from attnrewrite.ir.nodes import dtype_of, shape_of
from attnrewrite.ir.specs import FULL, ring_slots
from attnrewrite.plan.planner import Planned

_SIDES = {"k": "key", "v": "value"}
_UNSTATED_LENGTH = 4096
"""For a model that has no window and does not say how long its training sequences were."""


def interface_of(planned: Planned, target: Format) -> Interface:
    program = planned.program
    most = _most_slots(planned)
    endless = all(store.spec.sinks + store.spec.reach <= most for store in program.stores)
    max_length = program.limit.tokens if endless else most

    inputs = [
        Port("input_ids", ["batch", "tokens"], "int64"),
        Port("input_lengths", ["batch"], "int64"),
        Port("past_lengths", ["batch"], "int64"),
        Port("logit_columns", ["batch", "columns"], "int64"),
    ]
    outputs = [Port("logits", ["batch", "columns", shape_of(program.logits)[-1]], _name(dtype_of(program.logits)))]

    def carry(past: str, name: str, shape: list[int | str], dtype: torch.dtype) -> tuple[str, str]:
        inputs.append(Port(f"{past}.{name}", ["batch", *shape], _name(target.carries_as(dtype))))
        outputs.append(replace(inputs[-1], name=f"present.{name}"))
        return inputs[-1].name, outputs[-1].name

    cache = []
    in_layer, seen = Counter(store.layer for store in program.stores), Counter[int]()
    for store in program.stores:
        label = f"{store.layer}.{seen[store.layer]}" if in_layer[store.layer] > 1 else str(store.layer)
        seen[store.layer] += 1
        capacity = min(ring_slots(store.spec.sinks, store.spec.reach), most)
        for part, size, dtype in store.parts:
            side, *rest = part.partition("_")
            name = "".join([f"{label}.", _SIDES.get(side, side), *rest])
            cache.append(
                CacheEntry(*carry("past_key_values", name, [store.heads, f"slots_{capacity}", size], dtype), capacity)
            )
    states = [StateEntry(*carry("past", f"state.{at}", [*x.shape], x.dtype)) for at, x in enumerate(program.mixers)]

    buckets, largest = [0], max((entry.capacity for entry in cache), default=0)
    while buckets[-1] < largest:
        buckets.append(min(planned.plan.buckets.round_up(buckets[-1] + 1), largest))
    return Interface(inputs, outputs, cache, buckets[1:], max_length if max_length < FULL else None, states)


def _most_slots(planned: Planned) -> int:
    """A file cannot grow as the runtime's cache does, so every export has a largest bucket."""
    ring = max((ring_slots(store.spec.sinks, store.spec.reach) for store in planned.program.stores), default=0)
    usual = ring if ring < FULL else trained_length(planned.model) or _UNSTATED_LENGTH
    return min(planned.plan.buckets.most_slots or usual, planned.program.limit.tokens)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
