"""How the files in tests/released/caches were made: this script, run on the code of commit 2703aa4.

Most have stores that the same plan no longer has. The file "logits" holds how each went on.
"""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

import attnrewrite
from attnrewrite.passes import MaskMod
from tests.data.caches import IDS, MASK, fixed_model
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model

FOLDER = Path(__file__).parents[1] / "released" / "caches"
SPANS = {"window": {"size": [[9, "full", 9, 9]], "sinks": 2}}
SINK_MASK = [MaskMod(lambda b, h, q, k: (q - k < 12) | (k < 6))]
CACHES = {
    "latent_fp8": ("deepseek_v3", {"fp8": {"kv": True}}, []),
    "latent_spans": ("deepseek_v3", SPANS, []),
    "latent_spans_int8": ("deepseek_v3", SPANS | {"kv": {"format": "int8", "exact": 4}}, []),
    "sink_mask": ("llama", {}, SINK_MASK),
    "sink_mask_int8": ("llama", {"kv": {"format": "int8", "exact": 4}}, SINK_MASK),
    "hybrid": ("lfm2", {}, []),
}
"""The family, the plan and the passes of each file."""


@cache
def model_of(family):
    if family == "lfm2":
        return fixed_model(tiny_hybrid(family, layer_types=["conv", "full_attention"], num_hidden_layers=2))
    return fixed_model(
        tiny_model(family, num_hidden_layers=1, **{"num_key_value_heads": 1} if family == "llama" else {})
    )


def compiled(name):
    family, plan, passes = CACHES[name]
    return attnrewrite.compile(model_of(family), plan, passes=passes)


def go_on(fast, cache):
    return fast(IDS[:, :4], cache=cache).logits[..., :32].contiguous()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    FOLDER.mkdir(exist_ok=True)
    logits, mask = {}, MASK.clone()
    mask[0, :60] = 0
    for name in CACHES:
        (fast := compiled(name))(IDS, mask, cache=(held := fast.new_cache(2)))
        held.save(FOLDER / f"{name}.safetensors")
        logits[name] = go_on(fast, held)
    save_file(logits, FOLDER / "logits.safetensors")
