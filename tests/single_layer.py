"""One attention with no model around it: q, k and v come in side by side, as the graph's embeddings."""

import torch
from torch import fx

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, Varies, aten
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.passes.fp8 import Quantize
from attnrewrite.plan import Buckets
from attnrewrite.planner import EXACT_PASSES, apply_passes
from attnrewrite.runtime.runner import Runner


def make_spec(heads=4, kv_heads=2, size=16, value_size=None, span=None, **fields):
    spans = {"spans": (span,) * heads} if span else {}
    return AttentionSpec(0, heads, kv_heads, size, value_size or size, size**-0.5, **spans | fields)


def widths(spec):
    return [spec.heads * spec.key_size, spec.kv_heads * spec.key_size, spec.kv_heads * spec.value_size]


def single_layer(
    spec, backend, dtype=torch.float32, device="cpu", fp8=None, sink_logits=None, rope=None, fuse=False, **buckets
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
    for width, count in zip(widths(spec), (spec.heads, spec.kv_heads, spec.kv_heads), strict=True):
        part = edit.emit(aten.slice.Tensor, tokens, 2, first, first := first + width)
        heads.append(edit.permute(edit.reshape(part, [1, TOKENS, count, width // count]), [0, 2, 1, 3]))
    extras = {} if sink_logits is None else {"sink_logits": edit.constant("sinks", sink_logits)}
    if rope:
        angles = edit.emit(ops.angles, positions, edit.constant("frequencies", torch.ones(spec.key_size).double()))
        cos, sin = (edit.cast(edit.emit(wave, angles), dtype) for wave in (aten.cos.default, aten.sin.default))
        extras |= {"sink_query": edit.emit(ops.rope, heads[0], sin, cos, rope)} if spec.cache_positions else {}
        heads[:2] = (edit.emit(ops.rope, x, cos, sin, rope) for x in heads[:2])
    out = edit.emit(ops.attention, *heads, spec.dumps(), **extras)
    output.args = (edit.reshape(edit.permute(out, [0, 2, 1, 3]), [1, TOKENS, spec.heads * spec.value_size]),)
    planned = apply_passes(program, [*EXACT_PASSES, *([Quantize((fp8,))] if fp8 else [])])
    return Runner(planned, backend, Buckets(**buckets), fuse)


def random_qkv(spec, batch, length, dtype=torch.float32):
    return torch.randn(batch, length, sum(widths(spec)), generator=torch.Generator().manual_seed(0)).to(dtype)


def feed(runner, qkv, sizes, cache=None):
    cache = cache or runner.new_cache(len(qkv))
    return torch.cat([runner(piece, None, cache).cpu() for piece in qkv.split(sizes, 1)], 1)


def dense(spec, qkv, sink_logits=None):
    """The same in float64, from the definition, with absolute positions."""
    counts = (spec.heads, spec.kv_heads, spec.kv_heads)
    parts = zip(qkv.double().split(widths(spec), -1), counts, strict=True)
    q, k, v = (x.unflatten(-1, (n, -1)).transpose(1, 2).repeat_interleave(spec.heads // n, 1) for x, n in parts)
    t, j = torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])
    scores = q @ k.mT * spec.scale
    scores = spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores
    scores = scores - torch.tensor(spec.slopes or [0.0])[:, None, None] * (t - j)
    seen = (j <= t) & ((j < spec.sinks) | (t - j < torch.tensor(spec.spans or [len(j)])[:, None, None]))
    seen &= (t - j < spec.native_window) & (t // spec.native_chunk == j // spec.native_chunk)
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sink_logits is None else sink_logits.double().exp()[:, None, None])
    return (weights / total @ v).transpose(1, 2).flatten(2)
