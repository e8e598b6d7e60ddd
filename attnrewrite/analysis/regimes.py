"""Joins the traces of a model whose Python takes other branches at other lengths, yet computes the same.

A table that is rebuilt when it runs out, or a mask that is built only past the window, ends the lengths for which one
trace holds. The trace from beyond that point takes over if it equals the earlier one on all shorter inputs.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.comparison import Comparison
from attnrewrite.ir.program import SHORTEST, Program

_MOST_TRACES = 5
"""In each direction."""
_LONGEST_TABLE = 2**18


def widest(program: Program, traced_at: Callable[[int], Program | None]) -> Program:
    """`program`, or one that equals it and holds for longer. Refuses unless it holds for the shortest inputs too."""
    for _ in range(_MOST_TRACES):
        length = program.start.tokens - 1
        shorter = traced_at(length) if program.start > SHORTEST else None
        if shorter is None or shorter.limit.tokens < length or not _agree(shorter, program, length):
            break
        program.start = shorter.start
    if program.start > SHORTEST:
        raise UnsupportedModel(
            f"{program.start.reason} gives earlier tokens another result as the length grows, so no cache can hold them"
        )
    for _ in range(_MOST_TRACES):
        length = program.limit.tokens
        longer = traced_at(length + 1) if program.limit.movable and length <= _LONGEST_TABLE else None
        if longer is None or longer.limit <= program.limit or not _agree(program, longer, length):
            break
        program = replace(longer, start=SHORTEST)
    return program


def _agree(shorter: Program, longer: Program, length: int) -> bool:
    """If they do, `longer` now also rests on the weights that had a say in `shorter` or in the comparison."""
    comparison = Comparison(shorter, longer, torch.arange(length))
    if agrees := comparison.agrees():
        longer.consulted += (*shorter.consulted, *(x for x in comparison.fixed if isinstance(x, torch.nn.Parameter)))
    return agrees
