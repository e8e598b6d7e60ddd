"""Traces a user's function of whole tensors, such as the rank or the summary of a `Select`."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from attnrewrite.errors import PlanError
from attnrewrite.ir.choosing import FUNCTIONS, TracedFunction
from attnrewrite.ir.nodes import is_random
from attnrewrite.support.torch_private import TRACING, schema_of, shape_guards, symbol_of, trace_for_any_sizes

_EXTREMES = (2, 1001, 2**24)
_TOLERANCE = 1e-4


class Argument(NamedTuple):
    """A tensor [heads, some, ...] whose second axis may have any size."""

    heads: int
    rest: tuple[int, ...]
    dtype: torch.dtype = torch.float32


class TracedPolicy(NamedTuple):
    key: str
    constants: tuple[Tensor, ...]
    """The tensors that the function read."""
    examples: list[Tensor]
    result: Tensor


def trace_policy(
    function: Callable[..., Any], title: str, arguments: Sequence[Argument], device: torch.device
) -> TracedPolicy:
    """The trace holds for any size of each argument's second axis."""
    fixed = {size for argument in arguments for size in (argument.heads, *argument.rest)}
    sizes = islice((int(size) for size in sympy.primerange(5, 2**10) if size not in fixed), len(arguments))
    generator = torch.Generator().manual_seed(0)
    drawn = (
        torch.randn(x.heads, size, *x.rest, generator=generator, dtype=torch.float32, device="cpu").to(device, x.dtype)
        for x, size in zip(arguments, sizes, strict=True)
    )
    try:
        with TRACING, torch.inference_mode(False), torch.no_grad():
            examples = list(drawn)
            if not isinstance(result := function(*map(Tensor.clone, examples)), Tensor):
                raise TypeError(f"it returned a {type(result).__name__}, and not a tensor")
            module = trace_for_any_sizes(lambda *given: function(*given), examples)
            if any((schema := schema_of(node.target)) and schema.is_mutable for node in module.graph.nodes):
                module = trace_for_any_sizes(lambda *given: function(*map(torch.clone, given)), examples)
    except Exception as error:  # Its code can raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise PlanError(f"{title} cannot be traced: {type(error).__name__}: {cause:.300}") from error
    if any(map(is_random, module.graph.nodes)):
        raise PlanError(f"{title} draws random numbers, so chunks would change the logits")
    _refuse_assumptions(module, title)
    constants = _lift_constants(module)
    key = f"function_{hashlib.sha256((module.code + title).encode()).hexdigest()[:32]}"
    FUNCTIONS[key] = TracedFunction(module, title)
    return TracedPolicy(key, constants, examples, result)


def check_parts(function: Callable[..., Any], traced: TracedPolicy, cuts: Sequence[slice], advice: str) -> None:
    """Cutting each argument's second axis must only cut the result, whose axes follow them. The trace must agree."""
    call, title = FUNCTIONS[traced.key]
    parts = [x[:, cut].clone() for x, cut in zip(traced.examples, cuts, strict=True)]
    expected = traced.result[(slice(None), *cuts)].float()
    for run in (lambda *given: call(*given, *traced.constants), function):
        try:
            with torch.no_grad():
                got = run(*map(Tensor.clone, parts)).float()
        except Exception as error:  # Its code can raise anything.
            shapes = " and ".join(str(list(x.shape)) for x in parts)
            raise PlanError(f"given {shapes}, {title} raised {type(error).__name__}: {error}") from error
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        if got.shape != expected.shape or not got.allclose(expected, 0, _TOLERANCE * scale, equal_nan=True):
            raise PlanError(f"{title} gives another result for a part of its input, so chunks would too. {advice}")


def _refuse_assumptions(module: fx.GraphModule, title: str) -> None:
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    symbols = [symbol_of(fake.shape[1]) for fake in fakes if isinstance(fake.shape[1], torch.SymInt)]
    for formula, _ in shape_guards(fakes[0]):
        if formula.free_symbols.isdisjoint(symbols):
            continue
        others = {symbol_of(size): size.node.hint for x in fakes for size in x.shape if isinstance(size, torch.SymInt)}
        for sizes in product(_EXTREMES, repeat=len(symbols)):
            if not isinstance(formula, sympy.Ne) and not formula.subs(others | dict(zip(symbols, sizes, strict=True))):
                raise PlanError(f"{title} works for some numbers of queries or pages only, or branches on them")


def _lift_constants(module: fx.GraphModule) -> tuple[Tensor, ...]:
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        constants.append(getattr(module, node.target))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    for node in graph.nodes:
        node.meta.clear()
        if node.target is torch.ops.aten.sym_size.int:  # vmap takes the method, and not the op.
            node.op, node.target = "call_method", "size"
    module.recompile()
    return tuple(constants)
