"""Inputs, and oracles that use none of the product's code."""

import contextlib
import io
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, PreTrainedTokenizerFast

from tests.tiny_models import VOCAB, tiny_model

ROOT = Path(__file__).parent.parent
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PATIENCE = 120
"""Seconds, so that a fault fails its test and does not hang it."""
CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)

shared_model = cache(tiny_model)
"""For tests that do not change the model."""


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def random_ids(batch, length, seed=0):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def own_logits(model, ids):
    return model(ids.to(model.device), use_cache=False).logits.float().cpu()


def real_cache_bytes(model, ids):
    """What each layer of the model's own cache holds after reading `ids`. Layers that hold nothing are left out."""
    result = model(ids, use_cache=True)
    own = result.get("cache", result.get("past_key_values"))
    layers = getattr(own, "self_attention_cache", own).layers if own is not None else []
    sizes = (sum(x.nbytes for x in tree_leaves(vars(layer)) if torch.is_tensor(x) and x.dim() > 1) for layer in layers)
    return [size for size in sizes if size]


def in_chunks(fast, ids, sizes, mask=None, cache=None):
    """Logits of `ids` fed through one cache in pieces of these sizes, then the rest in one."""
    cache = fast.new_cache(len(ids)) if cache is None else cache
    cuts = [cut for cut in torch.tensor(sizes).cumsum(0).tolist() if cut < ids.shape[1]]
    masks = [None] * (len(cuts) + 1) if mask is None else mask.tensor_split(cuts, 1)
    pieces = zip(ids.tensor_split(cuts, 1), masks, strict=True)
    return torch.cat([fast(piece, attention_mask=own, cache=cache).logits.float().cpu() for piece, own in pieces], 1)


def all_at_once(engine, requests):
    """The engine's thread waits until it has all of them, so that its steps do not depend on the threads' timing."""
    meeting = threading.Barrier(2, timeout=PATIENCE)
    engine._worker._orders.put(lambda: (meeting.wait(), meeting.wait()))
    meeting.wait()
    yield from requests
    meeting.wait()


def unwritten(store, slots, device):
    """The tensors of a store, full of what would spoil any result that read them."""
    return [torch.full((1, store.heads, slots, size), torch.nan, device=device).to(x) for _, size, x in store.parts]


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=0)


def gap(got, expected):
    """Infinite for a NaN, which `max` and `>` would pass over."""
    return float((got - expected).abs().nan_to_num(torch.inf, torch.inf).max())


def mean_kl(expected, got):
    expected, got = (logits.double().cpu().log_softmax(-1) for logits in (expected, got))
    return float((expected.exp() * (expected - got)).sum(-1).mean())


def kept_tokens_logits(model, row, step, sinks, size):
    """What a one-layer model says at `step`, given only the sinks and the window."""
    kept = [j for j in range(step + 1) if j < sinks or step - j < size]
    return own_logits(model, row[None, kept])[0, -1]


def dense_logits(model, ids, spans, sinks=0, store=lambda x: x):
    """The model under a window, by a float64 formula. `spans` is [layer][query head], None for full."""

    def within(layer):
        sizes = torch.tensor([span or ids.shape[1] for span in layer])
        return lambda b, h, q, k: (k < sinks) | (q - k < sizes[h])

    return modded_logits(model, ids, [within(layer) for layer in spans], store=store)


def modded_logits(model, ids, mask_mod=None, score_mod=None, store=lambda x: x):
    """The model with its attention replaced by a float64 formula.

    Each of the two functions is as FlexAttention's, or a list with one for each layer.
    """

    def attend(module, q, k, v, attention_mask, scaling, **_):
        mask, change = (mod[module.layer_idx] if isinstance(mod, list) else mod for mod in (mask_mod, score_mod))
        k, v = (store(x).double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        h, t, j = torch.arange(q.shape[1])[:, None, None], torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])
        seen = (j <= t) & mask(None, h, t, j) if mask else j <= t
        scores = (q.double() @ k.mT * scaling).cpu()
        scores = torch.where(seen, change(scores, None, h, t, j) if change else scores, -torch.inf)
        weights = torch.where(seen.any(-1, keepdim=True), scores.softmax(-1), 0)
        return (weights.to(v) @ v).to(q.dtype).transpose(1, 2), None

    AttentionInterface.register("dense_oracle", attend)
    with mock.patch.object(model.config, "_attn_implementation_internal", "dense_oracle"):
        return own_logits(model, ids)


def through_fp8(x, largest=448):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """259 ids: <pad>, <start>, <end>, then one for each byte."""
    names = ["<pad>", "<start>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = {"pad_token": "<pad>", "bos_token": "<start>", "eos_token": "<end>"}
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=chat_template, model_input_names=names, **specials
    )


def save_with_tokenizer(model, folder, chat_template=CHAT_TEMPLATE):
    model.save_pretrained(folder)
    byte_tokenizer(chat_template).save_pretrained(folder)
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def run_cli(*arguments, stdin=""):
    """The command line, in this process: starting another costs ten seconds of imports."""
    from attnrewrite.cli.app import main

    out, err, code = io.StringIO(), io.StringIO(), 0
    piped = io.TextIOWrapper(io.BytesIO(stdin.encode()), encoding="utf-8")
    with (
        mock.patch.object(sys, "argv", ["attnrewrite", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", piped),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    return Outcome(code, out.getvalue(), err.getvalue())
