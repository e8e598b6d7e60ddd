"""The private names of transformers that we rely on."""

import inspect
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from attnrewrite.support.libraries import runs_library_code

SHARED_CODE = ("torch.nn.functional", "transformers.masking_utils", "transformers.modeling_rope_utils")
"""The Python modules whose functions all models call."""
CACHE_KEY = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""transformers renamed it between 5.17 and 5.27."""


def choose_traceable_code(clone: nn.Module) -> None:
    """Select, among transformers' equivalent implementations, those that trace to plain aten ops.

    A function that the user registered may compute anything, so it stays and is traced as it is.
    """
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    users = defaultdict(list)
    for module in clone.modules():
        if isinstance(vars(module).get("config"), PretrainedConfig):  # A stub would give that of the module it hides.
            users[id(module.config)].append(module)
    for modules in users.values():
        config: Any = modules[0].config
        attention = config._attn_implementation
        if attention not in (None, "sdpa") and _are_stock(
            [attention, "eager"], ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS
        ):
            config._attn_implementation = "eager"
        # This one gathers each token's expert weights, with no sort and no host sync. A rule removes the gather.
        experts = config._experts_implementation
        stacks = (module for module in modules if any(weight.dim() == 3 for weight in module.parameters(recurse=False)))
        runs_own_loop = experts not in ALL_EXPERTS_FUNCTIONS and not all(
            runs_library_code(type(x).forward) for x in stacks
        )
        if not runs_own_loop and _are_stock([experts, "batched_mm"], ALL_EXPERTS_FUNCTIONS):
            config._experts_implementation = "batched_mm"


def choose_plain_masks(decoder: nn.Module) -> None:
    """Have a copy's decoder build its masks as booleans, or not at all where they are just causal."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    config = getattr(decoder, "config", None)
    if isinstance(config, PretrainedConfig) and _are_stock([config._attn_implementation], ALL_MASK_ATTENTION_FUNCTIONS):
        config._attn_implementation_internal = "sdpa"  # The setter would reach the tower's config too.


def chosen_functions(config: Any) -> Iterator[tuple[str, Any]]:
    """Those that a model looks up by a name in this config. Anything but a config has none."""
    if isinstance(config, PretrainedConfig):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        yield "attention function", ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)
        yield "mask function", ALL_MASK_ATTENTION_FUNCTIONS.get(config._attn_implementation)
        yield "experts function", ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation)


def _are_stock(names: list[str | None], *registries: Mapping[Any, Any]) -> bool:
    found = (registry[name] for registry in registries for name in names if name in registry)
    return all(runs_library_code(function.func if isinstance(function, partial) else function) for function in found)


@contextmanager
def one_weight_at_a_time() -> Iterator[None]:
    """Stops `from_pretrained` from reading ahead, and from mapping files, whose pages would all stay in memory."""
    from transformers import modeling_utils

    mapping_open = modeling_utils.safe_open

    def reading_open(*args: Any, **options: Any) -> Any:
        return mapping_open(*args, **options | ({"backend": "pread"} if "backend" in options else {}))

    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.object(modeling_utils, "safe_open", reading_open),
    ):
        yield


def undecorated(function: Any) -> Any:
    """A function's own torch code. The package `kernels` puts a module around it, whose `forward` closes over it."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)


def trained_length(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    config = config.get_text_config() if isinstance(config, PretrainedConfig) else config
    lengths = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "seq_length"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def own_model(model: nn.Module) -> Any:
    """The model of transformers inside a wrapper such as peft's, or else `model`."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def admit_to_pipelines(kind: type) -> None:
    """`pipeline` complains of a class that it does not know. No checkpoint has this config, so none loads as `kind`."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    MODEL_FOR_CAUSAL_LM_MAPPING.register(_NoCheckpointsConfig, kind, exist_ok=True)


class _NoCheckpointsConfig(PretrainedConfig):
    pass
