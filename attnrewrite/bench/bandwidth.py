"""How much of the memory's speed decoding reaches."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, Varies, ancestors, aten, operand, shape_at, shape_of, varies
from attnrewrite.model import CompiledModel, parts_of

_PROBED_BYTES, _TURNS = 2**29, 7


def read_bytes_per_second(device: torch.device) -> float:
    """The quickest of several sums over a tensor that no cache can hold."""
    values, quickest = torch.ones(_PROBED_BYTES // 4, device=device), math.inf
    # A processor reads several streams more quickly than one, so both ways are tried.
    ways: list[Callable[[], torch.Tensor]] = [values.sum, partial(torch.dot, *values.chunk(2))]
    for read in ways * _TURNS:
        began = time.perf_counter()
        float(read())
        quickest = min(quickest, time.perf_counter() - began)
    return _PROBED_BYTES / quickest


def step_bytes(fast: CompiledModel, batch: int, length: int) -> float:
    """What a decode step must read: the weights, of experts the share that is expected to be chosen, and the cache."""
    program = parts_of(fast).program
    shares: dict[Node, float] = {}
    for node in program.calls(ops.routed_linear) + program.calls(ops.packed_routed_linear):
        (choices,), count = shape_at(shape_of(Operands(node).experts), 1), shape_of(operand(node, 1))[0]
        stacks = ancestors(node.all_input_nodes, stop=lambda used: varies(used) > Varies.WITH_WEIGHTS)
        shares |= dict.fromkeys(stacks, 1 - (1 - min(choices / count, 1)) ** batch)
    read = {
        id(weight := program.attributes[str(node.target)]): weight.nbytes * shares.get(node, 1)
        for node in program.graph.find_nodes(op="get_attr")
        if any(user.target is not aten.embedding.default for user in node.users)
    }
    cached = (min(length, store.spec.sinks + store.spec.reach) * store.slot_bytes for store in program.stores)
    return float(sum(read.values()) + batch * (sum(cached) + sum(mixer.nbytes for mixer in program.mixers)))
