"""Keeps a compressed-tensors checkpoint packed. Its library would unpack all of it, for good, on the first call."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.capture.packed import Unpacking
from attnrewrite.capture.shallow_copy import shallow_copy
from attnrewrite.ir.packed import Packed
from attnrewrite.support.torch_private import HOOK_TABLES, TENSOR_TABLES

_HOOK = "ct_decompress_hook"


def kept_packed(model: nn.Module) -> nn.Module:
    """The model itself, or else a copy of its modules that shares its tensors and can run without changing them."""
    if not any(hasattr(module, _HOOK) for module in model.modules()):
        return model
    from compressed_tensors.quantization import QuantizationStatus

    clone = shallow_copy(model)
    for path, module in list(clone.named_modules()):
        if hook := vars(module).pop(_HOOK, None):
            hook.remove()
        # Under a kv_cache_scheme attention has a status too, and holds only the scales of its keys and values.
        is_layer = any(name.startswith("weight") for name, _ in module.named_parameters(recurse=False))
        if is_layer and getattr(module, "quantization_status", None) == QuantizationStatus.COMPRESSED:
            clone.set_submodule(path, (_in_our_format(module) or _UnpackedForEachCall(module)).eval())
    return clone


class _UnpackedForEachCall(nn.Module):
    """For any scheme, through the library's own code."""

    def __init__(self, packed: nn.Module) -> None:
        super().__init__()
        self.__dict__["packed"] = packed  # Not a submodule, so that this is the leaf which stays opaque.
        for name, weight in packed.named_parameters(recurse=False):
            self.register_parameter(name, weight)

    def forward(self, x: Tensor) -> Any:
        wide: Any = _unpacked(self.__dict__["packed"])
        if x.is_floating_point():  # FP4 is always unpacked to bfloat16.
            wide.weight = nn.Parameter(wide.weight.to(x.dtype), requires_grad=False)
        return wide(x)


def _unpacked(module: nn.Module) -> nn.Module:
    from compressed_tensors.compressors import decompress_module

    wide = copy.copy(module)
    vars(wide).update({table: dict(vars(module)[table]) for table in TENSOR_TABLES})
    if "forward" in vars(module):
        wide.forward = module.forward.__func__.__get__(wide)  # type: ignore[attr-defined]
    decompress_module(wide)
    return wide


def _in_our_format(module: Any) -> nn.Module | None:
    """A plain linear layer on the same codes, if that computes the same."""
    from compressed_tensors.compressors import unpack_from_int32

    scheme = module.quantization_scheme
    rounds_more = scheme.input_activations or scheme.output_activations
    is_hooked = any(module.children()) or any(vars(module)[table] for table in HOOK_TABLES)
    if type(module) is not nn.Linear or scheme.format != "pack-quantized" or rounds_more or is_hooked:
        return None
    held = dict(module.named_parameters())
    bits, scales = scheme.weights.num_bits, held["weight_scale"].detach()
    if bits not in (4, 8) or scales.dim() != 2 or len(scales) != module.out_features:
        return None
    zeros: Tensor | None = held.get("weight_zero_point")
    if zeros is not None:
        zeros = (unpack_from_int32(zeros, bits, scales.shape, packed_dim=0).short() + 2 ** (bits - 1)).byte()
    codes = held["weight_packed"].detach().contiguous().view(torch.uint8)
    packed = Packed(codes, scales.contiguous(), bits, None if zeros is None else zeros.contiguous())
    wide: Any = _unpacked(module).weight
    if packed.inputs != wide.shape[1] or packed.inputs % scales.shape[1]:
        return None
    if not torch.equal(packed.unpacked(wide.dtype), wide):  # As when the groups' channels are not neighbours.
        return None
    linear = nn.Linear(packed.inputs, len(codes), bias=False, device="meta")
    linear.bias = module.bias
    Unpacking(packed, wide.dtype).stand_for(linear, "weight")
    return linear
