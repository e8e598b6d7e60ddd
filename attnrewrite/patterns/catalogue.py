"""The scan functions that we know, by the calling conventions of fla and mamba_ssm as transformers spells them.

An entry also lists the arguments that choose only how a result is computed, such as `chunk_size`, and ignores them.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from attnrewrite.errors import UnsupportedModel
from attnrewrite.patterns.mixers import mixer, scan


@mixer(g=(-0.2, 0), beta=(0, 1))
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    use_qk_l2norm_in_kernel: bool = False,
    output_final_state: bool = False,
) -> tuple[Tensor, None]:
    """Yang et al., arXiv 2412.06464. With a decay for each key channel it is Kimi's, arXiv 2510.26692."""
    q, k = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    return scan(q * q.shape[-1] ** -0.5, k, value, g, beta).to(query.dtype), None


@mixer(dt=(0, 1), A=(-0.2, 0), dt_bias=(0, 1))
def mamba_2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """Dao and Gu, arXiv 2405.21060."""
    x = hidden_states.float()
    dt = _step_sizes(dt, dt_bias, dt_softplus).clamp(*dt_limit).float()
    out = scan(C, B, x * dt[..., None], A.float() * dt)
    return out if D is None else out + D[..., None] * x


@mixer(dt=(0, 1), A=(-0.2, 0), delta_bias=(0, 1))
def mamba_1(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    delta_softplus: bool,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Tensor:
    """Gu and Dao, arXiv 2312.00752. The tokens are on the last axis. Each channel is a head, with values of size 1."""
    x = hidden_states.mT
    dt = _step_sizes(dt.mT, delta_bias, delta_softplus)
    out = scan(C.mT[:, :, None], B.mT[:, :, None], (dt * x.float())[..., None], dt, rates=A)[..., 0].to(x.dtype)
    out = out if D is None else out + x * D
    return (out if z is None else out * silu(z.mT)).mT


@mixer(recurrent_gate=(0.8, 1), reset=(-1, 0.05))
def gated_recurrence(
    hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, recurrent_states: None
) -> tuple[Tensor, None]:
    """The RG-LRU of De et al., arXiv 2402.19427. Each channel is a head, with keys and values of size 1."""
    if recurrent_states is not None:
        raise UnsupportedModel("it is given a state from an earlier call")
    # A finite logarithm, since scans in chunks subtract sums of them.
    log_decay = (recurrent_gate.float() * ~reset).clamp(min=1e-12).log()
    ones = torch.ones_like(hidden_states[..., :1, None])
    return scan(ones, ones, hidden_states[..., None], log_decay)[..., 0].to(hidden_states.dtype), None


def _step_sizes(dt: Tensor, bias: Tensor | None, is_softened: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return softplus(dt) if is_softened else dt


ENTRIES = (gated_delta_rule, mamba_2, mamba_1, gated_recurrence)
