"""Checks that, attention apart, every op treats each token by itself. Only then is a KV cache enough."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from attnrewrite.capture.convert import Unexplained
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator, call_on_cpu, random_like
from attnrewrite.ir.nodes import (
    TOKENS,
    Varies,
    arguments,
    aten,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    shape_of,
    token_axes,
    value_of,
    varies,
)
from attnrewrite.ir.program import Program

_TRIAL_LENGTHS = (7, 11, 13, 17, 19, 23)
_ROUTING = ("sort", "argsort", "histc", "bincount", "index", "index_add", "index_put", "index_copy", "one_hot")
_OURS = (ops.attention, ops.rope, ops.expand_heads)
_ROW_OPERAND = {aten.linear.default: 0, aten.matmul.default: 0, aten.addmm.default: 1, aten.embedding.default: 1}

Run = int
"""How many neighbouring entries of a token axis belong to one token. An axis can hold several entries a token,
either side by side (a run of that many) or in repeats of the whole sequence (a run of 1)."""


def check_tokenwise(program: Program) -> None:
    runs: dict[Node, Run] = {}
    tried: dict[str, Run | None] = {}
    for node in program.graph.nodes:
        if node.op == "output" or varies(node) is not Varies.WITH_TOKENS:
            continue
        shapes = [tuple(tensor.shape) for tensor in _tensors(value_of(node))]
        if any(len(token_axes(shape)) > 1 for shape in shapes):
            raise Unexplained(
                node, "it relates tokens to each other, and is not part of any attention that a rule knows"
            )
        run = _known_run(node, runs) if shapes and all(map(_has_one_token_axis, shapes)) else 0
        if run is None:
            signature = repr((node.target, map_arg((node.args, node.kwargs), lambda used: _signature(used, runs))))
            if signature not in tried:
                tried[signature] = _trial(program, node, runs)
            run = tried[signature]
        if not run:
            raise Unexplained(node, "it mixes tokens, or depends on their number", routing=op_name(node) in _ROUTING)
        runs[node] = run


def _tensors(value: Any) -> list[Tensor]:
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if isinstance(item, Tensor)]


def _has_one_token_axis(shape: Sequence[int]) -> bool:
    axes = token_axes(shape)
    return len(axes) == 1 and shape[axes[0]] % TOKENS == 0


def _signature(node: Node, runs: dict[Node, Run]) -> Any:
    return value_of(node), runs.get(node), node.name if _is_used_as_it_is(node) else None


def _is_used_as_it_is(node: Node) -> bool:
    """Trials keep constant indices and masks, since their values decide what mixes."""
    return is_tensor(node) and varies(node) is Varies.NEVER and not value_of(node).is_floating_point()


def _known_run(node: Node, runs: dict[Node, Run]) -> Run | None:
    """The run of ops that need no trial, among them all that read large weights."""
    if node.op != "call_function" or node.target in _OURS:
        return 1
    moving = [used for used in node.all_input_nodes if used in runs]
    if op_name(node) == "getitem" or node.target is ops.routed_linear:
        return runs[moving[0]] if len({runs[used] for used in moving}) == 1 else 0
    others = [used for used in node.all_input_nodes if used not in runs]
    if is_pointwise(node) and all(map(is_tensor, others)) and len({runs[used] for used in moving}) == 1:
        return runs[moving[0]] if torch.Tag.nondeterministic_seeded not in node.target.tags else 0  # type: ignore[union-attr]
    if node.target in _ROW_OPERAND and all(varies(used) <= Varies.WITH_WEIGHTS for used in others):
        rows = operand(node, _ROW_OPERAND[node.target])
        by_row = node.target is aten.embedding.default or not token_axes(shape_of(rows)[-1:])
        if moving == [rows] and by_row:
            return runs[rows]
    return None


def _trial(program: Program, node: Node, runs: dict[Node, Run]) -> Run | None:
    """Run the op on random inputs, whole and then one token at a time, and find the run for which both agree."""
    if not all(_has_one_token_axis(shape_of(used)) for used in node.all_input_nodes if _follows_tokens(used)):
        return None
    # A roll by a multiple of the length would go unseen.
    numbers = [
        number for number in tree_leaves([*node.args, *node.kwargs.values()]) if isinstance(number, int) and number
    ]
    length = next((length for length in _TRIAL_LENGTHS if all(number % length for number in numbers)), 29)
    evaluate = Evaluator(program, length)
    whole = {
        used: evaluate(used) if _is_used_as_it_is(used) else random_like(value_of(used), length, seed)
        for seed, used in enumerate(node.all_input_nodes)
        if is_tensor(used)
    }
    if op_name(node) in ("gather", "scatter") and shape_of(operand(node))[arguments(node)["dim"]] == 1:
        whole[operand(node, 2)].zero_()  # A router with one group of experts has only one valid index.

    def call(tensors: dict[Node, Tensor], length: int) -> list[Tensor]:
        sizes = Evaluator(program, length)
        return _tensors(
            call_on_cpu(node, *map_arg((node.args, node.kwargs), lambda n: tensors[n] if n in tensors else sizes(n)))
        )

    try:
        together = call(whole, length)
        alone = [
            call({used: _token(x, shape_of(used), runs.get(used, 1), token, length) for used, x in whole.items()}, 1)
            for token in range(length)
        ]
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None
    shapes = [tuple(tensor.shape) for tensor in _tensors(value_of(node))]
    entries = math.gcd(*(shape[token_axes(shape)[0]] // TOKENS for shape in shapes))
    for run in (run for run in range(entries, 0, -1) if entries % run == 0):
        if all(
            _same(_token(full, shape, run, token, length), single)
            for token, singles in enumerate(alone)
            for full, shape, single in zip(together, shapes, singles, strict=True)
        ):
            return run
    return None


def _follows_tokens(node: Node) -> bool:
    return is_tensor(node) and bool(token_axes(shape_of(node)))


def _token(tensor: Tensor, shape: Sequence[int], run: Run, token: int, length: int) -> Tensor:
    """The entries that belong to one token."""
    for axis in token_axes(shape):
        by_token = torch.unflatten(tensor, axis, (-1, length, run))
        return by_token.select(axis + 1, token).flatten(axis, axis + 1).contiguous()
    return tensor


def _same(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    tolerance = max(1e-4, 2 * torch.finfo(a.dtype).eps)
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
