"""Compares what the layers get with images and without. A difference is either carried or refused."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnrewrite.analysis.seams import Seam
from attnrewrite.errors import InputError
from attnrewrite.ir.nodes import TOKENS
from attnrewrite.support.torch_private import tree_leaves
from attnrewrite.vision.stage import LayerCall, Record, Tables, refuse

Blocks = list[list[tuple[int, int]]]
"""For each row, the first and the stop of each two-way block, counted in real tokens."""
_Differing = dict[str, tuple[Any, Any]]
"""Arguments of a layer, by name, without the images and with them."""

_HIDING = -1e4


@dataclass(frozen=True)
class Differences:
    states: dict[Seam, Tensor]
    """What each gets, as [batch, columns, numbers]."""
    is_changed: Tensor
    """[batch, columns]: the tokens for which those differ from text's."""
    tables: Tables | None
    """Where the images move positions."""
    blocks: Blocks
    causal_layers: tuple[str, ...]
    """Those in which the blocks stay causal."""


def differences(text: Record, image: Record, real: Tensor, on_zeros: Callable[[], Record]) -> Differences:
    """`real` [batch, columns] is false for padding. `on_zeros` gives `image` again, from layers that return zeros."""
    if [call.layer for call in text.calls] != [call.layer for call in image.calls]:
        refuse("they go through layers that text skips, as in cross-attention")
    plain, merged = text.calls[0].hidden, image.calls[0].hidden
    assert plain is not None and merged is not None
    axis = image.batch_axis
    if plain.shape != merged.shape or merged.shape[axis : axis + 2] != real.shape:
        refuse("they change the number of tokens")
    if not _by_token(merged, axis)[real].isfinite().all():
        raise InputError("the vision tower's result is not finite. Check the pixel values and the model's dtype.")
    moved = _moved_positions(text, image)
    changed = {_seam(image.calls[0].layer, merged, axis): (_by_token(plain, axis), _by_token(merged, axis))}
    by_layer = []
    for call, differing in zip(image.calls, _differing_arguments(text, image, moved is not None), strict=True):
        for name in [name for name, pair in differing.items() if _is_by_token(image, call, real, *pair)]:
            one, other = differing.pop(name)
            changed[_seam(call.layer, other)] = _by_token(one), _by_token(other)
        by_layer.append(differing)
    blocks, causal_layers = _common_blocks(image.calls, by_layer, real)
    for layer, addition in _additions(text, image, on_zeros).items():
        changed[_seam(layer, addition, axis)._replace(is_added=True)] = merged.new_zeros(()), _by_token(addition, axis)
    if not _same(text.ending, image.ending):
        refuse("they change what follows the last layer")
    is_changed = torch.stack([(one != other).any(-1) for one, other in changed.values()]).any(0)
    states = {seam: given for seam, (_, given) in changed.items()}
    return Differences(states, is_changed, moved, blocks, causal_layers)


def _by_token(x: Tensor, batch_axis: int = 0) -> Tensor:
    return x.movedim((batch_axis, batch_axis + 1), (0, 1)).flatten(2)


def _seam(layer: str, x: Tensor, batch_axis: int = 0) -> Seam:
    return Seam(layer, (*x.shape[:batch_axis], 1, TOKENS, *x.shape[batch_axis + 2 :]))


def _is_by_token(image: Record, call: LayerCall, real: Tensor, one: Any, other: Any) -> bool:
    """Whether an argument has a vector for each token, and a shape by which the graph can tell it from the others."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape):
        return False
    tables = {_memory(x) for x in image.weightless_results if isinstance(x, Tensor)}
    shapes = [
        x.shape
        for x in tree_leaves([image.probe, call.arguments])
        if isinstance(x, Tensor) and _memory(x) not in tables
    ]
    has_vectors = other.is_floating_point() and other.dim() > 2 and other.shape[:2] == real.shape
    return has_vectors and _memory(other) not in tables and shapes.count(other.shape) == 1


def _memory(x: Tensor) -> int:
    """The same for all views of a tensor."""
    return x.untyped_storage().data_ptr()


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


def _differing_arguments(text: Record, image: Record, has_moved: bool) -> Iterator[_Differing]:
    """For each call of a layer. The rotary module's tables are left out."""
    is_same: dict[tuple[int, int], bool] = {}
    for plain, call in zip(text.calls, image.calls, strict=True):
        differing = {}
        for name in plain.arguments | call.arguments:
            one, other = plain.arguments.get(name), call.arguments.get(name)
            if has_moved and name == "position_ids" and other is None:
                continue  # Positions may move only in a graph in which nothing but the rotary module reads them.
            if (key := (id(one), id(other))) not in is_same:
                is_same[key] = _same(_without_tables(one, text), _without_tables(other, image))
            if not is_same[key]:
                differing[name] = one, other
        yield differing


def _common_blocks(calls: list[LayerCall], masks: list[_Differing], real: Tensor) -> tuple[Blocks, tuple[str, ...]]:
    """The two-way blocks, and the layers that have none of them."""
    known: dict[tuple[int, int], Blocks] = {}
    two_way = []
    for call, differing in zip(calls, masks, strict=True):
        for name, (one, other) in differing.items():
            if (key := (id(one), id(other))) not in known:
                known[key] = _blocks(one, other, real, call, name)
        two_way.append(any(any(known[id(one), id(other)]) for one, other in differing.values()))
    found = [blocks for blocks in known.values() if any(blocks)]
    causal = {call.layer for call, has_blocks in zip(calls, two_way, strict=True) if not has_blocks}
    is_both = any(has_blocks and call.layer in causal for call, has_blocks in zip(calls, two_way, strict=True))
    if is_both or any(blocks != found[0] for blocks in found):
        refuse("their two-way blocks differ from layer to layer")
    return (found[0], tuple(sorted(causal))) if found else ([[] for _ in real], ())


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
