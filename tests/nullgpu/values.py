"""Runs each op of torch on the card, so that torch's own checks fire, and then on the CPU for its values."""

from functools import partial

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.nullgpu.driver import capturing_graph, counter, launch, library, on_host

NO_VALUES = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "_local_scalar_dense", "set_"}
NO_VALUES |= {"resize_", "record_stream", "is_pinned", "_pin_memory", "_unsafe_view", "_fused_sdp_choice", "detach_"}
NO_VALUES |= {"unsqueeze_", "squeeze_", "transpose_", "t_", "lift_fresh", "_has_compatible_shallow_copy_type"}
WAITING = {"nonzero", "equal", "allclose", "is_nonzero", "item", "unique_consecutive", "_unique2", "masked_select"}
WAITING |= {"bincount"}
ONLY_ON_HOST = {"exp2", "prod", "cumprod", "polar", "isin", "_grouped_mm", "histc", "multinomial"}
"""Their CUDA code compiles at run time, or reads what a kernel wrote."""
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
BLAS = {"mm", "addmm", "bmm", "linear", "matmul"}


class Values(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        devices = [x.device if torch.is_tensor(x) else x for x in leaves if isinstance(x, torch.device | torch.Tensor)]
        cards, name = [device for device in devices if device.type == "cuda"], op.overloadpacket.__name__
        is_traced = types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        is_meta = any(isinstance(x, torch.device) and x.type == "meta" for x in leaves)
        is_foreign = op.namespace not in ("aten", "attnrewrite")
        if is_traced or is_meta or is_foreign or op.is_view or not cards or name in NO_VALUES:
            return op(*args, **kwargs)
        if op.namespace == "attnrewrite":
            with self:
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        run = _attention if name.startswith("_scaled_dot_product") else _any_op
        return run(op, name, cards[0], args, kwargs)


def _any_op(op, name, card, args, kwargs):
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    compute, tensors = (
        partial(op, *host_args, **host_kwargs),
        list(filter(torch.is_tensor, tree_leaves((args, kwargs)))),
    )
    if name == "histc":  # A CPU's takes no integers.
        compute = lambda: op(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype)  # noqa: E731
    if op is torch.ops.aten.mm.dtype:  # A CPU has none.
        compute = lambda: host_args[0].to(args[2]) @ host_args[1].to(args[2])  # noqa: E731
    waits = _waits(name, args, kwargs)
    if waits or name in ONLY_ON_HOST or (any(x.is_complex() for x in tensors) and "copy" not in name):
        if name not in INDEXING and any(not x.is_cuda and x.dim() for x in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
        if waits:
            torch.cuda.current_stream().synchronize()
        like = partial(torch.empty_like, device=card)
        result = args[0] if op._schema.is_mutable else tree_map_only(torch.Tensor, like, compute())
    else:
        result = op(*args, **kwargs)
        if name in BLAS and (graph := capturing_graph()):
            workspace = counter("blas_workspace").value
            graph.workspaces.add((workspace, library.serial_of(workspace)))
    launch(compute if op._schema.is_mutable else partial(_fill, list(map(on_host, tree_leaves(result))), compute))
    return result


def _waits(name, args, kwargs):
    if name in INDEXING:
        is_masked = any(x is not None and x.dtype == torch.bool and x.is_cuda for x in args[1])
        # torch turns the assignment of one number into a masked_fill.
        return is_masked and (name == "index" or args[2].numel() > 1 or args[2].is_cuda)
    return name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _fill(results, compute):
    for into, value in zip(results, tree_leaves(compute()), strict=False):
        if torch.is_tensor(into) and into.shape == value.shape:
            into.copy_(value)


def _attention(op, name, card, args, kwargs):
    def like(device):
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    shapes = op(*tree_map_only(torch.Tensor, like("meta"), args), **kwargs)
    result = tree_map_only(torch.Tensor, like(card), shapes)
    given = tree_map(on_host, dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs)

    def compute():
        operands = [given.get(name) for name in ("query", "key", "value", "attn_bias")]
        options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale"), "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(
            *(x if x is None else x.float() for x in operands), **options
        )

    launch(partial(_fill, [on_host(result[0])], compute))
    return result
