"""Checks that, attention and mixers apart, every op treats each token by itself. Only then is a cache enough."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.capture.convert import Unexplained
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator, call_on_cpu, random_like
from attnrewrite.ir.nodes import (
    TOKENS,
    Operands,
    Varies,
    arguments,
    aten,
    describe,
    grows,
    is_pointwise,
    is_random,
    is_tensor,
    named_axes,
    op_name,
    operand,
    shape_of,
    size_at,
    token_axes,
    token_axes_of,
    value_of,
    varies,
)
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import tree_leaves

_SHAPES = ("reshape", "permute", "expand", "repeat", "tile", "repeat_interleave", "slice", "cat", "stack", "full")
"""These lay values out, so they may be given the length as a size, and may join or part the entries of tokens."""
_ROUTING = ("sort", "argsort", "histc", "bincount", "index", "index_add", "index_put", "index_copy", "one_hot")
_TOKEN_OPERAND = {
    aten.linear.default: "input",
    aten.matmul.default: "self",
    aten.addmm.default: "mat1",
    aten.mm.dtype: "self",
    aten.addmm.dtype: "mat1",
    aten.embedding.default: "indices",
}

Run = int
"""How many neighbouring entries of a token axis belong to one token. An axis can hold several entries a token,
either side by side (a run of that many) or in repeats of the whole sequence (a run of 1)."""


def check_tokenwise(program: Program, kind: Varies = Varies.WITH_TOKENS) -> None:
    """Checks the tensors made from the tokens, or else those made from lifted positions."""
    runs: dict[Node, Run] = {}
    tried: dict[str, Run | None] = {}
    for node in program.graph.nodes:
        if node.op == "output" or node.target is ops.tap:
            continue
        if is_random(node) and op_name(node) != "scaled_dot_product_attention":
            raise Unexplained(node, "it draws random numbers")
        shapes = [tuple(tensor.shape) for tensor in _tensors(value_of(node))]
        if varies(node) is not kind or (kind is Varies.WITH_POSITION and not shapes):
            continue
        if any(len(token_axes(shape)) > 1 for shape in shapes):
            raise Unexplained(
                node, "it relates tokens to each other, and is not part of any attention that a rule knows"
            )
        if op_name(node) == "cat" and (added := sum(size_at(size, 0) for size in shapes[0] if grows(size))) > 0:
            raise Unexplained(
                node, f"it adds {added} entries to the tokens, as a shift or a prefix of virtual tokens does"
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
    """The run of ops that need no trial, among them all that read large weights. 0 if the op is sure to mix."""
    if node.op != "call_function" or node.target in (ops.attention, ops.groups, ops.choose):
        return 1
    moving = [used for used in node.all_input_nodes if used in runs]
    if node.target in ops.MIXERS:
        return int(shape_of(node)[:2] == (1, TOKENS))
    traits = ops.TRAITS.get(node.target)
    if traits and traits.mixes_tokens:
        return 0
    if traits or op_name(node) == "getitem":
        return runs[moving[0]] if len({runs[used] for used in moving}) == 1 else 0
    others = [used for used in node.all_input_nodes if used not in runs]
    reads_length = not all(map(is_tensor, others))
    if op_name(node) not in _SHAPES and (reads_length or _works_along_tokens(node)):
        return 0
    if op_name(node) == "full" and isinstance(Operands(node).fill_value, Node):
        return 0
    if is_pointwise(node) and len({runs[used] for used in moving}) == 1:
        return runs[moving[0]]
    if node.target in _TOKEN_OPERAND and all(varies(used) <= Varies.WITH_WEIGHTS for used in others):
        tokens = arguments(node)[_TOKEN_OPERAND[node.target]]
        by_token = node.target is aten.embedding.default or not token_axes(shape_of(tokens)[-1:])
        if moving == [tokens] and by_token:
            return runs[tokens]
    return None


def _works_along_tokens(node: Node) -> bool:
    first = shape_of(node.all_input_nodes[0]) if node.all_input_nodes else ()
    return bool(first) and any(grows(first[axis]) for axis in named_axes(node))


def _trial_length(program: Program, node: Node) -> int:
    """A prime past every number that could be a distance between tokens, such as a padding or a dilation."""
    numbers = [abs(number) for number in tree_leaves([*node.args, *node.kwargs.values()]) if isinstance(number, int)]
    if getattr(node.target, "namespace", "aten") != "aten":
        program.limit_to_trial(program.trial_length, describe(node))  # Nothing is known of another library's op.
        return int(sympy.nextprime(program.trial_length))
    if op_name(node) in (*_SHAPES, "layer_norm", "rms_norm", "one_hot", "embedding") or named_axes(node):
        divides_none = (n for n in sympy.primerange(7, 2**10) if all(number % n for number in numbers if number))
        return int(next(divides_none))
    if (farthest := max(numbers, default=0)) > program.trial_length:
        raise Unexplained(node, f"it may relate tokens as far as {farthest:,} apart", routing=True)
    return int(sympy.nextprime(2 * farthest + 6))


def _trial(program: Program, node: Node, runs: dict[Node, Run]) -> Run | None:
    """Run the op on random inputs, whole and then one token at a time, and find the run for which both agree."""
    if not all(_has_one_token_axis(shape_of(used)) for used in node.all_input_nodes if token_axes_of(used)):
        return None
    length = _trial_length(program, node)
    tokens = sorted({*range(0, length, length // 32 + 1), length - 1})
    evaluate = Evaluator(program, length)
    whole = {
        used: evaluate(used) if _is_used_as_it_is(used) else random_like(value_of(used), length, seed)
        for seed, used in enumerate(node.all_input_nodes)
        if is_tensor(used)
    }
    if op_name(node) in ("gather", "scatter") and shape_of(operand(node))[arguments(node)["dim"]] == 1:
        whole[Operands(node).index].zero_()  # A router with one group of experts has only one valid index.

    def call(tensors: dict[Node, Tensor], length: int) -> list[Tensor]:
        sizes = Evaluator(program, length)
        return _tensors(call_on_cpu(node, lambda used: tensors[used] if used in tensors else sizes(used)))

    try:
        together = call(whole, length)
        alone = [
            call({used: _token(x, shape_of(used), runs.get(used, 1), token, length) for used, x in whole.items()}, 1)
            for token in tokens
        ]
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None
    shapes = [tuple(tensor.shape) for tensor in _tensors(value_of(node))]
    entries = math.gcd(*(shape[token_axes(shape)[0]] // TOKENS for shape in shapes))
    for run in (run for run in range(entries, 0, -1) if entries % run == 0):
        if all(
            _same(_token(full, shape, run, token, length), single)
            for token, singles in zip(tokens, alone, strict=True)
            for full, shape, single in zip(together, shapes, singles, strict=True)
        ):
            return run
    return None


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
