"""What was found in a model and what the plan did to it, layer by layer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import nn
from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.analysis.own_cache import OwnCache
from attnrewrite.backends.base import Backend
from attnrewrite.capture.shallow_copy import quantised_modules
from attnrewrite.expr.expressions import Expr
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import ScaledFp8
from attnrewrite.ir.nodes import dtype_of, operand
from attnrewrite.ir.program import Mixer
from attnrewrite.ir.specs import FULL
from attnrewrite.passes import Pass, Phase
from attnrewrite.passes.pipeline import FIRST_STAGE
from attnrewrite.plan.planner import Planned, choose_fusion
from attnrewrite.runtime.runner import Sizing
from attnrewrite.runtime.warmup import count_compilations
from attnrewrite.support.identity import model_name
from attnrewrite.support.limits import MOST_ROWS, MOST_TOKENS, check_count

FORMAT_VERSION = 1
_HIDING = Phase.CHOICE, Phase.WINDOW, Phase.MASK


@dataclass(frozen=True)
class LayerReport:
    index: int
    module: str
    rule: str
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    mask: str
    sinks: int
    spans: list[int | str]
    """For each query head, its window or "full"."""
    encoding: str
    """How the layer itself sees positions."""
    positions: str
    """cache or absolute"""
    cache_dtype: str
    backend: str


class Report:
    def __init__(self, planned: Planned, backend: Backend) -> None:
        program = planned.program
        self.model, self.plan, self.backend = model_name(planned.model), planned.plan, backend.name
        self.positions = "cache" if planned.most_positions < FULL else "absolute"
        self.max_tokens = program.limit.tokens if program.limit.tokens < FULL else None
        """The longest context for which the model is defined, whatever the cache could hold."""
        self.fused, self.fuse_reason = planned.fusion or choose_fusion(planned.plan, planned.model, backend)
        limit = f"At most {self.max_tokens:,} tokens: {program.limit.reason}." if self.max_tokens else ""
        self.notes = list(filter(None, [backend.note, *planned.notes, limit]))
        self.passes = list(planned.stages)[1:]
        self.layers = [self._layer(planned, layer, backend) for layer in planned.layers]
        self._found = planned.layers
        self._clipped = program.clip_counter()
        self._model = planned.model
        self._weights = _weight_bytes(planned)
        self._sizing = Sizing(program, backend, planned.plan.buckets)
        self._layout = self._sizing.layout
        self._program = program

    def _layer(self, planned: Planned, layer: Layer, backend: Backend) -> LayerReport:
        spec = layer.spec
        nodes = [node for node in planned.program.attentions() if ops.spec_of(node).layer == spec.layer]
        formats = dict.fromkeys(_format(operand(nodes[0], index)) for index in (1, 2))
        lowered = ops.spec_of(nodes[0])
        features = [*dict.fromkeys(map(backend.describe, nodes))]
        features += ["FP8 matmuls"] if lowered.fp8_scores or lowered.fp8_values else []
        encodings = [f"rope {layer.rope}" if layer.rope else "", "alibi" if spec.standard.slopes else ""]
        unchanged = LayerReport(
            index=spec.layer,
            module=layer.module,
            rule=layer.rule,
            heads=spec.heads,
            kv_heads=sum(ops.spec_of(node).kv_heads for node in nodes),
            key_size=spec.key_size,
            value_size=spec.value_size,
            mask=_mask(layer, planned.passes),
            sinks=0,
            spans=["full"] * spec.heads,
            encoding=", ".join(filter(None, encodings)) or "none",
            positions=self.positions,
            cache_dtype="/".join(formats),
            backend=f"{backend.name} ({', '.join(features)})" if any(features) else backend.name,
        )
        decided = (current.report_fields(layer) for current in planned.passes)
        return replace(unchanged, **{name: value for fields in decided for name, value in fields.items()})

    @property
    def clipped(self) -> int:
        """How many values have saturated under static FP8 scales so far. Reading it waits for the device."""
        return 0 if self._clipped is None else int(self._clipped)

    @cached_property
    def _own_cache(self) -> OwnCache | None:
        return OwnCache.of(self._model)

    def _original_bytes(self, length: int, batch: int) -> list[int]:
        """By layer. A model with no cache of its own is given a plain one, of the keys and values that it can see."""
        sizes = [0] * len(self.layers)
        storing = sorted({store.layer for store in self._layout.stores})
        for store in self._layout.stores:  # Any cache must hold an indexer's keys, and pooled ones.
            if self._found[store.layer].spec.chooses and store.parts[0][0] in ("summaries", "pooled"):
                sizes[store.layer] += batch * length * store.slot_bytes
        if self._own_cache and storing:
            held = self._own_cache.bytes_by_layer(length, batch)
            for place, count in enumerate(held):  # Several of our layers may share one of the model's.
                sizes[storing[place * len(storing) // len(held)]] += count
            return sizes
        for index in storing:
            layer = self._found[index]
            slot_bytes = layer.kv_heads * (layer.spec.key_size + layer.spec.value_size) * layer.dtype.itemsize
            sizes[index] += batch * min(length, layer.spec.reach) * slot_bytes
        return sizes

    def to_dict(self, length: int = 4096, batch: int = 1) -> dict[str, Any]:
        """For JSON, with the cache's size at `length` tokens beside that of the model's own cache."""
        length = check_count("length", length, MOST_TOKENS, least=0)
        batch = check_count("batch", batch, MOST_ROWS)
        layers = []
        for layer, original_bytes in zip(self.layers, self._original_bytes(length, batch), strict=True):
            stores = [store for store in self._layout.stores if store.layer == layer.index]
            slots = [self._layout.slots(store.spec, length) for store in stores]
            nbytes = batch * sum(store.slot_bytes * count for store, count in zip(stores, slots, strict=True))
            sizes = {"slots": max(slots, default=0), "cache_bytes": nbytes, "original_cache_bytes": original_bytes}
            layers.append(asdict(layer) | sizes)
        states = self._layout.state_bytes
        in_states = {"cache_bytes": states, "original_cache_bytes": (self._own_cache or self._layout).state_bytes}
        return {
            "version": FORMAT_VERSION,
            "model": self.model,
            "plan": self.plan.to_dict(),
            "backend": self.backend,
            "fused": self.fused,
            "fuse_reason": self.fuse_reason,
            "passes": self.passes,
            "positions": self.positions,
            "max_tokens": self.max_tokens,
            "length": length,
            "batch": batch,
            **{key: sum(layer[key] for layer in layers) + batch * size for key, size in in_states.items()},
            "original_cache_measured": self._own_cache is not None,
            **self._weights,
            "compilations": count_compilations(self._sizing, self._program, length),
            "clipped": self.clipped,
            "notes": self.notes,
            "layers": layers,
            "mixers": [_mixer(mixer, batch) for mixer in self._layout.mixers],
        }

    def __repr__(self) -> str:
        def summary(layer: LayerReport) -> str:
            heads = f"{layer.heads}/{layer.kv_heads} heads of {layer.key_size}"
            return f"{layer.rule}; {heads}; {layer.mask}; {layer.encoding}; {layer.cache_dtype}; {layer.backend}"

        lines = [f"{self.model}: passes {', '.join(self.passes)}; {self.positions} positions"]
        lines.append(describe_fusion(self.fused, self.fuse_reason))
        for text, equal in groupby(self.layers, summary):
            lines.append(f"layer {index_ranges([layer.index for layer in equal])}: {text}")
        for (op, shape), count in Counter((mixer.op, mixer.shape) for mixer in self._layout.mixers).items():
            lines.append(f"{count} x {op}, with a state of {' x '.join(map(str, shape))}")
        return "\n".join(lines + self.notes + ([f"{self.clipped:,} values were clipped."] if self.clipped else []))


def describe_fusion(is_fused: bool, reason: str) -> str:
    return f"{'fused' if is_fused else 'unfused'}: {reason.rstrip('.')}"


def index_ranges(indices: list[int]) -> str:
    """`0-2,5` for [0, 1, 2, 5]."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _weight_bytes(planned: Planned) -> dict[str, int]:
    """With the plan and without it. Both count the weights that the graph does not read, such as a vision tower's."""

    def distinct(values: Iterable[Any]) -> int:
        return sum({id(x): x.nbytes for x in values if isinstance(x, nn.Parameter)}.values())

    model = planned.model
    in_buffers = sum(x.nbytes for path in quantised_modules(model) for x in model.get_submodule(path).buffers())
    original = distinct(model.parameters()) + in_buffers
    change = distinct(planned.program.attributes.values()) - distinct(planned.stages[FIRST_STAGE].attributes.values())
    return {"weight_bytes": original + change, "original_weight_bytes": original}


def _format(vectors: Node) -> str:
    codec, parts = ops.stored(vectors)
    return codec.name if codec and codec != ScaledFp8() else str(dtype_of(parts[0])).removeprefix("torch.")


def _mixer(mixer: Mixer, batch: int) -> dict[str, Any]:
    state = {"state_shape": list(mixer.shape), "state_dtype": str(mixer.dtype).removeprefix("torch.")}
    return {"module": mixer.module, "op": mixer.op, **state, "state_bytes": batch * mixer.nbytes}


def _mask(layer: Layer, passes: list[Pass]) -> str:
    """Which keys a query sees, and then what happens to their scores."""
    spec, own = layer.spec, layer.spec.standard
    seen = [current.report(layer) for current in passes if current.phase in _HIDING]
    seen += [f"own window {own.window}"] if own.window < FULL else []
    seen += [f"own chunks {own.block}"] if own.block < FULL else []
    seen += [f"pooled keys of {spec.pooled} tokens"] if spec.pooled else []
    if choice := layer.choice:
        pages = "pooled keys" if spec.pooled else f"pages of {choice.page}" if choice.page > 1 else "tokens"
        seen.append(f"indexer chooses {choice.keep + (not choice.ranks_own)} {pages}")
    seen += [_short("own mask", spec.mask)] if spec.mask is not own.mask else []
    extras = [f"softcap {own.softcap:g}"] if own.softcap else []
    extras += [_short("own score", spec.score)] if spec.score is not own.score else []
    extras += ["bias by distance"] if spec.distances else []
    extras += ["sink logits"] if layer.sink_logits else []
    extras += [current.report(layer) for current in passes if current.phase not in _HIDING]
    return ", ".join([*(list(filter(None, seen)) or ["causal"]), *filter(None, extras)])


def _short(title: str, expression: Expr) -> str:
    return f"{title} {expression.brief}".rstrip()
