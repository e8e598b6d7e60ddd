"""All that a cache holds, as one immutable value."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from attnrewrite.backends.pages import Pages
from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.padding import Padding
from attnrewrite.cache.seats import Held, Seats, Tensors
from attnrewrite.cache.tape import Tape
from attnrewrite.ir.specs import StoreSpec


class Saved(NamedTuple):
    """What some rows of a store held, from `slot` on, before it was overwritten."""

    rows: slice
    slot: int
    tensors: Tensors


class Repair(NamedTuple):
    """What takes one store back to an earlier state. Doing it twice does no harm."""

    seats: Seats
    saved: tuple[Saved, ...]


@dataclass(frozen=True)
class State:
    stores: tuple[Held, ...] = field(compare=False)
    lengths: tuple[int, ...]
    """Real tokens that each row has been given."""
    columns: int = 0
    """Columns given, padding included. transformers counts these."""
    real_columns: int = 0
    """How many of the last columns were real in every row."""
    mark: tuple[int, ...] | None = None
    """While drafts are being checked, the lengths back to which `crop` must be able to go."""
    overwritten: bool = False
    """Some ring has gone round, so that older tokens cannot be brought back."""
    padding: Padding = field(default_factory=Padding)
    image_spans: tuple[tuple[ImageSpan, ...], ...] = ()
    """Each row's images that have moved its later positions, or are two-way blocks. Empty if no row has any."""
    revision: int = 0
    """That of the model's weights when the first token came."""
    repairs: tuple[Repair, ...] = ()
    """While the cache goes back to a checkpoint, what each store still needs."""
    mixers: Tensors = field(default=(), compare=False)
    """In a hybrid model, the state [rows, ...] of each mixer. A step changes these in place."""
    tape: Tape | None = field(default=None, compare=False)
    """Takes the mixers' states back towards `mark`."""

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for store in self.stores for tensor in store.tensors] + list(self.mixers)

    def pages(self, layout: Layout) -> dict[StoreSpec, Pages]:
        return {spec: self.stores[indices[0]].seats.pages for spec, indices in layout.kinds.items()}
