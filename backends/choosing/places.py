"""Where a step's groups and keys lie in the stores. Each function is for `Step.derive`.

In a step that only decodes, each shape follows from those of the page tables, so the step can be recorded.

A store with one entry for each group of tokens is laid out as any other. An entry is cut into pieces, which take the
slots of the group's last tokens. So it lies in one page, and is shared, moved and saved with that page.
"""

import numpy as np
from numpy.typing import NDArray

from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import Numbers, StepTable, spread
from attnrewrite.ir.specs import FULL, PAGE, Retention


def token_places(step: Step) -> Numbers:
    """[2, N]: the row and the number of each packed token. The filler passes for a first token."""
    return step.filled(np.stack(spread(step.starts, step.counts)), 0)


def ends_of(step: Step) -> Numbers:
    """[rows, 1]: each row's length after the step, and 0 for one that takes no part."""
    return np.where(step.counts, np.add(step.starts, step.counts), 0)[:, None]


def _most_slots(step: Step, table: StepTable) -> int:
    """Enough for the longest row."""
    return table.firsts.shape[1] * PAGE if step.width == 1 else int(np.add(table.starts, table.counts).max())


def _located(table: StepTable, rows: Numbers, tokens: Numbers, exist: NDArray[np.bool_]) -> Numbers:
    return np.where(exist, table.locate(rows, tokens * exist), -1)


def _new_groups(step: Step, size: int) -> tuple[Numbers, Numbers]:
    """The row and the number of each. The filler has the number -1."""
    firsts = np.floor_divide(step.starts, size)
    rows, numbers = spread(firsts, (-(-ends_of(step)[:, 0] // size) - firsts).clip(min=0))
    return step.filled(rows, 0), step.filled(numbers, -1)


def group_numbers(step: Step, size: int) -> Numbers:
    """Of the groups that the step adds a token to."""
    return _new_groups(step, size)[1].clip(min=0)


def group_sources(step: Step, spec: Retention, size: int, span: int, in_chunk: bool) -> Numbers:
    """The slots of the `span` tokens that end each of those, in the store or in its deferred chunk. -1 for none."""
    table, (rows, numbers) = step.tables[spec], _new_groups(step, size)
    rows, tokens = rows[:, None], (numbers[:, None] + 1) * size - span + np.arange(span)
    new = tokens - np.array(step.starts)[rows]
    exist = (tokens >= 0) & (new < np.array(step.counts)[rows])
    is_deferred = np.array(table.is_deferred)[rows] & (new >= 0)
    if in_chunk:
        return np.where(exist & is_deferred, np.array(step.offsets)[rows] + new, -1).ravel()
    return _located(table, rows, tokens, exist & ~is_deferred).ravel()


def group_targets(step: Step, size: int, pieces: int) -> Numbers:
    """The slots for the pieces of those groups' entries. -1 for a group that is not whole."""
    rows, numbers = _new_groups(step, size)
    stops = (numbers[:, None] + 1) * size
    tokens = stops - pieces + np.arange(pieces)
    are_whole = (stops > 0) & (stops <= ends_of(step)[rows])
    return _located(step.tables[Retention()], rows[:, None], tokens, are_whole).ravel()


def entries(step: Step, size: int, pieces: int) -> Numbers:
    """[2, rows, groups]: the first slot of each group's entry, and its last token. 0 and FULL until it is whole."""
    table = step.tables[Retention()]
    stops = (np.arange(max(_most_slots(step, table) // size, 1)) + 1) * size
    exist = stops <= ends_of(step)
    slots = _located(table, np.arange(len(exist))[:, None], stops - pieces, exist)
    return np.stack([slots.clip(min=0), np.where(exist, stops - 1, FULL)])


def whole_pages(step: Step) -> Numbers:
    """[2, rows, pages]: the first slot and the first token of each page of a store that keeps all tokens."""
    firsts = step.tables[Retention()].firsts
    return np.stack(np.broadcast_arrays(firsts, np.arange(firsts.shape[1]) * PAGE))


def ring_tokens(step: Step, spec: Retention) -> Numbers:
    """[2, rows, some]: the slots and the numbers of the tokens in a ring that the step may read. 0 and FULL for none.

    If the table has a deferred write, the slots are those of the store followed by its chunk.
    """
    table, starts = step.tables[spec], np.array(step.starts)[:, None]
    own = np.arange(min(spec.sinks + spec.reach - 1 + step.width, _most_slots(step, table)))
    tokens = np.where(own < spec.sinks, own, own + (starts - spec.reach + 1 - spec.sinks).clip(min=0))
    exist = tokens < ends_of(step)
    slots = _located(table, np.arange(len(starts))[:, None], tokens, exist)
    if table.has_deferred:  # From the end, since only the caller knows how many slots the store has.
        in_chunk = np.array(step.offsets)[:, None] + tokens - starts - sum(step.counts)
        slots = np.where(tokens >= starts, in_chunk, slots)
    return np.stack([slots * exist, np.where(exist, tokens, FULL)])


def held_slots(step: Step, spec: Retention) -> Numbers:
    """[2, rows, some]: the slots that each row holds in an evicting store. Then 0 for each, and FULL past its last."""
    table = step.tables[spec]
    own = np.arange(_most_slots(step, table))
    exist = own < np.where(table.counts, np.add(table.starts, table.counts), 0)[:, None]
    return np.stack([_located(table, np.arange(len(exist))[:, None], own, exist).clip(min=0), ~exist * FULL])
