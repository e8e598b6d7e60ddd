"""Opens a saved cache from before version 4, in which every layer has the codes of the plan's format.

A layer with a large bias now has more bits, or is not rounded. It gets the values that its codes stood for.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.pages import spread
from attnrewrite.cache.seats import Held
from attnrewrite.ir.codes import code_range, pack, unpack
from attnrewrite.ir.program import Store
from attnrewrite.passes.kv import Pack
from attnrewrite.passes.pipeline import FIRST_STAGE, apply_passes
from attnrewrite.passes.weights import PackWeights
from attnrewrite.plan.planner import Planned


def earlier_stores(planned: Planned) -> tuple[Store, ...]:
    if not any(isinstance(current, Pack) and current.widened for current in planned.passes):
        return planned.program.stores
    passes = (x for x in planned.passes if not isinstance(x, PackWeights))
    passes = (replace(x, widened=()) if isinstance(x, Pack) else x for x in passes)
    return apply_passes(planned.stages[FIRST_STAGE], list(passes)).stores


def widened(planned: Planned, saved: Sequence[tuple[Store, Held]], lengths: Sequence[int]) -> list[Held]:
    """From the `earlier_stores` and what they hold, the contents of the present ones."""
    packing = next(current for current in planned.passes if isinstance(current, Pack))
    stores, earlier = [], iter(saved)
    for store in planned.program.stores:
        old, held = next(earlier)
        if old != store:
            k, v = (unpack(held.tensors[side], held.tensors[2 + side], packing.bits) for side in range(2))
            if (dtype := store.parts[0][2]) == torch.uint8:
                ranges = code_range(k, 8), code_range(v, 8)
                held = held._replace(tensors=(pack(k, ranges[0], 8), pack(v, ranges[1], 8), *ranges))
            else:
                held = held._replace(tensors=(k.to(dtype), v.to(dtype)))
                if packing.recent:
                    _put_back(store, held, *next(earlier), lengths)
        stores.append(held)
    return stores


def _put_back(store: Store, held: Held, exact: Store, unrounded: Held, lengths: Sequence[int]) -> None:
    """The tokens that were also kept unrounded."""
    firsts = np.minimum(lengths, exact.spec.sinks)
    recent = np.maximum(np.subtract(lengths, exact.spec.reach - 1), firsts)
    rows, tokens = np.concatenate([spread(0 * firsts, firsts), spread(recent, np.subtract(lengths, recent))], 1)
    is_kept = (tokens < store.spec.sinks) | (tokens > np.array(lengths)[rows] - store.spec.reach)

    def slots(of: Store, contents: Held) -> Tensor:
        own = of.spec.slots_on_host(tokens, contents.seats.capacity)
        return torch.from_numpy(np.array(contents.seats.firsts)[rows] + own)[is_kept]

    for into, out_of in zip(held.tensors, unrounded.tensors, strict=True):
        into[:, :, slots(store, held)] = out_of[:, :, slots(exact, unrounded)]
