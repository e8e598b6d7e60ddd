"""For a codec that a backend's kernels cannot read: decodes the pages that a step uses, and attends to the copy."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.base import Step
from attnrewrite.backends.lowering import Lowering
from attnrewrite.backends.pages import Numbers, Pages, StepTable, gather, spread
from attnrewrite.ir import codecs, ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, dtype_of, value_of
from attnrewrite.ir.specs import PAGE, Retention
from attnrewrite.support.devices import to_device


def decode_first(lowering: Lowering, attention: Node) -> Node:
    """Gives plain stores to an attention whose keys are still encoded. Returns the step that it must read them by."""
    given, editor = Operands(attention), Editor(lowering.program, attention)
    if given.k.target is not ops.decode:
        return lowering.step
    k_parts, v_parts = Operands(given.k).parts, Operands(given.v).parts
    retention, exact = lowering.store_specs[k_parts[0]], ops.spec_of(attention).exact_store
    decoder = _Decoder(Operands(given.k).codec, retention, exact)
    decoded = editor.emit_known((), operator.getitem, lowering.step)
    others = [given.k_exact, given.v_exact] if given.k_exact else []
    lowering.call(decoded, decoder, lowering.step, given.q, k_parts, v_parts, others)
    for place, side in enumerate("kv", 1):
        wide = value_of(getattr(given, side)).to(dtype_of(attention))
        setattr(given, side, store := editor.emit_known(wide, operator.getitem, decoded, place))
        lowering.store_specs[store] = retention
    return editor.emit_known((), operator.getitem, decoded, 0)


@dataclass(eq=False)
class _Decoder:
    codec: str
    retention: Retention
    exact_retention: Retention

    def __call__(
        self, step: Step, q: Tensor, k: Sequence[Tensor], v: Sequence[Tensor], exact: Sequence[Tensor]
    ) -> tuple[Step, Tensor, Tensor]:
        table = step.tables[self.retention]
        if (key := (_Decoder, self.retention)) not in step.memo:
            step.memo[key] = _compacted(step, table)
        shared, slots, sources, targets = step.memo[key]
        own = replace(shared)  # It holds this layer's decoded chunks, which must not outlive the layer.
        own.tables = shared.tables

        def plain(parts: Sequence[Tensor]) -> Tensor:
            vectors = codecs.decode([gather(part, sources) for part in parts], self.codec).to(q.dtype)
            store = vectors.new_zeros(1, vectors.shape[1], slots, vectors.shape[3]).index_copy_(2, targets, vectors)
            if table.has_deferred:
                own.defer(table, store, codecs.decode(list(map(step.deferred, parts)), self.codec).to(q.dtype))
            return store

        for store in exact:
            own.defer(step.tables[self.exact_retention], store, step.deferred(store))
        return own, plain(k), plain(v)


def _compacted(step: Step, table: StepTable) -> tuple[Step, int, Tensor, Tensor]:
    """The step for a copy that holds just its rows, the slots of that copy, and where each token moves from and to."""
    ends = np.where(step.counts, np.add(step.starts, step.counts), 0)
    firsts, sizes = side_by_side(ends.clip(max=table.capacity))
    # A slot that nobody has written may hold anything, and a codec could fail on it.
    rows, own = spread(0 * ends, np.where(table.is_deferred, step.starts, ends).clip(max=table.capacity))
    sources, targets = to_device(np.stack([table.place(rows, own), firsts[rows] + own]), step.device)
    pages = Pages(table.capacity, [range(first, first + size, PAGE) for first, size in zip(firsts, sizes, strict=True)])
    return replace(step, pages={**step.pages, table.spec: pages}, memo={}), int(sizes.sum()), sources, targets


def side_by_side(slots: Numbers) -> tuple[Numbers, Numbers]:
    """For rows that use this many slots and follow each other in whole pages: where each begins, and its size."""
    sizes = -(-slots // PAGE) * PAGE
    return sizes.cumsum() - sizes, sizes
