"""The two ways to attend over a latent: expand it into heads, or absorb the weights into the queries and the result.

A token's latent is `latent_size` channels, followed by the channels of its key that all heads share. `key_weight` and
`value_weight` are [kv_heads, channels, latent_size], and give the rest of each head's key, and its value.
"""

import torch
from torch import Tensor

from attnrewrite.ir.specs import AttentionSpec


def expand(latents: Tensor, key_weight: Tensor, value_weight: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """The keys and the values [rows, heads, tokens, size] of latents [rows, 1, tokens, size]."""
    rows, _, tokens, _ = latents.shape
    heads = len(key_weight)
    # With the heads as the batch, a weight that is a strided view is read where it lies.
    flat = latents[..., : spec.latent_size].reshape(1, rows * tokens, -1).expand(heads, -1, -1)
    own, values = (
        torch.bmm(flat, weight.mT).view(heads, rows, tokens, -1).transpose(0, 1)
        for weight in (key_weight, value_weight)
    )
    shared = latents[..., spec.latent_size :].expand(-1, heads, -1, -1)
    return torch.cat([own, shared] if spec.shared_channels.start else [shared, own], -1), values


def absorb(q: Tensor, key_weight: Tensor, spec: AttentionSpec) -> Tensor:
    """Packed queries that give a latent the scores that `q` gives its keys."""
    return torch.cat([_by_head(q[..., spec.own_channels], key_weight), q[..., spec.shared_channels]], -1)


def restore(mixed: Tensor, value_weight: Tensor, spec: AttentionSpec) -> Tensor:
    """The weighted sums of values, from the same sums of latents."""
    return _by_head(mixed[..., : spec.latent_size], value_weight.mT)


def is_cheaper_expanded(spec: AttentionSpec, queries: int, keys: int) -> bool:
    """Absorbing costs a product with the weights for each query, and widens each pair. Expanding costs one a key."""
    with_weights = spec.latent_size * (spec.key_size - spec.shared_size + spec.value_size)
    wider = spec.absorbed.key_size + spec.absorbed.value_size - spec.key_size - spec.value_size
    return queries > 1 and with_weights * (keys - queries * spec.group) < wider * spec.group * queries * keys


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """[1, heads, N, in] times [kv_heads, in, out]."""
    return torch.bmm(x.reshape(len(weight), -1, x.shape[3]), weight).view(*x.shape[:3], -1)
