"""The dtypes of each op that we use, from Intel's table in gaudi-pytorch-bridge, docs/Pytorch_Operators.rst at 0050e6f.

Any other sends the op to the CPU. `where` and `new_zeros` have FP8 in that revision and not in bcc5172, so here they
have none. An op that is missing here has to be looked up.
"""

from functools import cache

import torch

from tests.hpu.standin.card import require

_COLUMNS = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
    torch.int64: "int64",
    torch.int32: "int32",
    torch.int16: "int16",
    torch.int8: "int8",
    torch.uint8: "int8",
    torch.bool: "bool",
}
_FLOATS, _INTEGERS = "fp32 bf16 fp16", "int64 int32 int16 int8"
_ROWS = {
    f"{_FLOATS} fp8 {_INTEGERS} bool": """
        _local_scalar_dense _to_copy add amax amin any cat clamp clamp_max clamp_min clone constant_pad_nd embedding
        empty empty_like empty_strided fill flip full full_like index_copy index_fill index_select lerp max maximum min
        minimum reciprocal roll rsub scalar_tensor scatter sub sum zero""",
    f"{_FLOATS} {_INTEGERS} bool": """
        abs addcmul all arange ceil cos div eq erf exp exp2 eye floor floor_divide fmod gather isinf isnan log log1p
        log2 nan_to_num ne neg new_zeros pow remainder round rsqrt scatter_add sigmoid sign sin sqrt tanh trunc
        where""",
    f"{_FLOATS} fp8 {_INTEGERS}": "mul",
    f"{_FLOATS} fp8 int64 int32 int8 bool": "masked_fill repeat",
    f"{_FLOATS} int64 int32 int8 bool": "argmax cumsum ge gt index le logical_and lt",
    f"{_FLOATS} int64 int32 int16": "sort topk",
    f"{_FLOATS} int64 int32": "searchsorted",
    f"{_FLOATS} int32 int16 int8 bool": "logical_not",
    f"{_FLOATS} int8 bool": "logical_or tril triu",
    f"{_FLOATS} fp8 int32 int16 int8 bool": "zeros zeros_like",
    f"{_FLOATS} fp8": "addmm baddbmm bmm mm",
    _FLOATS: "_softmax gelu linalg_vector_norm mean native_layer_norm relu silu softplus",
    f"{_INTEGERS} bool": "__lshift__ __rshift__ bitwise_and bitwise_not bitwise_or bitwise_xor",
    "fp32 bf16 fp8 int32 int8 bool": "copy ones",
    "fp32 bf16 fp8 int32 int16 int8 bool": "ones_like",
    "fp32 bf16 int32 int16": "stack",
    "fp32 bf16 int32 int8": "new_empty new_full new_ones",
    "fp32 bf16 int32": "index_put",
    "fp32 bf16": "logsumexp",
    f"fp32 bf16 {_INTEGERS} bool": "expm1",
}
LISTED = {op: dtypes.split() for dtypes, ops in _ROWS.items() for op in ops.split()}
_NO_DATA = ("index", "indices", "condition", "mask")


def check_dtypes(op, args, result):
    if (listed := _entry(op)) is not None:
        dtypes, places = listed
        for x in tensors([args[place] for place in places if place < len(args)]) or tensors([result]):
            if (column := _COLUMNS.get(x.dtype, str(x.dtype))) not in dtypes:
                raise RuntimeError(f"{op} takes no {column.upper()}, and would run on the CPU")


@cache
def _entry(op):
    """Its dtypes, and which operands they are for. A view computes nothing, and Habana's operators check their own."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or op.is_view or name == "_unsafe_view":
        return None
    name = name if name.endswith("__") else name.removesuffix("_")
    require(name in LISTED, f"{op} is not in the stand-in's copy of Intel's table")
    return LISTED[name], [place for place, x in enumerate(op._schema.arguments) if x.name not in _NO_DATA]


def tensors(values):
    return [
        x for value in values for x in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(x)
    ]
