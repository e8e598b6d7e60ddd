"""Puts the C++ files of this folder together, with the types and constants that they are written for."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import torch

from attnrewrite.backends.kernels import Kernel, load_kernels
from attnrewrite.ir.codecs import FP8, RANGE_DTYPE
from attnrewrite.ir.specs import PAGE, AttentionSpec

C_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "at::BFloat16",
    torch.float16: "at::Half",
    FP8: "c10::Float8_e4m3fn",
    torch.uint8: "uint8_t",
}


@cache
def read(*names: str) -> str:
    return "\n".join((files(__package__) / name).read_text() for name in names)


@cache
def build(name: str, before: str = "", with_torch: bool = True) -> Kernel:
    return load_kernels([f"{before}\n{read(name)}"], with_torch)[0]


def definitions(types: dict[str, torch.dtype], constants: Mapping[str, float]) -> str:
    """A constant's key is its type and its name."""
    lines = [f"using {name} = {C_TYPES[dtype]};" for name, dtype in types.items()]
    return "\n".join(lines + [f"constexpr {name} = {value};" for name, value in constants.items()])


def store_definitions(
    spec: AttentionSpec, bits: int, dtype: torch.dtype, keys: torch.dtype, values: torch.dtype, pieces: int = 1
) -> str:
    """All that a kernel needs to read an attention's stores."""
    types = {
        "Value": dtype,
        "KeyStore": keys,
        "ValueStore": values,
        "Scale": RANGE_DTYPE if bits else torch.float32,
    }
    constants = {
        "int64_t PAGE": PAGE,
        "int64_t GROUP": spec.group,
        "int64_t KEY_SIZE": spec.key_size,
        "int64_t VALUE_SIZE": spec.value_size,
        "float SCALE": spec.scale,
        "int64_t BITS": bits,
        "int64_t PIECES": pieces,
        "int64_t EXACT": spec.exact,
        "bool VALUES_IN_KEYS": int(spec.values_in_keys),
    }
    return f"{definitions(types, constants)}\n{read('widening.cpp', 'stores.cpp')}"
