"""Our ops and their traits. They are registered with torch.library, so a graph runs as it is after any pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.ir import choosing, codecs, packed, recurrences, reference
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.specs import AttentionSpec, ChoiceSpec, Retention, Spec
from attnrewrite.support.torch_private import schema_of

NAMESPACE = "attnrewrite"


@dataclass(frozen=True)
class Traits:
    """What the rest of the compiler needs to know of an op. Each default is the cautious one."""

    definition: Callable[..., Any]
    """The plain function that says what the op computes."""
    writes: tuple[str, ...] = ()
    """The operands that it changes in place."""
    mixes_tokens: bool = True
    """Whether one token's result may depend on another token."""
    waits_for_host: bool = True
    """Whether a backend may have to wait for the host in it, which a recorded decode step cannot do."""
    shards: Literal["heads", "elements", "outputs"] | None = None
    """What ranks can divide among them: the heads of [1, heads, tokens, size], the elements along any axis but the
    last, or the outputs of a weight [..., outputs, inputs] that is the second operand. With None, nothing."""


TRAITS: dict[Any, Traits] = {}


def _define(
    definition: Callable[..., Any],
    shape: Callable[..., Any] | None = None,
    run: Callable[..., Any] | None = None,
    **declared: Any,
) -> Any:
    """`run` takes the definition's place when the op itself is called, and is never traced."""
    # Not custom_op, which in torch 2.11 fails on a call that leaves out an optional argument that it may mutate.
    name, traits = f"{NAMESPACE}::{definition.__name__}", Traits(definition, **declared)
    torch.library.define(name, torch.library.infer_schema(definition, mutates_args=traits.writes))
    torch.library.impl(name, "default", run or definition)
    torch.library.register_fake(name, shape or definition)
    op = getattr(torch.ops.attnrewrite, definition.__name__).default
    TRAITS[op] = traits
    return op


def _attention_shape(q: Tensor, k: Tensor, v: Tensor, spec: str, *_: Any, **__: Any) -> Tensor:
    layer = AttentionSpec.loads(spec)
    return q.new_empty(*q.shape[:3], layer.value_size if layer.latent_size else v.shape[3])


def _product_shape(x: Tensor, codes: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[-2])


def _weight_shape(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype, zeros: Tensor | None = None) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], codes.shape[-1] * 8 // bits, dtype=dtype)


def _encoded_shape(x: Tensor, codec: str) -> list[Tensor]:
    """From one real vector, since a user's codec may hold tables that do not mix with meta tensors."""
    parts = codecs.encode(_one_vector(x), codec)
    return [x.new_empty(*x.shape[:-1], part.shape[-1], dtype=part.dtype) for part in parts]


def _decoded_shape(parts: Sequence[Tensor], codec: str) -> Tensor:
    size = codecs.decode(list(map(_one_vector, parts)), codec).shape[-1]
    return parts[0].new_empty(*parts[0].shape[:-1], size, dtype=torch.float32)


def _one_vector(x: Tensor) -> Tensor:
    return torch.zeros(1, 1, 1, x.shape[-1], dtype=x.dtype, device="cpu")


def _groups_shape(x: Tensor, size: int, span: int, *_: Any, **__: Any) -> list[Tensor]:
    """The axis of groups passes for one of tokens, since it too grows with their number."""
    return [x.new_empty(*x.shape[:3], span, x.shape[3]), x.new_empty(x.shape[2], dtype=torch.int64)]


def _chosen_shape(q: Tensor, summaries: Tensor, spec: str, *_: Any, **__: Any) -> Tensor:
    choice = ChoiceSpec.loads(spec)
    return q.new_empty(1, choice.choosers, q.shape[2], choice.keep + 1, dtype=torch.int64)


def _top_keys_shape(scores: Tensor, spec: str) -> Tensor:
    choice = ChoiceSpec.loads(spec)
    return scores.new_empty(
        *scores.shape[:-1], (choice.keep + 1) * (1 if choice.of_pooled else choice.page), dtype=torch.int64
    )


def _numbers_shape(k: Tensor, *_: Any, **__: Any) -> Tensor:
    return k.new_empty(*k.shape[:3], 1, dtype=torch.int32)


def _nothing(*_: Any, **__: Any) -> None:
    return None


_PLAIN: dict[str, Any] = {"mixes_tokens": False, "waits_for_host": False}
_MIXER: dict[str, Any] = {"writes": ("state",), "waits_for_host": False}

attention = _define(reference.attention, _attention_shape, writes=("clipped",), waits_for_host=False, shards="heads")
observe = _define(reference.observe, _nothing, writes=("largest",))
append = _define(reference.append, _nothing, writes=("stores",), waits_for_host=False)
rope = _define(reference.rope, None, shards="elements", **_PLAIN)
angles = _define(reference.angles, None, **_PLAIN)
expand_heads = _define(reference.expand_heads, None, shards="heads", **_PLAIN)
dropout = _define(reference.dropout, None, **_PLAIN)
tap = _define(reference.tap, _nothing, **_PLAIN)
absmax_scale = _define(codecs.absmax_scale, None, **_PLAIN)
quantize = _define(codecs.quantize, lambda x, *_: x.new_empty(x.shape, dtype=codecs.FP8), writes=("clipped",), **_PLAIN)
encode = _define(codecs.encode, _encoded_shape, **_PLAIN)
decode = _define(codecs.decode, _decoded_shape, **_PLAIN)
all_reduce = _define(reference.all_reduce, torch.empty_like, mixes_tokens=False)
routed_linear = _define(reference.routed_linear, _product_shape, shards="outputs", **_PLAIN)
unpack_weight = _define(packed.unpack_weight, _weight_shape, packed.unpack_in_slabs, **_PLAIN)
packed_linear = _define(packed.packed_linear, _product_shape, **_PLAIN)
packed_routed_linear = _define(packed.packed_routed_linear, _product_shape, **_PLAIN)
round_to_fp8 = _define(packed.round_to_fp8, torch.empty_like, **_PLAIN)
PACKED_PRODUCTS = (packed_linear, packed_routed_linear)
causal_conv = _define(recurrences.causal_conv, lambda x, *_, **__: x.new_empty(x.shape), **_MIXER)
scan = _define(recurrences.scan, lambda q, k, v, *_, **__: v.new_empty(v.shape), **_MIXER)
MIXERS = (causal_conv, scan)
"""The ops that mix tokens through a state of fixed size."""
groups = _define(choosing.groups, _groups_shape, waits_for_host=False)
summarize = _define(choosing.summarize, None, **_PLAIN)
choose = _define(choosing.choose, _chosen_shape, waits_for_host=False)
top_keys = _define(choosing.top_keys, _top_keys_shape)
token_numbers = _define(choosing.token_numbers, _numbers_shape, waits_for_host=False)
CHOOSING = (groups, choose, token_numbers)
"""The ops beside attention that know where a step's tokens lie in their rows."""
SPECS: dict[Any, type[Spec]] = {
    attention: AttentionSpec,
    observe: AttentionSpec,
    append: Retention,
    choose: ChoiceSpec,
    top_keys: ChoiceSpec,
}


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == NAMESPACE


def only_writes(node: Node) -> bool:
    """Whether the node is a call of an op with no result, which is there for its effect and must not be removed."""
    schema = schema_of(node.target)
    return schema is not None and not schema.returns and (schema.is_mutable or is_ours(node))


def waits_for_host(node: Node) -> bool:
    """Modules, users' codecs and other libraries' ops declare nothing, so they may."""
    if node.target in (encode, decode):
        return not codec_of(node).is_built_in
    if node.target in TRAITS:
        return TRAITS[node.target].waits_for_host
    return node.op == "call_module" or getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def codec_of(node: Node) -> codecs.Codec:
    """That of an `encode` or a `decode`."""
    return codecs.CODECS[Operands(node).codec]


class Stored(NamedTuple):
    """What is behind an attention's keys or values."""

    codec: codecs.Codec | None
    parts: list[Node]


def stored(node: Node) -> Stored:
    return Stored(codec_of(node), list(Operands(node).parts)) if node.target is decode else Stored(None, [node])


def spec_of(node: Node) -> AttentionSpec:
    return AttentionSpec.loads(Operands(node).spec)


def choice_of(node: Node) -> ChoiceSpec:
    return ChoiceSpec.loads(Operands(node).spec)


def update_spec(node: Node, **changes: Any) -> None:
    Operands(node).spec = replace(spec_of(node), **changes).dumps()
