"""What a graph's attentions are given for a few fixed tokens, however the graph spells it.

The tokens stand at positions spread over a cache's length, so the probe shows RoPE and position tables as well as
scales, norms and adapters. Saved caches hold one, so nothing here may change without a new format version.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.ir import latent, ops, reference
from attnrewrite.ir.codecs import ScaledFp8
from attnrewrite.ir.nodes import Operands, ancestors, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import pin_dtypes
from attnrewrite.support.devices import without_autocast

_FIRST_TOKENS, _SPREAD_TOKENS = 8, 24
_NUMBERS = 16
"""For each token's queries, keys and values."""
_LEAST_ERROR = 1e-4
_ROUNDINGS, _ROUNDINGS_A_LAYER = 2, 0.75
"""In units of the precision. A 16-bit SmolLM2 is 0.7 from float32 in its first layer, and 8 in its 30th."""


def _positions(length: int) -> Tensor:
    last = max(length - 1, 0)
    spread = torch.arange(1, _SPREAD_TOKENS + 1) * last // _SPREAD_TOKENS
    return torch.cat([torch.arange(_FIRST_TOKENS).clamp(max=last), spread]).sort().values


@torch.no_grad()
def take_probe(program: Program, known_ids: int, length: int) -> Tensor:
    """float32 [attentions and then mixers, 3, tokens, numbers], for a cache of `length` tokens."""
    program = program.copy()
    pin_dtypes(program)
    positions = _positions(length).to(program.device)
    ids = (3 + 7919 * torch.arange(len(positions), device=program.device)) % known_ids
    values: dict[Node, Any] = {program.tokens: ids[None], program.input("positions"): positions}
    needed = ancestors(program.attentions() + program.calls(ops.append) + program.mixer_calls())
    probe = []
    with without_autocast(program.device):
        for node in program.graph.nodes:
            if node not in needed or node.op == "placeholder":
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.get)  # type: ignore[arg-type]
            if node.target is ops.append:
                new_tokens = map(values.get, Operands(node).chunks)
                values.update(zip(Operands(node).stores, new_tokens, strict=True))
            elif node.target is ops.attention:
                values[node], operands = _attend(node, args[:3], kwargs)
                probe.append(torch.stack([_shortened(operand) for operand in operands]))
            else:
                values[node] = _compute(program, node, args, kwargs)
    for node in program.mixer_calls():  # Its result shows all that it is given.
        probe.append(_shortened(values[node].flatten(2)[:, None]).expand(3, -1, -1))
    return torch.stack(probe).nan_to_num()


def _compute(program: Program, node: Node, args: Any, kwargs: Any) -> Any:
    if node.op != "call_function":
        attribute = program.attributes[str(node.target)]
        return attribute if node.op == "get_attr" else attribute(*args, **kwargs)
    # Rounding would blow the smallest difference up, and the plan is compared anyway.
    if node.target is ops.quantize:
        return args[0] / args[1]
    if node.target is ops.encode:
        return [args[0], *[torch.ones_like(args[0])] * (len(value_of(node)) - 1)]
    if node.target is ops.decode:
        is_scaled = isinstance(ops.codec_of(node), ScaledFp8)
        return args[0][0] * args[0][1] if is_scaled else args[0][0]
    if node.target is ops.round_to_fp8:
        return args[0]
    if node.target is ops.all_reduce:  # A rank saves without the others.
        return args[0]
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _attend(node: Node, operands: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, list[Tensor]]:
    """The attention's result, and its scaled queries, keys and values."""
    spec = replace(ops.spec_of(node), fp8_scores=False, fp8_values=False, eviction="")
    q, k, v = operands
    if spec.latent_size:  # So the probe is the same whichever form the cache has.
        k, v = latent.expand(k, given["key_weight"], given["value_weight"], spec)
    extras = {name: given.get(name) for name in ("sink_query", "sink_logits", "distance_bias")}
    return reference.attention(q, k, v, spec.dumps(), **extras), [q.float() * spec.scale, k, v]


def _shortened(heads: Tensor) -> Tensor:
    """[1, heads, tokens, size] as [tokens, numbers], by a fixed projection that keeps distances roughly."""
    tokens = heads[0].transpose(0, 1).flatten(1).cpu().double()
    places = torch.arange(1, tokens.shape[1] * _NUMBERS + 1, dtype=torch.float64).view(-1, _NUMBERS)
    return (tokens @ places.square().sin()).float()


def first_difference(saved: Tensor, own: Tensor, length: int, precision: float) -> tuple[int, str] | None:
    """The first attention, and its operand, that differ by more than the rounding of another device or library."""
    errors = (saved - own).norm(dim=-1) / own.norm(dim=-1).mean(-1, keepdim=True).clamp(min=1e-30)
    depths = torch.arange(len(own), dtype=torch.float32)[:, None, None]
    in_angles = torch.finfo(torch.float32).eps * _positions(length).float()
    excess = errors / ((precision * (_ROUNDINGS + _ROUNDINGS_A_LAYER * depths)).clamp(min=_LEAST_ERROR) + in_angles)
    worst = excess.amax(-1)
    if precision > torch.finfo(torch.float32).eps:  # A router can tip either way, which changes single tokens a lot.
        worst[1:] = excess[1:].median(-1).values
    found = (~(worst <= 1)).nonzero().tolist()
    return (found[0][0], ("queries", "keys", "values")[found[0][1]]) if found else None
