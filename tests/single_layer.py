"""One attention with no model around it: q, k and v come in side by side, as the graph's embeddings."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import fx

from attnrewrite.expr.variants import Standard
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, Varies, aten
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL, AttentionSpec
from attnrewrite.passes.buckets import Buckets, InsertCache
from attnrewrite.passes.fp8 import Quantize
from attnrewrite.passes.logits import SelectLogits
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.runtime.runner import Runner


def make_spec(
    heads=4, kv_heads=2, size=16, value_size=None, span=None, native_window=FULL, native_block=FULL, **fields
):
    """`mask` and `score`, if given, take the place of the standard ones."""
    bias = {name: fields.pop(name) for name in ("softcap", "slopes", "rounded_slopes_gain") if name in fields}
    standard = Standard(native_window, native_block, **bias)
    defaults = {"mask": standard.mask, "score": standard.score} | ({"spans": (span,) * heads} if span else {})
    return AttentionSpec(0, heads, kv_heads, size, value_size or size, size**-0.5, **defaults | fields)


def with_latent(spec, size, shared):
    """A key's last `shared` channels are then the same for all heads."""
    return replace(spec, latent_size=size, shared_keys=(spec.key_size - shared, spec.key_size))


def latent_weights(spec, dtype):
    """The key weight and the value weight, as views of one tensor."""
    sizes, generator = [spec.shared_keys[0], spec.value_size], torch.Generator().manual_seed(1)
    both = torch.randn(spec.kv_heads, sum(sizes), spec.latent_size, generator=generator) * spec.latent_size**-0.5
    return both.to(dtype).split(sizes, 1)


def widths(spec):
    if spec.latent_size:
        return [spec.heads * spec.key_size, spec.absorbed.key_size]
    return [spec.heads * spec.key_size, spec.kv_heads * spec.key_size, spec.kv_heads * spec.value_size]


def head_counts(spec):
    return (spec.heads, 1) if spec.latent_size else (spec.heads, spec.kv_heads, spec.kv_heads)


def single_layer(
    spec,
    backend,
    dtype=torch.float32,
    device="cpu",
    fp8=None,
    sink_logits=None,
    rope=None,
    fuse=False,
    kv=None,
    **buckets,
):
    graph = fx.Graph()
    tokens = graph.placeholder("inputs_embeds")
    tokens.meta.update(
        val=torch.empty(1, TOKENS, sum(widths(spec)), dtype=dtype, device="meta"), varies=Varies.WITH_TOKENS
    )
    program = Program(graph, {}, torch.device(device), 20)
    edit = Editor(program, output := graph.output(tokens))
    edit.emit_known(TOKENS, aten.sym_size.int, tokens, 1)
    positions = edit.add_input("positions", [TOKENS], torch.int64, Varies.WITH_POSITION)

    first, heads = 0, []
    for width, count in zip(widths(spec), head_counts(spec), strict=True):
        part = edit.emit(aten.slice.Tensor, tokens, 2, first, first := first + width)
        heads.append(edit.permute(edit.reshape(part, [1, TOKENS, count, width // count]), [0, 2, 1, 3]))
    extras = {} if sink_logits is None else {"sink_logits": edit.constant("sinks", sink_logits)}
    if spec.distances:
        repeats = [1, 1, 1, spec.distances // spec.key_size]
        extras["distance_bias"] = edit.emit(aten.repeat.default, edit.cast(heads[0], torch.float32), repeats)
    if rope:
        angles = edit.emit(ops.angles, positions, edit.constant("frequencies", torch.ones(spec.key_size).double()))
        cos, sin = (edit.cast(edit.emit(wave, angles), dtype) for wave in (aten.cos.default, aten.sin.default))
        extras |= {"sink_query": edit.emit(ops.rope, heads[0], sin, cos, rope)} if spec.cache_positions else {}
        rotated = 1 if spec.latent_size else 2
        heads[:rotated] = (edit.emit(ops.rope, x, cos, sin, rope) for x in heads[:rotated])
    if spec.latent_size:
        heads.append(heads[1])
        for name, weight in zip(("key_weight", "value_weight"), latent_weights(spec, dtype), strict=True):
            extras[name] = edit.constant(name, weight)
    out = edit.emit(ops.attention, *heads, spec.dumps(), **extras)
    output.args = (edit.reshape(edit.permute(out, [0, 2, 1, 3]), [1, TOKENS, spec.heads * spec.value_size]),)
    planned = apply_passes(program, [InsertCache(), SelectLogits(), *filter(None, [fp8 and Quantize((fp8,)), kv])])
    return Runner(planned, backend, Buckets(**buckets), fuse)


def random_qkv(spec, batch, length, dtype=torch.float32):
    return torch.randn(batch, length, sum(widths(spec)), generator=torch.Generator().manual_seed(0)).to(dtype)


def pool_of(stores, pages):
    """What a step reads of a pool."""
    return SimpleNamespace(tensors=stores, pages=pages, state_indices=[])


def feed(runner, qkv, sizes, cache=None):
    cache = cache or runner.new_cache(len(qkv))
    return torch.cat([runner(piece, None, cache).cpu() for piece in qkv.split(sizes, 1)], 1)


def in_heads(spec, qkv):
    """q, k and v in float64, each [batch, heads, tokens, size]."""
    if spec.latent_size:
        q, latents, shared = qkv.double().split([widths(spec)[0], spec.latent_size, spec.shared_size], -1)
        k, v = (torch.einsum("btl,hcl->bthc", latents, x.double()) for x in latent_weights(spec, qkv.dtype))
        k = torch.cat([k, shared[:, :, None].expand(-1, -1, spec.kv_heads, -1)], -1)
        qkv, spec = torch.cat([q, k.flatten(2), v.flatten(2)], -1), replace(spec, latent_size=0, shared_keys=())
    parts = zip(qkv.double().split(widths(spec), -1), head_counts(spec), strict=True)
    return [x.unflatten(-1, (n, -1)).transpose(1, 2).repeat_interleave(spec.heads // n, 1) for x, n in parts]


def dense(spec, qkv, sink_logits=None, mask_mod=None, score_mod=None, rounded=None, reads_rounded=lambda t, j: j < 0):
    """The same in float64, from the definition, with absolute positions. The two mods are as FlexAttention's.

    Where `reads_rounded` holds for a query and a key, the key and the value come from `rounded`.
    """
    (q, k, v), own = in_heads(spec, qkv), spec.standard
    _, other_k, other_v = in_heads(spec, qkv if rounded is None else rounded)
    h, t, j = torch.arange(spec.heads)[:, None, None], torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])
    is_rounded = reads_rounded(t, j)
    scores = torch.where(is_rounded, q @ other_k.mT, q @ k.mT) * spec.scale
    if score_mod:
        scores = score_mod(scores, None, h, t, j).double().expand_as(scores)
    else:
        scores = own.softcap * (scores / own.softcap).tanh() if own.softcap else scores
        scores = scores - torch.tensor(own.slopes or [0.0])[:, None, None] * (t - j)
    seen = (j <= t) & ((j < spec.sinks) | (t - j < torch.tensor(spec.spans or [len(j)])[:, None, None]))
    seen = seen & (mask_mod(None, h, t, j) if mask_mod else (t - j < own.window) & (t // own.block == j // own.block))
    scores = torch.where(seen, scores, -torch.inf)
    column = torch.full((spec.heads,), -1e300, dtype=torch.float64) if sink_logits is None else sink_logits.double()
    weights = torch.cat([scores, column[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return ((weights * ~is_rounded) @ v + (weights * is_rounded) @ other_v).transpose(1, 2).flatten(2)
