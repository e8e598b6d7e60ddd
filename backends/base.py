"""What the runtime and a backend expect of each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.pages import Numbers, Pages, StepTable, gather, scatter
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.ir.codecs import FP8_MAX
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import Retention
from attnrewrite.support.devices import to_device

Replay = Callable[[StateRows, Tensor], Any]
"""Runs a mixer again on some of a step's tokens, with another state."""


@dataclass
class Step:
    """One run of the graph. Each row has `counts[row]` tokens, which follow `starts[row]` earlier ones.

    The tokens are packed row after row with nothing between them. A row may have none.
    """

    starts: Sequence[int]
    counts: Sequence[int]
    width: int
    """The largest count, rounded up by `Backend.padded_width`."""
    bucket: int
    """The longest row after this step, rounded up to its bucket."""
    device: torch.device
    pages: Mapping[Retention, Pages]
    memo: dict[Any, Any] = field(default_factory=dict)
    """For what all layers can share, such as a tile's mask."""
    state_indices: Sequence[int] | None = None
    """Each row's index into the mixers' states. By default it is the row's own number."""
    replays: dict[int, Replay] | None = None
    """If there is one, each mixer enters itself here, under the id of its state."""
    blocks: dict[int, list[range]] = field(default_factory=dict)
    """By row, the tokens of its two-way blocks, which end within the step. Only the torch backend is given any."""
    causal_layers: dict[int, frozenset[int]] = field(default_factory=dict)
    """By row, the layers in which its blocks stay causal."""
    revision: int = 0
    """Changes whenever the model's weights do, in their values or their addresses."""
    evicted: Sequence[int] = ()
    """The length at which each row has evicted after a prompt, if any has."""
    filler: int = 0
    """So many tokens that belong to no row follow the others. They fill a step up to the size of its CUDA graph."""
    derived: dict[tuple[Any, ...], Tensor] = field(default_factory=dict, init=False)
    _deferred: dict[int, tuple[StepTable, Tensor, Tensor]] = field(default_factory=dict, init=False)

    @property
    def size(self) -> int:
        return sum(self.counts) + self.filler

    def filled(self, by_token: Numbers, value: int) -> Numbers:
        """With `value` for each token of the filler, along the last axis."""
        if not self.filler:
            return by_token
        return np.concatenate([by_token, np.full((*by_token.shape[:-1], self.filler), value)], -1)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each row begins among the packed tokens."""
        return list(accumulate(self.counts[:-1], initial=0))

    @cached_property
    def extents(self) -> Tensor:
        """`starts`, `counts` and `offsets` on the device, as int64 [3, rows]."""
        return to_device(np.array([self.starts, self.counts, self.offsets], np.int64), self.device)

    @cached_property
    def tables(self) -> dict[Retention, StepTable]:
        return {
            spec: StepTable(spec, pages, self._held(spec), self.counts, self.bucket, self.device)
            for spec, pages in self.pages.items()
        }

    def _held(self, spec: Retention) -> Sequence[int]:
        """The tokens that come before each row's new ones in a store."""
        return list(map(spec.held, self.starts, self.evicted or repeat(0))) if spec.keep else self.starts

    def derive(self, function: Callable[..., Numbers], *args: Any) -> Tensor:
        """`function(step, *args)` on the device, once for all layers. A replayed step gets it as one more input."""
        if (key := (function, *args)) not in self.derived:
            self.derived[key] = to_device(np.ascontiguousarray(function(self, *args), np.int64), self.device)
        return self.derived[key]

    def over_slots(self, spec: Retention) -> "Step":
        """The step as an evicting store has it, with the kept tokens numbered anew."""
        if (key := (Step, spec)) not in self.memo:
            table = self.tables[spec]
            blocks = {
                row: [range(x.start + shift, x.stop + shift) for x in own]
                for row, own in self.blocks.items()
                for shift in [table.starts[row] - self.starts[row]]
            }
            own = self.memo[key] = _OverSlots(
                table.starts, self.counts, self.width, self.bucket, self.device, self.pages
            )
            own.memo, own.blocks = {name: x for name, x in self.memo.items() if isinstance(name, type)}, blocks
            own.tables, own.extents = self.tables, self.derive(_held_extents, spec)
            own.causal_layers = self.causal_layers
        return self.memo[key]  # type: ignore[no-any-return]

    @cached_property
    def state_rows(self) -> StateRows:
        indices = self.state_indices or range(len(self.starts))
        return StateRows(self.starts, self.counts, self.offsets, indices, self.device)

    def defer(self, table: StepTable, store: Tensor, chunk: Tensor) -> None:
        """Keep the packed `chunk` of a deferred write, to be read by attention and then written by `finish`."""
        self._deferred[id(store)] = table, store, chunk

    def deferred(self, store: Tensor) -> Tensor:
        """A store's deferred chunk. An operand that is no store, such as a static scale, is its own."""
        return self._deferred[id(store)][2] if id(store) in self._deferred else store

    @property
    def deferred_writes(self) -> Iterable[tuple[StepTable, Tensor, Tensor]]:
        return self._deferred.values()

    def finish(self) -> None:
        for table, store, chunk in self.deferred_writes:
            sources, targets = table.late
            scatter(store, targets, gather(chunk, sources))


class _OverSlots(Step):
    def _held(self, spec: Retention) -> Sequence[int]:
        return self.starts


def _held_extents(step: Step, spec: Retention) -> Numbers:
    return np.array([step.tables[spec].starts, step.counts, step.offsets])


def no_faults(step: Step) -> Numbers:
    """For `derive`. Where a user's rank gives NaN, its row's entry becomes one more than the layer's number."""
    return np.zeros(len(step.counts), np.int64)


class Shape(NamedTuple):
    """Of a step on a cache."""

    width: int
    bucket: int
    slots: tuple[int, ...]
    """Of a row, in each kind of store."""


class Executable(Protocol):
    def __call__(self, tokens: Tensor, positions: Tensor, keep: Tensor, step: Step, /, *stores: Tensor) -> Tensor:
        """Logits [1, K, vocabulary] from packed tokens [1, N], their positions [N] and the indices to keep [K]."""


class Backend:
    name: str
    fp8_max = FP8_MAX
    """The largest FP8 value on this hardware, from which static scales are worked out."""
    pads = False
    """Whether it runs rows of one width through `Padded`. Its caches then give all rows equally many slots."""
    compiles_store_shapes = False
    """Whether a store of another size means another compilation."""

    note = ""
    """Why `auto` chose it, where that is not the usual choice for the device."""

    def why_unfused(self, device: torch.device) -> str | None:
        """Why `fuse = "auto"` does not fuse here, if it does not."""
        return f"the {self.name} backend has no use for it"

    def build_early(self, weights: torch.dtype | None) -> None:
        """Begins to build, in the background, what a fused model with wide weights of this dtype will need."""

    def without_building(self) -> "Backend":
        """For a machine whose C++ compiler has failed."""
        return self

    def lower(self, program: Program, fuse: bool) -> Executable:
        """Raises BackendUnavailable for anything in the program that it cannot honour."""
        raise NotImplementedError

    def describe(self, attention: Node) -> str:
        """How one attention op is lowered, in a few words."""
        return ""

    def padded_width(self, width: int, chunk: int) -> int:
        """The width at which a chunk of `width` columns runs. Backends that compile each shape round it up."""
        return width

    def decode_sizes(self, most_rows: int) -> list[list[int]]:
        """The counts of some steps, after which no decode step of a pool with this many rows is new."""
        return [[1] * min(2**power, most_rows) for power in range((most_rows - 1).bit_length() + 1)]

    def replays_drafts(self, program: Program) -> bool:
        """Whether a step with drafts is launched as cheaply as one that only decodes."""
        return False

    def count_compilations(self, program: Program, shapes: Iterable[Shape]) -> int | None:
        """For a backend that compiles each shape: how often it does so for steps of these."""
        return None

    def width_class(self, width: int) -> int:
        """Widths of one class share their compiled code."""
        return min(width, 2)


def numbers_of(step: Step) -> list[Tensor]:
    return [step.extents, *(tensor for table in step.tables.values() for tensor in (table.on_device, table.slots))]


def with_numbers(step: Step, numbers: list[Tensor]) -> Step:
    """A copy of the step whose `numbers_of` are these."""
    step = replace(step, memo={})
    step.extents = numbers[0]
    for table, on_device, slots in zip(step.tables.values(), numbers[1::2], numbers[2::2], strict=True):
        table.on_device = on_device
        table.slots = slots
    return step
