"""A throwaway copy of a model that shares its weights, so that tracing and trial runs leave the original alone."""

import copy
import inspect
import weakref
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.capture.packed import Unpacking
from attnrewrite.errors import UnsupportedModel
from attnrewrite.support.torch_private import uncompiled

_CODE_DTYPES = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.float8_e4m3fn)


def quantised_modules(model: nn.Module) -> set[str]:
    """Leaves whose weights are packed or of a special type. Tracing them would dequantise the weights in the graph."""

    def is_packed(weight: Tensor) -> bool:
        return type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.dtype.itemsize == 1

    def holds_codes(buffer: Tensor) -> bool:
        return buffer.dim() > 1 and buffer.dtype in _CODE_DTYPES

    def is_quantised(module: nn.Module) -> bool:
        if any(module.children()):
            return False
        # A buffer of integers may also be a stored mask, but then its module has wide weights, or no scales.
        weights, buffers = list(module.parameters()), list(module.buffers())
        has_scales = any(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in weights + buffers)
        in_buffers = has_scales and any(map(holds_codes, buffers)) and all(weight.dim() < 2 for weight in weights)
        return in_buffers or any(map(is_packed, weights))

    modules = model.named_modules()
    return {path for path, module in modules if not isinstance(module, Unpacking) and is_quantised(module)}


def shallow_copy(
    model: nn.Module, shared: Collection[nn.Module] = (), stubs: Mapping[str, nn.Module] | None = None
) -> nn.Module:
    """The `shared` leaves are the original's own. Each of the `stubs` takes the place of the module at its path."""
    memo: dict[int, Any] = {id(module): module for module in shared}
    memo |= {id(model.get_submodule(path)): stub for path, stub in (stubs or {}).items()}
    for tensor in chain(model.parameters(), model.buffers()):
        memo[id(tensor)] = _stand_in(tensor) if tensor.is_meta else tensor
    for buffer in model.buffers():
        # Some models overwrite a small buffer as they run, as LongRoPE does with its frequencies.
        if buffer.dim() <= 1 and not buffer.is_meta:
            memo[id(buffer)] = buffer.clone()
    try:
        clone = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise UnsupportedModel(f"the model's modules cannot be copied for tracing: {error}") from error
    for module in clone.modules():
        if module not in shared:
            for name, value in vars(module).items():
                if isinstance(value, weakref.ref) and id(value()) in memo:  # deepcopy leaves it with the original.
                    setattr(module, name, weakref.ref(memo[id(value())]))
            module.training = False
            # A function is not copied, so this one would run the original.
            if (forward := vars(module).get("forward")) is not uncompiled(forward):
                module.forward = copy.deepcopy(uncompiled(forward), memo)
    return clone


def _stand_in(weight: Tensor) -> Tensor:
    """Takes no memory, but is on the CPU like the buffers, whose values the rules need."""
    zeros = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
    return nn.Parameter(zeros, requires_grad=False) if isinstance(weight, nn.Parameter) else zeros


def plain_logits(model: nn.Module, tokens: Tensor) -> Tensor:
    """The model's own logits for token ids or embeddings, with no cache."""
    return logits_in(plain_result(model, tokens))


def plain_result(model: nn.Module, tokens: Tensor, **options: Any) -> Any:

    accepted = inspect.signature(model.forward).parameters
    takes_any = hasattr(model, "config") and any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    options |= {"use_cache": False} if "use_cache" in accepted or takes_any else {}
    return model(inputs_embeds=tokens, **options) if tokens.is_floating_point() else model(tokens, **options)


def logits_in(result: Any) -> Tensor:

    logits = getattr(result, "logits", result)
    logits = logits.get("logits") if isinstance(logits, dict) else logits
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if not isinstance(logits, Tensor) or logits.dim() != 3:
        raise UnsupportedModel(
            "the model does not return logits shaped [batch, tokens, vocabulary]. "
            "Load it with its language-model head, as AutoModelForCausalLM does."
        )
    return logits


def device_of(model: nn.Module) -> torch.device:
    """The one device that holds the model. A model without weights is analysed on the CPU."""
    devices = {tensor.device for tensor in model.parameters()}
    offloaded = any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in model.modules())
    if len(devices) > 1 or offloaded:
        where = "offloaded to the CPU or to disk" if offloaded else f"split over {sorted(map(str, devices))}"
        raise UnsupportedModel(
            f"the model is {where}, and one graph runs on one device. "
            "Load it onto a single device, in 4 bits if it does not fit."
        )
    if not devices:
        raise UnsupportedModel("the model has no parameters")
    device = devices.pop()
    return torch.device("cpu") if device.type == "meta" else device
