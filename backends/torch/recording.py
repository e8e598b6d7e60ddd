"""Writes down what one step does on a CPU, so that it can be done again without running the graph's Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnrewrite.backends.kernels import Kernel, listener, words_of
from attnrewrite.backends.torch.products import is_native_dtype
from attnrewrite.backends.torch.projections import PROJECT, project
from attnrewrite.backends.torch.sources import build, definitions
from attnrewrite.support.torch_private import READS_VALUES, TorchDispatchMode, schema_of, tree_leaves

_ALLOCATIONS = ("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "_unsafe_view")


class Recording(TorchDispatchMode):
    """Calls of kernels, which one native loop makes again, with any of torch's own ops between them.

    It keeps every tensor of the step alive but the stores, whose addresses are filled in anew each time.
    """

    def __init__(self, stores: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_whole = True
        """False once the step has done something that cannot be repeated blindly."""
        self._stores = {_memory(store): (index, store.data_ptr()) for index, store in enumerate(stores)}
        self._held: dict[int, torch.UntypedStorage] = {}
        self._words: list[int] = []
        self._in_stores: list[tuple[int, int, int]] = []
        """For each word that points into a store: its place, the store's number, and how far in it points."""
        self._steps: list[range | Callable[[], Any]] = []

    def spoil(self) -> None:
        self.is_whole = False

    def bytes_beside(self, weights: Sequence[Tensor]) -> int:
        shared = set(map(_memory, weights))
        return sum(x.nbytes() for memory, x in self._held.items() if memory not in shared)

    @contextmanager
    def running(self) -> Iterator[None]:
        token = listener.set(self._add_kernel)
        try:
            with _HostReads(self), self:
                yield
        finally:
            listener.reset(token)
        self._array = np.array(self._words, np.int64)
        self._places, self._owners, self._offsets = np.array(self._in_stores, np.int64).reshape(-1, 3).T
        self._calls = [self._native(step) if isinstance(step, range) else step for step in self._steps]

    def repeat(self, stores: Sequence[Tensor]) -> None:
        self._array[self._places] = np.array(list(map(Tensor.data_ptr, stores)))[self._owners] + self._offsets
        for call in self._calls:
            call()

    def _native(self, words: range) -> Callable[[], Any]:
        address = self._array.ctypes.data + self._array.itemsize * words.start
        return partial(build("replay.cpp", with_torch=False), address, len(words))

    def _add_kernel(self, kernel: Kernel | None, arguments: tuple[Any, ...]) -> None:
        if kernel is None:
            return self.spoil()
        last = self._steps[-1] if self._steps else None
        first = self._steps.pop().start if isinstance(last, range) else len(self._words)  # type: ignore[union-attr]
        self._words += kernel.address, len(arguments)
        for value, word in zip(arguments, words_of(arguments), strict=True):
            if isinstance(value, Tensor) and (store := self._stores.get(_memory(value))):
                self._in_stores.append((len(self._words), store[0], value.data_ptr() - store[1]))
            elif isinstance(value, Tensor):
                self._held[_memory(value)] = value.untyped_storage()
            self._words.append(word)
        self._steps.append(range(first, len(self._words)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is PROJECT:
            with _HostReads(self), self:
                return project(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is torch.ops.aten.topk.default and _native_topk(*result, *args, **kwargs):
            return result
        # In spite of its schema, a view such as `reshape` may have made a copy.
        is_view = func.is_view and all(_memory(x) == _memory(args[0]) for x in tree_leaves(result))
        if not is_view and func.overloadpacket.__name__ not in _ALLOCATIONS:
            self._add_op(func, args, kwargs, result)
        return result

    def _add_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if not READS_VALUES.isdisjoint(op.tags) or any(_memory(x) in self._stores for x in tensors):
            return self.spoil()
        self._held.update((_memory(x), x.untyped_storage()) for x in tensors)
        call = partial(op, *args, **kwargs)
        self._steps.append(call if schema_of(op).is_mutable else partial(_into, result, call))


def _native_topk(
    values: Tensor, indices: Tensor, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> bool:
    """Computes it again in a kernel, if it can. A call from Python for each router is a tenth of a small step."""
    are_plain = all(tensor.is_contiguous() and tensor.numel() for tensor in (values, indices, x))
    if fits := are_plain and is_native_dtype(x.dtype) and x.dim() > 0 and dim in (-1, x.dim() - 1):
        kernel = build("topk.cpp", definitions({"Value": x.dtype}, {}))
        kernel(x, values, indices, values.numel() // k, x.shape[-1], k, largest, sorted)
    return fits


def _into(results: Any, call: Callable[[], Any]) -> None:
    if isinstance(results, Tensor):
        results.copy_(call())
        return
    for result, value in zip(results, call(), strict=True):
        result.copy_(value)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _HostReads(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self.recording.spoil()
        return func(*args, **kwargs or {})
