"""The private names of transformers that we rely on."""

from torch import nn
from transformers import PretrainedConfig


def choose_traceable_code(twin: nn.Module) -> None:
    """Select, among transformers' equivalent implementations, those that trace to plain aten ops."""
    configs = (getattr(module, "config", None) for module in twin.modules())
    for config in {id(config): config for config in configs if isinstance(config, PretrainedConfig)}.values():
        if config._attn_implementation not in (None, "sdpa", "eager"):
            config._attn_implementation = "eager"
        # This one gathers each token's expert weights, with no sort and no host sync. A rule removes the gather.
        config._experts_implementation = "batched_mm"


def trained_length(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    config = config.get_text_config() if isinstance(config, PretrainedConfig) else config
    lengths = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "seq_length"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
