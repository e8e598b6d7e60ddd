"""Runs an export as its manifest says, beside the compiled model and the original."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnrewrite.errors import Error, PlanError
from attnrewrite.exporting.formats import Run
from attnrewrite.exporting.manifest import Interface
from attnrewrite.ir.specs import FULL
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.runtime.selfcheck import original_logits, random_ids
from attnrewrite.support.devices import product_dtype
from attnrewrite.support.limits import MOST_COMPARED_TOKENS

_PROMPT, _DECODES, _WIDEST, _KEPT = 13, 6, 256, 16
_FLOAT32_ERROR, _FLOAT16_ERROR, _COARSE_ERROR, _FP8_KL = 1e-3, 0.02, 0.15, 2e-3
_RULED_OUT = 1000
"""A logit this far below the largest has no probability."""


class ExportMismatch(Error):
    """An export does not load, does not run, or does not compute what the model does."""


@dataclass(frozen=True)
class StageError:
    stage: str
    against: str
    measure: str
    value: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.value <= self.allowed

    def __str__(self) -> str:
        return f"{self.stage}: {self.measure} {self.value:.1e} against the {self.against} (allowed {self.allowed:g})"


class _Session:
    """A cache for the exported graph, kept as docs/export.md tells users to keep it."""

    def __init__(self, run: Run, interface: Interface, batch: int) -> None:
        self.run, self.interface, self.lengths = run, interface, torch.zeros(batch, dtype=torch.int64)
        self.ports = {port.name: port for port in interface.inputs}
        self.cache: dict[str, Tensor] = {}
        self.states = {entry.input: self._zeros(entry.input) for entry in interface.states}

    def __call__(self, ids: Tensor, counts: Tensor, columns: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "input_lengths": counts, "past_lengths": self.lengths, "logit_columns": columns}
        self.lengths = self.lengths + counts
        for entry in self.interface.cache:
            inputs[entry.input] = self._zeros(entry.input, self.interface.slots(entry, int(self.lengths.max())))
            if (past := self.cache.get(entry.input)) is not None:
                inputs[entry.input][:, :, : past.shape[2]] = past
        try:
            outputs = self.run(inputs | self.states)
            self.cache = {entry.input: outputs[entry.output] for entry in self.interface.cache}
            self.states = {entry.input: outputs[entry.output] for entry in self.interface.states}
            logits = outputs["logits"]
        except Exception as error:  # Each runtime has errors of its own.
            raise ExportMismatch(f"the export does not run on {list(ids.shape)} tokens: {summary(error)}") from error
        if logits.shape != (*columns.shape, self.interface.outputs[0].shape[-1]):
            raise ExportMismatch(f"the export's logits have the shape {list(logits.shape)}, unlike its manifest's")
        return logits

    def _zeros(self, name: str, slots: int = 0) -> Tensor:
        _, *others = self.ports[name].shape
        shape = [len(self.lengths), *(slots if isinstance(size, str) else size for size in others)]
        return torch.zeros(shape, dtype=getattr(torch, self.ports[name].dtype))


def summary(error: BaseException) -> str:
    """The first cause, in one line. Exporters wrap it in pages of advice."""
    return summary(error.__cause__) if error.__cause__ else " ".join(str(error).split())[:300] or repr(error)


@torch.no_grad()
def compare(run: Run, interface: Interface, fast: CompiledModel) -> list[StageError]:
    """Raises ExportMismatch unless every comparison holds."""
    refuse_a_long_check(interface)
    planned, calls = parts_of(fast).planned, list(_calls(interface))
    ids = random_ids(parts_of(fast).runner, 3, calls[-1][2])

    pairs: dict[tuple[str, str], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    exact = min(planned.exact_tokens, ids.shape[1])
    original = original_logits(planned.model, ids[:1, :exact].to(fast.device))[0] if exact else ids[:0]
    session, cache = _Session(run, interface, 1), fast.new_cache()
    for stage, first, stop in calls:
        chunk, columns = ids[:1, first:stop], torch.arange(stop - first)[-_KEPT:]
        got = session(chunk, torch.tensor([stop - first]), columns[None])[0]
        pairs[stage, "compiled model"].append((got, fast(chunk, cache=cache, logits_to_keep=_KEPT).logits[0]))
        # Counted from the end, since some models return their last token's logits alone.
        rows = first + columns - (exact - len(original))
        if (known := (rows >= 0) & (rows < len(original))).any():
            pairs[stage, "original model"].append((got[known], original[rows[known]]))
    pairs["padded batch", "compiled model"] = list(_padded_batch(run, interface, fast, ids))

    comparisons = []
    for (stage, against), found in pairs.items():
        got, expected = (torch.cat(side).cpu().double() for side in zip(*found, strict=True))
        comparisons += [StageError(stage, against, *measured) for measured in _measures(got, expected, fast)]
    if failed := [comparison for comparison in comparisons if not comparison.ok]:
        raise ExportMismatch("\n  ".join(["the export's logits are wrong.", *map(str, failed)]))
    return comparisons


def refuse_a_long_check(interface: Interface) -> None:
    """The check feeds tokens until the first bucket and every window is full."""
    if (farthest := max(_edges(interface), default=0)) > MOST_COMPARED_TOKENS:
        raise PlanError(
            f"checking this export would take {farthest:,} tokens, and the limit is {MOST_COMPARED_TOKENS:,}. "
            "Use a smaller window or first bucket."
        )


def _edges(interface: Interface) -> dict[int, str]:
    edges = {interface.buckets[0]: "bucket change"} if len(interface.buckets) > 1 else {}
    for capacity in {entry.capacity for entry in interface.cache if entry.capacity < (interface.max_length or FULL)}:
        is_both = capacity == interface.buckets[0] < interface.buckets[-1]
        edges[capacity] = "bucket change, past the window" if is_both else "past the window"
    return edges


def _calls(interface: Interface) -> Iterator[tuple[str, int, int]]:
    """(stage, first token, stop) for one row, which crosses each edge token by token and then goes on in a chunk."""
    longest, length = interface.max_length or FULL, 0

    def advance(stage: str, goal: int, width: int) -> Iterator[tuple[str, int, int]]:
        nonlocal length
        while length < min(goal, longest):
            yield stage, length, (length := min(length + width, goal, longest))

    yield from advance("prefill", min([_PROMPT, *(max(bucket // 2, 1) for bucket in interface.buckets)]), _WIDEST)
    yield from advance("decode", length + _DECODES, 1)
    for edge, stage in sorted(_edges(interface).items()):
        yield from advance("prefill", edge - 2, _WIDEST)
        yield from advance(stage, length + _DECODES, 1)
        yield from advance(stage, length + _PROMPT, _WIDEST)


def _padded_batch(run: Run, interface: Interface, fast: CompiledModel, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows of different lengths, one of which starts late."""
    session, cache = _Session(run, interface, len(ids)), fast.new_cache(len(ids))
    first, second = ids[:, :_PROMPT].tensor_split([min(_PROMPT, ids.shape[1]) // 2 + 1], 1)
    for chunk, shares in ((first, (1, 0.5, 0)), (second, (0.5, 1, 1))):
        if width := chunk.shape[1]:
            counts, columns = (torch.tensor(shares) * width).long(), torch.arange(width).repeat(len(ids), 1)
            real = columns < counts[:, None]
            expected = fast(chunk, attention_mask=real.long(), cache=cache).logits.cpu()
            yield session(chunk.contiguous(), counts, columns)[real], expected[real]


def _measures(got: Tensor, expected: Tensor, fast: CompiledModel) -> Iterator[tuple[str, float, float]]:
    """Each is a name, a value and its limit. NaN in the export's logits makes the value NaN, which fails."""
    # Some models rule tokens out with a huge negative logit, which would drown every other difference.
    floor = expected.amax(-1, keepdim=True) - _RULED_OUT
    got, expected = got.maximum(floor), expected.maximum(floor)
    # Against the spread and not the size: a model may add the same large number to every logit.
    live = expected.masked_fill(expected == floor, torch.nan)
    spread = (live - live.nanmean(-1, keepdim=True)).nan_to_num().norm(dim=-1)
    errors = (got - expected).norm(dim=-1) / spread.clamp(min=1e-6)
    has_fp8 = parts_of(fast).planned.rounds
    if product_dtype(fast.dtype, fast.device).itemsize >= 4 and not has_fp8:
        yield "largest error", float(errors.max()), _FLOAT32_ERROR
        return
    # Rounding can tip a router or an FP8 value either way, which changes single tokens a lot.
    is_coarse = has_fp8 or fast.dtype == torch.bfloat16
    yield "median error", float(errors.median()), _COARSE_ERROR if is_coarse else _FLOAT16_ERROR
    if fast.dtype.itemsize >= 4:
        got, expected = got.log_softmax(-1), expected.log_softmax(-1)
        yield "mean KL", float((expected.exp() * (expected - got)).sum(-1).mean()), _FP8_KL
