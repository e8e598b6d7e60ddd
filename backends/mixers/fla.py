"""The scan through the Triton kernels of fla-core, on a CUDA card where that is installed."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.mixers.scans import Scan
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.support.devices import to_device

_RULES = {(True, False): "gated_delta_rule", (True, True): "kda", (False, False): "simple_gla", (False, True): "gla"}
"""fla's name for a scan, by whether it has `beta` and whether it decays by channel."""
_LARGEST_KEY = 256


def has_fla(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("fla") is not None


@cache
def _kernel(form: str, rule: str) -> Callable[..., tuple[Tensor, Tensor]]:
    kernel: Callable[..., tuple[Tensor, Tensor]] = getattr(import_module(f"fla.ops.{rule}"), f"{form}_{rule}")
    return kernel


class FlaScan(Scan):
    """Rows of one token take the recurrent kernel, and all others take the chunked one together.

    The chunked kernels multiply in half precision or TF32, so the chunks of a float32 model stay with torch.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def run(self, state_rows: StateRows, state: Tensor, *operands: Any) -> Tensor:
        if state.shape[2] > _LARGEST_KEY:
            return super().run(state_rows, state, *operands)
        out = self.blank(*operands)
        if single := state_rows.by_count.get(1):
            self._launch("fused_recurrent", torch.float32, single, state, out, *operands)
        longer = state_rows.only([row for row, count in enumerate(state_rows.counts) if count > 1])
        if longer.counts and self.dtype.itemsize == 2:
            self._launch("chunk", self.dtype, longer, state, out, *operands)
        else:
            for count, rows in longer.by_count.items():
                self.run_alike(rows, count, state, out, *operands)
        return out

    def _launch(
        self, form: str, dtype: torch.dtype, rows: StateRows, state: Tensor, out: Tensor, *operands: Any
    ) -> None:
        q, k, v, log_decay, beta = (None if x is None else x[:, rows.tokens] for x in operands[:5])
        assert q is not None and k is not None and v is not None and log_decay is not None
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        by_channel = log_decay.shape[3] > 1
        given = [q.to(dtype), k.to(dtype), v.to(dtype), log_decay if by_channel else log_decay[..., 0]]
        options: dict[str, Any] = {} if beta is None else {"beta": beta.to(dtype)}
        if max(rows.counts) == 1:  # As a plain batch, which needs no lengths from the host.
            given = [x.transpose(0, 1) for x in given]
            options = {name: x.transpose(0, 1) for name, x in options.items()}
        else:
            options["cu_seqlens"] = to_device(list(accumulate(rows.counts, initial=0)), rows.device)
        own = rows.read(state)
        kernel = _kernel(form, _RULES[beta is not None, by_channel])
        result, final = kernel(*given, **options, scale=1.0, initial_state=own, output_final_state=True)
        out[0, rows.tokens] = result.flatten(0, 1).to(out.dtype)
        rows.write(state, own.copy_(final))
