"""Has Triton's interpreter run the kernels for sm_90, with the bfloat16 and FP8 arithmetic of a card."""

from functools import partial

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from attnrewrite.backends.triton import target
from tests.nullgpu.driver import counter, launch, on_host, problems

AS_BITS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
"""The interpreter holds these as integers."""


def widened(handle):
    if (dtype := AS_BITS.get(handle.dtype.scalar)) is None:
        return handle
    return TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)


def interpret_for_a_card():
    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    plain_launch, plain_patch, find_target = GridExecutor.__call__, interpreter._patch_lang_tensor, target.find_target

    def cast(builder, handle, kind, *_):
        if (dtype := AS_BITS.get(kind.scalar)) is None:
            return plain_cast(builder, widened(handle), kind)
        values = torch.from_numpy(widened(handle).data.astype(np.float32)).to(dtype)
        return TensorHandle(values.view(torch.uint16 if dtype.itemsize == 2 else torch.uint8).numpy(), kind.scalar)

    def patch_tensor(kind, scope):
        plain_patch(kind, scope)
        scope.set_attr(kind, "__index__", lambda x: int(x.handle.data.item()))

    def checked_launch(executor, *args, **kwargs):
        for tensor in filter(torch.is_tensor, (*args, *kwargs.values())):
            if not tensor.is_cuda:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if tensor.device.index != torch.cuda.current_device():
                problems.append(f"{executor.fn.__name__} was launched on another card than {tensor.device}")
        with _disable_current_modes():
            args, kwargs = tree_map(on_host, (args, kwargs))
            counter("n_launch").value += 1
            launch(partial(quietly, partial(plain_launch, executor, *args, **kwargs)))

    def quietly(run):
        with np.errstate(all="ignore"):
            run()

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: plain_dot(builder, widened(a), widened(b), *rest)
    interpreter._patch_lang_tensor = patch_tensor
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    GridExecutor.__call__ = checked_launch
    card = target.Target(90, 132, "null H100")
    target.find_target = lambda device: card if device.type == "cuda" else find_target(device)
