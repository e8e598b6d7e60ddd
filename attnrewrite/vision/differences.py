"""Compares what the layers get with images and without. A difference is either carried or refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnrewrite.errors import InputError
from attnrewrite.support.torch_private import tree_leaves
from attnrewrite.vision.stage import LayerCall, Record, Tables, refuse

Blocks = list[list[tuple[int, int]]]
"""For each row, the first and the stop of each two-way block, counted in real tokens."""

_HIDING = -1e4


@dataclass(frozen=True)
class Differences:
    states: dict[str, Tensor]
    """[batch, columns, size] by layer: the first one's input, and then what is added to that of later ones."""
    is_changed: Tensor
    """[batch, columns]: the tokens for which those differ from text's."""
    tables: Tables | None
    """Where the images move positions."""
    blocks: Blocks


def differences(text: Record, image: Record, real: Tensor, on_zeros: Callable[[], Record]) -> Differences:
    """`real` [batch, columns] is false for padding. `on_zeros` gives `image` again, from layers that return zeros."""
    if [call.layer for call in text.calls] != [call.layer for call in image.calls]:
        refuse("they go through layers that text skips, as in cross-attention")
    plain, merged = text.calls[0].hidden, image.calls[0].hidden
    assert plain is not None and merged is not None
    if plain.shape != merged.shape or merged.shape[:2] != real.shape:
        refuse("they change the number of tokens")
    if not merged[real].isfinite().all():
        raise InputError("the vision tower's result is not finite. Check the pixel values and the model's dtype.")
    moved = _moved_positions(text, image)
    blocks = _compare_arguments(text, image, real, moved is not None)
    additions = _additions(text, image, on_zeros)
    if not _same(text.ending, image.ending):
        refuse("they change what follows the last layer")
    is_changed = (plain != merged).any(-1)
    for addition in additions.values():
        is_changed |= (addition != 0).any(-1)
    return Differences({image.calls[0].layer: merged, **additions}, is_changed, moved, blocks)


def _same(one: Any, other: Any) -> bool:
    leaves, others = tree_leaves(one), tree_leaves(other)
    return len(leaves) == len(others) and all(
        torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else type(a) is type(b) and a == b
        for a, b in zip(leaves, others, strict=True)
    )


def _moved_positions(text: Record, image: Record) -> Tables | None:
    if _same([tables.positions for tables in text.tables], [tables.positions for tables in image.tables]):
        return None
    if len(image.tables) != 1 or [tables.module for tables in text.tables] != [image.tables[0].module]:
        refuse("they move positions, which do not go to one rotary module")
    return image.tables[0]


def _additions(text: Record, image: Record, on_zeros: Callable[[], Record]) -> dict[str, Tensor]:
    pairs = enumerate(zip(text.calls, image.calls, strict=True))
    places = [place for place, (plain, call) in pairs if place and not _same(plain.hidden, call.hidden)]
    again = on_zeros().calls if places else []
    additions = {}
    for place in places:
        layer, hidden, _ = image.calls[place]
        addition = again[place].hidden
        is_plain = text.calls[place].hidden is None and sum(call.layer == layer for call in image.calls) == 1
        if not is_plain or addition is None or image.probe is None or not _same(image.probe + addition, hidden):
            refuse(f"they change the input of {layer}, and not by a sum")
        additions[layer] = addition
    return additions


def _compare_arguments(text: Record, image: Record, real: Tensor, has_moved: bool) -> Blocks:
    """Apart from the rotary module's tables, only a mask may differ."""
    known: dict[tuple[int, int], Blocks | None] = {}
    found: list[Blocks] = []
    for plain, call in zip(text.calls, image.calls, strict=True):
        blocks: Blocks = [[] for _ in real]
        for name in plain.arguments | call.arguments:
            one, other = plain.arguments.get(name), call.arguments.get(name)
            if has_moved and name == "position_ids" and other is None:
                continue  # Positions may move only in a graph in which nothing but the rotary module reads them.
            if (key := (id(one), id(other))) not in known:
                is_same = _same(_without_tables(one, text), _without_tables(other, image))
                known[key] = None if is_same else _blocks(one, other, real, call, name)
            blocks = known[key] or blocks
        found.append(blocks)
    if any(blocks != found[0] for blocks in found):
        refuse("their two-way blocks differ from layer to layer")
    return found[0]


def _without_tables(argument: Any, record: Record) -> list[Any]:
    """Its leaves, with a name in place of each that a rotary module took or made."""
    names = {
        id(leaf): f"{tables.module} {place}"
        for tables in record.tables
        for place, leaf in enumerate([tables.positions, *tables.results])
    }
    return [names.get(id(leaf), leaf) for leaf in tree_leaves(argument)]


def _blocks(plain: Any, mask: Any, real: Tensor, call: LayerCall, name: str) -> Blocks:
    if not all(_is_mask(x, real.shape[1]) for x in (plain, mask)):
        refuse(f"they change `{name}` for {call.layer}")
    rows = []
    for row in range(len(real)):
        before, after = (_visible(x, row, real[row]) for x in (plain, mask))
        tokens = torch.arange(len(after), device=after.device)
        lasts = torch.maximum(len(after) - 1 - after.flip(1).byte().argmax(1), tokens)
        stops, counts = (lasts + 1).unique_consecutive(return_counts=True)
        is_ahead = (tokens > tokens[:, None]) & (tokens <= lasts[:, None])
        if not torch.equal(stops, counts.cumsum(0)) or not torch.equal(after, before | is_ahead):
            refuse(f"they change the mask of {call.layer}, and not by two-way blocks")
        runs = zip(stops.tolist(), counts.tolist(), strict=True)
        rows.append([(stop - count, stop) for stop, count in runs if count > 1])
    return rows


def _is_mask(mask: Any, columns: int) -> bool:
    if not isinstance(mask, Tensor) or mask.shape[1:] != (1, columns, columns):
        return mask is None
    return mask.dtype == torch.bool or (mask.is_floating_point() and bool(((mask == 0) | (mask < _HIDING)).all()))


def _visible(mask: Tensor | None, row: int, real: Tensor) -> Tensor:
    """[queries, keys] among the real tokens of one row. Without a mask, attention is causal."""
    if mask is None:
        count = int(real.sum())
        return torch.ones(count, count, dtype=torch.bool, device=real.device).tril()
    own = mask[min(row, len(mask) - 1), 0][real][:, real]
    return own if own.dtype == torch.bool else own == 0
