"""Autocast and the default dtype change nothing, and float64 keeps its precision."""

import pytest
import torch
from torch import nn

import attnrewrite
from attnrewrite import InputError
from tests.helpers import assert_close, default_dtype, in_chunks, own_logits, random_ids, shared_model
from tests.plain_gpt import PlainGPT
from tests.tiny_models import VOCAB


class Rotary(nn.Module):
    """Its angles are made from integers with no dtype named, so they take the default one."""

    def __init__(self, window=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.qkv, self.head = nn.Embedding(VOCAB, 32), nn.Linear(32, 96), nn.Linear(32, VOCAB)
        self.register_buffer("rates", 100 ** -(torch.arange(4) / 4))
        self.window = window

    def forward(self, ids):
        x, places = self.embed(ids), torch.arange(ids.shape[1])
        q, k, v = self.qkv(2 * x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        angles = ((places / 4)[:, None] * self.rates).repeat(1, 2)
        q, k = (t * angles.cos() + torch.cat([-t[..., 4:], t[..., :4]], -1) * angles.sin() for t in (q, k))
        distance = places[:, None] - places
        seen = (distance >= 0) & (distance < self.window) if self.window else distance >= 0
        return self.head(x + nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2))


def test_autocast_changes_nothing():
    model, ids = shared_model("llama", num_hidden_layers=1), random_ids(1, 400)
    fast, expected, embedded = attnrewrite.compile(model), own_logits(model, ids), model.get_input_embeddings()(ids)
    rounded = model(inputs_embeds=embedded.bfloat16().float()).logits
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(in_chunks(fast, ids, [200, 1, 1]), expected)
        assert_close(fast(inputs_embeds=embedded.bfloat16()).logits, rounded)
        assert torch.is_autocast_enabled("cpu")
    with pytest.raises(InputError, match="has size 32, and the model's is 64"):
        fast(inputs_embeds=embedded[..., :32])


@pytest.mark.parametrize("kind", ["window", "alibi"])
def test_the_default_dtype_changes_nothing(kind):
    model, ids = Rotary(window=12) if kind == "window" else shared_model("bloom", n_head=32), random_ids(2, 400)
    fast, expected = attnrewrite.compile(model), model(ids) if kind == "window" else own_logits(model, ids)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        with default_dtype(dtype):
            logits = in_chunks(fast, ids, [130, 130, 1, 1])
        assert_close(logits, expected)


@pytest.mark.parametrize("kind", ["window", "softcap"])
def test_float64_stays_float64(kind):
    model = Rotary(window=40) if kind == "window" else PlainGPT(scores=lambda s: torch.tanh(s / 2) * 2)
    fast, ids = attnrewrite.compile(model.double()), random_ids(2, 150)
    cache = fast.new_cache(2)
    logits = torch.cat([fast(piece, cache=cache).logits for piece in ids.split([70, 1, 9, 70], 1)], 1)
    torch.testing.assert_close(logits, model(ids), atol=1e-12, rtol=0)
