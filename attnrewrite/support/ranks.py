"""The processes that share one model under `parallel.tensor`."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

from attnrewrite.errors import Error, PlanError

_TRANSPORTS = {"cuda": "cpu:gloo,cuda:nccl", "hpu": "cpu:gloo,hpu:hccl"}
_PATIENCE = timedelta(minutes=10)
"""A rank that dies is noticed at once. This bounds the wait for one that is stuck."""


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def check_world(ranks: int) -> None:
    if world_size() != ranks:
        raise PlanError(
            f"parallel.tensor is {ranks}, and the world size is {world_size()}. "
            f"Start {ranks} processes, with `torchrun --nproc-per-node {ranks}`, or change the plan."
        )


def join(ranks: int, device: torch.device) -> int:
    """This process's rank. Starts the process group, unless the caller already has."""
    if ranks == 1:
        return 0
    check_world(ranks)
    if not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with talking():
            distributed.init_process_group(_TRANSPORTS.get(device.type, "gloo"), timeout=_PATIENCE)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.get_rank()


@contextmanager
def talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][-200:]
        raise Error(
            f"another rank has stopped or does not answer ({cause}). Look at its output, then start all again."
        ) from None


def _collective(op: Callable[..., object], x: Tensor, *options: object) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    with talking():
        op(result, *options)
    return result


def summed(x: Tensor) -> Tensor:
    return _collective(distributed.all_reduce, x)


def largest(x: Tensor) -> Tensor:
    return _collective(distributed.all_reduce, x, distributed.ReduceOp.MAX)


def from_first(x: Tensor) -> Tensor:
    """Rank 0's value of a tensor that has the same shape everywhere."""
    return _collective(distributed.broadcast, x, 0)


class Channel:
    """Carries text between the ranks, in a group of its own: a person or a server may be silent for any time."""

    def __init__(self) -> None:
        with talking():
            self._group = distributed.new_group(backend="gloo", timeout=timedelta(days=365))

    def share(self, text: str = "", source: int = 0) -> str:
        """Every rank calls this, and gets the text that the rank `source` gave."""
        own = bytearray(text.encode(errors="surrogatepass"))
        length = torch.tensor(len(own))
        with talking():
            distributed.broadcast(length, source, self._group)
            shared = own if distributed.get_rank() == source else bytearray(int(length))
            if shared:
                distributed.broadcast(torch.frombuffer(shared, dtype=torch.uint8), source, self._group)
        return shared.decode(errors="surrogatepass")


def lines_from_first(lines: Iterator[str]) -> Iterator[str]:
    """Rank 0's lines on every rank."""
    channel = Channel()
    while line := channel.share(next(lines, "") if distributed.get_rank() == 0 else ""):
        yield line


def share_randomness(device: torch.device) -> None:
    """All ranks get the same logits, so with rank 0's generators they sample the same tokens."""
    torch.set_rng_state(from_first(torch.get_rng_state().to(device)).cpu())
    if device.type != "cpu":
        card = torch.get_device_module(device)
        card.set_rng_state(from_first(card.get_rng_state(device).to(device)).cpu(), device)
