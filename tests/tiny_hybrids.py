"""Tiny random-weight hybrids, on top of `tiny_models.py`.

The stock initialisers make a recurrence forget within a token or two, or let its skip term drown it, so that a lost
state would go unseen. Here decays are slow, steps are large and convolutions are wide.
"""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tests.tiny_models import tiny_config

LINEAR, FULL = "linear_attention", "full_attention"
MIXER_SIZES: dict[tuple[str, ...], Any] = {
    ("linear_key_head_dim", "linear_head_dim", "mamba_head_dim", "swa_head_dim", "adapter_rank"): 16,
    ("linear_value_head_dim", "mamba_d_state", "ssm_state_size", "state_size"): 8,
    ("linear_num_key_heads", "mamba_n_groups", "n_groups"): 2,
    ("linear_num_value_heads", "linear_num_heads", "swa_num_attention_heads"): 4,
    ("mamba_n_heads", "mamba_num_heads"): 8,
    ("mamba_chunk_size", "chunk_size", "block_size"): 8,
    ("attention_window_size", "sliding_window_size"): 12,
    ("moe_shared_expert_intermediate_size", "block_multiple_of"): 32,
}


def _layers(*kinds: str, key: str = "layer_types", **more: Any) -> dict[str, Any]:
    return {key: list(kinds), "num_hidden_layers": len(kinds), **more}


# A mixer comes first and last: one feeds attention, and one follows the last attention.
_DELTA = _layers(LINEAR, FULL, LINEAR)
_ROUTED = _DELTA | {"mlp_layer_types": ["dense", "sparse", "dense"], "num_experts": 4, "num_experts_per_token": 2}
_ROUTED |= {"num_expert_group": 1, "head_dim": 16}
_CONV = _layers("conv", FULL, "conv")
_SHARED = _layers(LINEAR, "hybrid", "hybrid", key="layers_block_type", num_key_value_heads=4)
HYBRIDS: dict[str, dict[str, Any]] = {
    "lfm2": _CONV,
    "lfm2_moe": _CONV | {"num_dense_layers": 1},
    "lfm3": _layers("conv", "sliding_attention", FULL, "conv"),
    "qwen3_next": _DELTA,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA,
    "olmo_hybrid": _DELTA | {"linear_num_key_heads": 4},
    "lara_mini": _layers(LINEAR, "sliding_attention", FULL, LINEAR),
    "kimi_linear": _ROUTED,
    "bailing_hybrid": _ROUTED | {"kda_lower_bound": -0.2},
    "bamba": {"num_hidden_layers": 3, "attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": _DELTA,
    "nemotron_h": {},
    "zamba2": _SHARED | {"head_dim": 32},
    "jamba": {"num_hidden_layers": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba": _SHARED | {"head_dim": 32},
    "minimax": _layers(LINEAR, FULL, LINEAR),
    "recurrent_gemma": {"num_hidden_layers": 4, "num_key_value_heads": 1, "w_init_variance_scale": 1.0},
    # No attention at all.
    "mamba": {},
    "rwkv": {},
}


def hybrid_config(family: str, **overrides: Any) -> Any:
    known = AutoConfig.for_model(family).get_text_config().to_dict()
    sizes = {key: size for keys, size in MIXER_SIZES.items() for key in keys if key in known}
    return tiny_config(family, **sizes | HYBRIDS.get(family, {}) | overrides)


def tiny_hybrid(family: str, seed: int = 0, **overrides: Any) -> PreTrainedModel:
    torch.manual_seed(seed)
    return _stirred(AutoModelForCausalLM.from_config(hybrid_config(family, **overrides)))


@torch.no_grad()
def _stirred(model: PreTrainedModel) -> PreTrainedModel:
    for name, weight in model.float().named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(0.02, 0.2).log_()
        elif name.endswith(("dt_bias", "dt_proj.bias", "dt_proj_bias")):
            weight.normal_(-1, 0.3)
        elif name.endswith("recurrent_param"):
            weight.normal_(-4, 0.5)
        elif name.endswith(".temp"):
            weight.fill_(1)
        elif name.endswith(".D"):
            weight.normal_(0, 0.3)
        elif "conv" in name and weight.dim() == 3:
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif weight.dim() == 1:
            weight += 0.15 * torch.randn_like(weight)
        else:
            weight.normal_(0, 0.15)
    return model.eval()
