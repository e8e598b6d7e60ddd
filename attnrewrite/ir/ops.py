"""Our ops, registered with torch.library so that a graph runs as it is after any pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.ir import reference
from attnrewrite.ir.specs import AttentionSpec


def _define(
    function: Callable[..., Any], shape: Callable[..., Any] | None = None, mutates: tuple[str, ...] = ()
) -> Any:
    # Not custom_op, which in torch 2.11 fails on a call that leaves out an optional argument that it may mutate.
    name = f"attnrewrite::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, shape or function)
    return getattr(torch.ops.attnrewrite, function.__name__).default


def _attention_shape(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])


attention = _define(reference.attention, _attention_shape, mutates=("clipped",))
observe = _define(reference.observe, lambda *_, **__: None, mutates=("largest",))
append = _define(reference.append, lambda *_: None, mutates=("stores",))
rope = _define(reference.rope)
angles = _define(reference.angles)
expand_heads = _define(reference.expand_heads)
absmax_scale = _define(reference.absmax_scale)
quantize = _define(reference.quantize, lambda x, *_: x.new_empty(x.shape, dtype=reference.FP8), mutates=("clipped",))
all_reduce = _define(reference.all_reduce, torch.empty_like)
routed_linear = _define(reference.routed_linear, lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]))


def spec_of(node: Node) -> AttentionSpec:
    return AttentionSpec.loads(str(node.args[3]))


def update_spec(node: Node, **changes: Any) -> None:
    node.update_arg(3, replace(spec_of(node), **changes).dumps())
