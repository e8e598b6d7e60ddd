"""Reads from the graph what each kernel takes, pulling RoPE and quantization into the kernel where it can."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from attnrewrite.backends.lowering import Lowering
from attnrewrite.backends.triton.latent import TritonLatent
from attnrewrite.backends.triton.launch import AppendCodes, Side, TritonAppend, TritonAttention
from attnrewrite.backends.triton.target import Target
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import FP8, Integers
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, dtype_of, operand, shape_of
from attnrewrite.ir.specs import StoreSpec

LARGEST_HEAD = 512
LARGEST_LATENT = 512 + 64


def attention_call(
    lowering: Lowering, node: Node, target: Target
) -> tuple[TritonAttention | TritonLatent, dict[str, Node]]:
    program = lowering.program
    spec = ops.spec_of(node)
    dtype = dtype_of(node)
    if spec.values_in_keys:
        _check_latent(spec.value_size, spec.held_key_size)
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
    if spec.latent_size:
        return _latent_call(lowering, node, target)
    extras: Any = node.kwargs
    given = Operands(node)
    editor = Editor(program, node)
    pairing, pointers = _unrotated(editor, given.q, "Q")
    if "sink_query" in extras:
        pointers |= _unrotated(editor, extras["sink_query"], "SinkQ")[1]
    pointers |= {"K": given.k, "V": given.v}
    names = {
        "k_scale": "KScale",
        "v_scale": "VScale",
        "q_scale": "QScale",
        "sink_logits": "SinkLogits",
        "clipped": "Clipped",
        "k_exact": "ExactK",
        "v_exact": "ExactV",
    }
    pointers |= {pointer: extras[name] for name, pointer in names.items() if name in extras}
    keys, values = (_side(pointers[name], pointers.get(f"{name}Scale")) for name in "KV")
    if isinstance(codec := lowering.codecs.get(node), Integers):
        keys, values = (Side(size, scales="ranges", bits=codec.bits) for size in (spec.held_key_size, spec.value_size))
    elif codec and spec.values_in_keys:
        keys, values = (replace(side, scales="on load") for side in (keys, values))
    store = lowering.store_specs[given.k]
    form: Any = "absorbed" if spec.values_in_keys else "plain"
    kernel = TritonAttention(spec, store, keys, values, pairing, [*pointers], dtype, target, program.device, form)
    return kernel, pointers


def _check_latent(size: int, shared: int) -> None:
    if Side(size).block + Side(shared).block > LARGEST_LATENT:
        raise BackendUnavailable(
            f"the Triton kernels take a latent of up to 512 channels with 64 shared ones, and this one has "
            f'{size} with {shared}. Use latent.mode = "expand", or backend = "torch".'
        )


def _latent_call(lowering: Lowering, node: Node, target: Target) -> tuple[TritonLatent, dict[str, Node]]:
    spec, given = ops.spec_of(node), Operands(node)
    _check_latent(spec.latent_size, spec.shared_size)
    operands = {name: getattr(given, name) for name in node.kwargs if name not in ("start", "count")}
    extras = [pointer for name, pointer in (("sink_query", "SinkQ"), ("sink_logits", "SinkLogits")) if name in operands]
    store, device = lowering.store_specs[given.k], lowering.program.device
    return TritonLatent(spec, store, extras, dtype_of(node), target, device), operands | {
        "q": given.q,
        "latents": given.k,
    }


def append_call(lowering: Lowering, node: Node, target: Target) -> tuple[Any, dict[str, Any]] | None:
    """None for the parts of a user's codec, whose bits a kernel that computes in float32 might not keep."""
    given = Operands(node)
    stores, chunks, spec = given.stores, given.chunks, StoreSpec.loads(given.spec)
    if chunks[0].target is operator.getitem and operand(chunks[0]).target is ops.encode:
        if type(ops.codec_of(operand(chunks[0]))) is not Integers:
            return None
        sizes = [shape_of(store)[-1] for store in stores[:2]]
        return AppendCodes(spec, sizes, target), {"stores": stores, "chunks": chunks}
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
    return TritonAppend(spec, sides, [*pointers], dtype_of(chunk), target), pointers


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
