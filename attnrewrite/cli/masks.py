"""Draws a layer's mask as text, for `inspect --mask`."""

import math
from itertools import pairwise

import torch

from attnrewrite.expr.formula import Formula
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.report import index_ranges

_CELLS = 32
_SHADES = "·░▒▓█"
_KEYS_AT_EACH_END = 2**10
"""A cell of more than twice this many keys is judged by those at its two ends."""
_HOST = torch.device("cpu")


def draw_masks(program: Program, layer: int, length: int) -> list[str]:
    """One picture for each set of heads that see alike. A line is one query, and a shade the share of keys it sees."""
    edges = torch.linspace(0, length, min(length, _CELLS) + 1, dtype=torch.float64).long().tolist()
    heads_by_picture: dict[tuple[str, ...], list[int]] = {}
    for spec in (spec for spec in map(ops.spec_of, program.attentions()) if spec.layer == layer):
        for head, picture in zip(spec.model_heads, _pictures(spec, edges), strict=True):
            heads_by_picture.setdefault(picture, []).append(head)
    lines = []
    for picture, heads in heads_by_picture.items():
        title = f"# layer {layer}, heads {index_ranges(sorted(heads))}: queries down, keys across, {length:,} tokens"
        lines += [title, *(f"{stop - 1:>9} {line}" for stop, line in zip(edges[1:], picture, strict=True))]
    return lines


def _pictures(spec: AttentionSpec, edges: list[int]) -> list[tuple[str, ...]]:
    mask, heads = Formula(spec.for_all.mask, _HOST), torch.arange(spec.heads)[:, None, None]
    queries = torch.tensor(edges[1:])[:, None] - 1
    cells = (mask(heads, queries, _keys(first, stop)) for first, stop in pairwise(edges))
    shares = torch.stack([cell.double().mean(-1).expand(spec.heads, len(queries)) for cell in cells], -1)
    return [tuple("".join(map(_shade, line)) for line in head) for head in shares.tolist()]


def _keys(first: int, stop: int) -> torch.Tensor:
    if stop - first <= 2 * _KEYS_AT_EACH_END:
        return torch.arange(first, stop)
    return torch.cat([torch.arange(first, first + _KEYS_AT_EACH_END), torch.arange(stop - _KEYS_AT_EACH_END, stop)])


def _shade(share: float) -> str:
    return 2 * _SHADES[math.ceil(share * (len(_SHADES) - 1))]
