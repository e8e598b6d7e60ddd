"""How the files of commit 2703aa4 in tests/released were made: `python -m tests.data.released`, with its code."""

import torch

import attnrewrite
from attnrewrite.chat.conversation import Chat, Template, save_chat
from attnrewrite.passes import MaskMod
from tests.data.caches import IDS, MASK, fixed_model
from tests.helpers import ROOT, byte_tokenizer
from tests.tiny_models import tiny_model

FOLDER = ROOT / "tests" / "released"
BIASED_PLAN = {"kv": {"format": "int4", "exact": 8}, "window": {"size": 40, "sinks": 2}}
PASSES = [MaskMod(lambda b, h, q, k: (q - k < 4) | (k % 3 == 0))]


def biased_model():
    """Its first layer now gets int8, its second is not rounded, and its third keeps int4."""
    model = fixed_model(tiny_model("qwen2", num_hidden_layers=3, num_key_value_heads=1, layer_types=None))
    for layer, bias in zip(model.model.layers, (30, 900, 0), strict=True):
        for projection in ("q_proj", "k_proj", "v_proj"):
            getattr(layer.self_attn, projection).bias.zero_()
        layer.self_attn.k_proj.bias[7] = bias
    return model


def small_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "vocab_size": 64}
    return fixed_model(tiny_model("llama", num_hidden_layers=1, **sizes))


def new_chat():
    fast = attnrewrite.compile(
        fixed_model(tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1, vocab_size=259))
    )
    return Chat(fast, Template(byte_tokenizer(), None, None), 6)


if __name__ == "__main__":
    fast = attnrewrite.compile(biased_model(), BIASED_PLAN)
    fast(IDS[:, :69], MASK[:, :69], cache=(cache := fast.new_cache(2)))
    cache.save(FOLDER / "biased.safetensors")
    logits = fast(IDS[:, 69:], cache=cache).logits
    (FOLDER / "biased_logits.json").write_text(str(logits[:, 0, :16].double().round(decimals=5).tolist()))
    list((chat := new_chat()).reply("Hello"))
    save_chat(chat, FOLDER / "chat.safetensors")
    with torch.no_grad():
        attnrewrite.export(small_model(), None, FOLDER / "export_with_passes", passes=PASSES)
