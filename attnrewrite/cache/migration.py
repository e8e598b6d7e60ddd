"""Turns the stores of a saved cache into those that its plan has today."""

from collections.abc import Collection, Sequence

from torch import Tensor

from attnrewrite.cache.expanded import Expanded
from attnrewrite.cache.widened import Contents, earlier_stores, widened
from attnrewrite.errors import InputError
from attnrewrite.ir.program import Store
from attnrewrite.plan.planner import Planned


def stores_in_file(planned: Planned, version: int, names: Collection[str]) -> tuple[Store, ...]:
    """The stores that a file of this version holds, if its tensors have these names."""
    stores = planned.program.stores if version > 3 else earlier_stores(planned)
    return tuple(
        Expanded.of(planned.program, store).store if store.parts[0][0] == "latent" and f"{index}.k" in names else store
        for index, store in enumerate(stores)
    )


def migrated(
    planned: Planned, saved: Sequence[tuple[Store, Sequence[Tensor], int]], lengths: Sequence[int], precision: float
) -> list[Contents]:
    """The tensors and the capacity of each of today's stores, from those of the `stores_in_file`.

    A tensor is [1, heads, slots, size], in which each row has as many slots as its length, up to the capacity.
    """
    latents = {store.layer: store for store in planned.program.stores if store.parts[0][0] == "latent"}
    stores: list[tuple[Store, Contents]] = []
    for store, tensors, capacity in saved:
        if store.layer in latents and store != latents[store.layer]:
            store, (k, v) = latents[store.layer], tensors
            if (solved := Expanded.of(planned.program, store).latents(k, v, precision)) is None:
                raise InputError(
                    "holds expanded heads that this model's weights do not make from any latent. "
                    'Open it with latent.mode = "expand", or feed the tokens again.'
                )
            tensors = [solved]
        stores.append((store, (tuple(tensors), capacity)))
    if tuple(store for store, _ in stores) == planned.program.stores:
        return [contents for _, contents in stores]
    return widened(planned, stores, lengths)
