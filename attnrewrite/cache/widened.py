"""Opens a saved cache from before version 4, in which every layer has the codes of the plan's format.

A layer with a large bias now has more bits, or is not rounded. It gets the values that its codes stood for.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.pages import spread
from attnrewrite.ir.codecs import Integers
from attnrewrite.ir.program import Store
from attnrewrite.passes.kv import Pack
from attnrewrite.passes.pipeline import FIRST_STAGE, apply_passes
from attnrewrite.passes.weights import PackWeights
from attnrewrite.plan.planner import Planned

Contents = tuple[tuple[Tensor, ...], int]
"""The tensors of a store in a file, and its capacity."""


def earlier_stores(planned: Planned) -> tuple[Store, ...]:
    if not any(isinstance(current, Pack) and current.widened for current in planned.passes):
        return planned.program.stores
    passes = (x for x in planned.passes if not isinstance(x, PackWeights))
    passes = (replace(x, widened=()) if isinstance(x, Pack) else x for x in passes)
    return apply_passes(planned.stages[FIRST_STAGE], list(passes)).stores


def widened(planned: Planned, saved: Sequence[tuple[Store, Contents]], lengths: Sequence[int]) -> list[Contents]:
    """From the `earlier_stores` and what they hold, the contents of the present ones."""
    packing = next(current for current in planned.passes if isinstance(current, Pack))
    stores, earlier = [], iter(saved)
    for store in planned.program.stores:
        old, held = next(earlier)
        if old != store:
            k, v = (Integers(packing.bits).decode(*held[0][side::2]) for side in range(2))
            if (dtype := store.parts[0][2]) == torch.uint8:
                (k, k_range), (v, v_range) = map(Integers(8).encode, (k, v))
                held = (k, v, k_range, v_range), held[1]
            else:
                held = (k.to(dtype), v.to(dtype)), held[1]
                if packing.recent:
                    _put_back(store, held, *next(earlier), lengths)
        stores.append(held)
    return stores


def _put_back(store: Store, held: Contents, exact: Store, unrounded: Contents, lengths: Sequence[int]) -> None:
    """The tokens that were also kept unrounded."""
    firsts = np.minimum(lengths, exact.spec.sinks)
    recent = np.maximum(np.subtract(lengths, exact.spec.reach - 1), firsts)
    rows, tokens = np.concatenate([spread(0 * firsts, firsts), spread(recent, np.subtract(lengths, recent))], 1)
    is_kept = (tokens < store.spec.sinks) | (tokens > np.array(lengths)[rows] - store.spec.reach)

    def slots(of: Store, contents: Contents) -> Tensor:
        own = of.spec.slots_on_host(tokens, contents[1])
        return torch.from_numpy(np.cumsum([0, *np.minimum(lengths, contents[1])])[rows] + own)[is_kept]

    for into, out_of in zip(held[0], unrounded[0], strict=True):
        into[:, :, slots(store, held)] = out_of[:, :, slots(exact, unrounded)]
