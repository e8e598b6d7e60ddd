"""What each KV head would lose at each candidate span, measured on the model's own attention graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from attnrewrite.ir import ops, reference
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec


@dataclass(frozen=True)
class RecallProbe:
    """Text whose last `passage` tokens repeat those that start at `source`."""

    ids: Tensor
    source: int
    passage: int

    @property
    def repeat(self) -> int:
        return len(self.ids) - self.passage


class Profiler(fx.Interpreter):
    """Runs the graph with gradients. Recall needs a measure of its own: a model that copies is so sure of each token
    that the gradient there says little about which heads it relies on."""

    def __init__(self, program: Program, spans: Sequence[int], sinks: int) -> None:
        super().__init__(program.module())
        self.device = program.device
        self.sinks = sinks
        self.spans = torch.tensor(spans, device=self.device)
        self.text = [torch.zeros(ops.spec_of(node).kv_heads, len(spans)) for node in program.attentions()]
        """For each layer, the KL that ordinary text would gain, to second order. It is summed over the probes."""
        self.recall = list(map(torch.zeros_like, self.text))
        """Likewise, the attention that the repeated passage pays to its source, and that the span would cut off."""
        self.seen: list[tuple[AttentionSpec, Tensor, Tensor, Tensor, dict[str, Tensor], Tensor]] = []

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().get_attr(target, args, kwargs).detach()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is ops.attention:
            return self._attention(*args, **kwargs)
        if target in ops.TRAITS:  # Our ops have gradients only through their definitions.
            target = ops.TRAITS[target].definition
        return super().call_function(target, args, kwargs)

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, spec: str, **extras: Tensor) -> Tensor:
        blocks = [
            checkpoint(reference.attention, k=k, v=v, spec=spec, use_reentrant=False, **block)
            for block in reference.query_blocks(extras | {"q": q})
        ]
        out = torch.cat(blocks, 2).requires_grad_()
        self.seen.append((AttentionSpec.loads(spec), q.detach(), k.detach(), v.detach(), extras, out))
        return out

    def measure(self, probe: RecallProbe, generator: torch.Generator) -> None:
        ids = probe.ids.to(self.device)
        self.seen = []
        with torch.enable_grad():
            logits = self.run(ids[None], torch.arange(len(ids), device=self.device))[0, : probe.repeat].float()
            # With labels drawn from the model itself, squared gradients estimate the curvature of the KL.
            labels = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=generator)[:, 0]
            loss = torch.nn.functional.cross_entropy(logits, labels.to(self.device), reduction="sum")
            gradients = torch.autograd.grad(loss, [seen[-1] for seen in self.seen], materialize_grads=True)
        with torch.no_grad():
            for (spec, q, k, v, extras, _), gradient in zip(self.seen, gradients, strict=True):
                values = v[0].float().repeat_interleave(spec.group, 0)
                for block in reference.query_blocks(extras | {"q": q}):
                    _, _, keys, weights, _ = next(reference.probabilities(k=k, layer=spec, **block))
                    queries = block["start"] + torch.arange(block["q"].shape[2], device=self.device)
                    pull = gradient[0, :, queries].float() @ values[:, keys].mT
                    self._add(spec, probe, queries, keys, weights, pull)
        self.seen = []

    def _add(
        self, spec: AttentionSpec, probe: RecallProbe, queries: Tensor, keys: Tensor, weights: Tensor, pull: Tensor
    ) -> None:
        """`pull` is the gradient of the loss for each weight."""
        first_kept = torch.searchsorted(keys, queries[:, None] - self.spans + 1).expand(spec.heads, -1, -1)

        def cut_off(amounts: Tensor) -> Tensor:
            """Sums over the keys that each span hides, as [heads, queries, spans]."""
            return torch.nn.functional.pad((amounts * (keys >= self.sinks)).cumsum(-1), (1, 0)).gather(2, first_kept)

        whole = (weights * pull).sum(-1, keepdim=True)
        lost = cut_off(weights)
        change = (whole * lost - cut_off(weights * pull)) / (1 - lost).clamp(min=1e-3)
        by_kv_head = (spec.kv_heads, spec.group)
        self.text[spec.layer] += change.unflatten(0, by_kv_head).sum(1).square().sum(1).cpu() / (2 * probe.repeat)
        if (repeats := queries[:, None] >= probe.repeat).any():
            at_source = repeats & (keys >= probe.source) & (keys < probe.source + probe.passage)
            recall = cut_off(weights * at_source).sum(1) / probe.passage
            self.recall[spec.layer] += recall.square().unflatten(0, by_kv_head).sum(1).cpu()
