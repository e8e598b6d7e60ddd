"""Reads from the graph what each kernel takes, pulling RoPE and quantization into the kernel where it can."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.backends.decoding import decode_first
from attnrewrite.backends.lowering import Lowering, operands
from attnrewrite.backends.triton.copier import CopyingAppend, TritonCopier
from attnrewrite.backends.triton.latent import TritonLatent
from attnrewrite.backends.triton.launch import POINTERS, Side, TritonAppend, TritonAttention
from attnrewrite.backends.triton.target import Target
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import FP8, Integers
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, dtype_of, operand, shape_of
from attnrewrite.ir.specs import AttentionSpec, Retention

LARGEST_HEAD = 512
LARGEST_LATENT = 512 + 64


def lower_attention(target: Target, lowering: Lowering, node: Node) -> None:
    spec, dtype, device = ops.spec_of(node), dtype_of(node), lowering.program.device
    refuse_unsupported(spec, dtype, target)
    step, given = decode_first(lowering, node), operands(node)
    store = lowering.store_specs[given["k"]]
    if spec.latent_size:
        _check_latent(spec.latent_size, spec.shared_size)
        extras = [POINTERS[name] for name in ("sink_query", "sink_logits") if name in given]
        return lowering.call(node, TritonLatent(spec, store, extras, dtype, target, device), step, **given)
    editor = Editor(lowering.program, node)
    pairing, pointers = _unrotated(editor, given.pop("q"), "Q")
    if "sink_query" in given:
        pointers |= _unrotated(editor, given.pop("sink_query"), "SinkQ")[1]
    pointers |= {pointer: given[name] for name, pointer in POINTERS.items() if name in given}
    keys, values = (_side(pointers[name], pointers.get(f"{name}Scale")) for name in "KV")
    if isinstance(codec := lowering.codecs.get(node), Integers):
        keys, values = (Side(size, scales="ranges", bits=codec.bits) for size in (spec.held_key_size, spec.value_size))
    elif codec and spec.values_in_keys:
        keys, values = (replace(side, scales="on load") for side in (keys, values))
    form: Any = "absorbed" if spec.values_in_keys else "plain"
    kernel = TritonAttention(spec, store, keys, values, pairing, [*pointers], dtype, target, device, form)
    lowering.call(node, kernel, step, **pointers)


def refuse_unsupported(spec: AttentionSpec, dtype: torch.dtype, target: Target, is_absorbed: bool = False) -> None:
    if spec.values_in_keys or is_absorbed:
        _check_latent(spec.value_size, spec.key_size - spec.value_size)
    elif max(spec.key_size, spec.value_size) > LARGEST_HEAD:
        raise BackendUnavailable(
            f'the Triton kernels take heads of up to {LARGEST_HEAD} channels. Use backend = "torch".'
        )
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise BackendUnavailable(f'the Triton kernels do not take {dtype}. Use backend = "torch".')
    if (spec.fp8_scores or spec.fp8_values) and not (target.native_fp8 or target.interpreted):
        raise BackendUnavailable(
            f"fp8.attention needs FP8 matmuls, which came with sm_89, and this card is sm_{target.capability}. "
            "fp8.kv alone works here."
        )


def _check_latent(size: int, shared: int) -> None:
    if Side(size).block + Side(shared).block > LARGEST_LATENT:
        raise BackendUnavailable(
            f"the Triton kernels take a latent of up to 512 channels with 64 shared ones, and this one has "
            f'{size} with {shared}. Use latent.mode = "expand", or backend = "torch".'
        )


def lower_append(target: Target, lowering: Lowering, node: Node) -> None:
    given = Operands(node)
    stores, chunks = given.stores, given.chunks
    is_encoded = chunks[0].target is operator.getitem and operand(chunks[0]).target is ops.encode
    if not is_encoded and dtype_of(chunks[0]).is_floating_point:
        _call_append(target, lowering, node, stores, chunks)
    elif is_encoded and type(ops.codec_of(operand(chunks[0]))) is Integers:
        # The graph has made the codes and their ranges, so each is a plain copy.
        codes = Editor(lowering.program, node).emit_known(None, ops.append, *node.args)
        _call_append(target, lowering, codes, stores[:2], chunks[:2])
        _call_append(target, lowering, node, stores[2:], chunks[2:])
    else:  # A kernel that computes in float32 might not keep the bits of an integer or of a user's codec.
        lowering.call(
            node, CopyingAppend(Retention.loads(given.spec), TritonCopier(target)), lowering.step, stores, chunks
        )


def _call_append(target: Target, lowering: Lowering, node: Node, stores: list[Node], chunks: list[Any]) -> None:
    pointers: dict[str, Any] = {}
    sides = []
    scale_stores = iter(stores[2:])
    for name, store, chunk in zip("KV", stores, chunks, strict=False):
        narrow = operand(chunk) if chunk.target is aten.to.dtype and dtype_of(operand(chunk)) == FP8 else chunk
        if narrow.target is ops.quantize:
            chunk, scale, *clipped = narrow.args
            pointers[f"{name}Scale"] = next(scale_stores) if scale in chunks else scale
            pointers |= dict(zip(["Clipped"], clipped, strict=False))
        pairing, sources = _unrotated(Editor(lowering.program, node), chunk, name)
        pointers |= sources | {f"{name}Store": store}
        sides.append(replace(_side(store, pointers.get(f"{name}Scale")), pairing=pairing))
    kernel = TritonAppend(lowering.store_specs[stores[0]], sides, [*pointers], dtype_of(chunk), target)
    lowering.call(node, kernel, lowering.step, **pointers)


def _side(store: Node, scale: Node | None) -> Side:
    scales = None if scale is None else "dynamic" if scale.op == "placeholder" else "static"
    return Side(shape_of(store)[-1], dtype_of(store) == FP8, scales)


def _unrotated(editor: Editor, node: Node, name: str) -> tuple[str | None, dict[str, Node]]:
    """The pairing and the inputs of the rope that made `node`, if one did; else the node itself."""
    order: Any = node.args[1] if node.target is aten.permute.default else None
    rope = operand(node) if order and order[-1] == len(order) - 1 else node
    if rope.target is not ops.rope or shape_of(operand(rope)) != shape_of(rope) or shape_of(operand(rope, 1))[-1] == 1:
        return None, {name: node}
    x = operand(rope) if rope is node else editor.permute(operand(rope), order)
    return str(rope.args[3]), {name: x, f"{name}Cos": operand(rope, 1), f"{name}Sin": operand(rope, 2)}
