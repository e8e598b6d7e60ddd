"""Opens a saved cache whose stores are not those that its plan has now.

The file may hold expanded heads where the plan keeps a latent. Before version 5 it holds every token under a mask that
needs only some. Before version 4 it has the plan's bits in a layer that needs more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.pages import Numbers
from attnrewrite.cache.pool import Paged, PageTables
from attnrewrite.errors import InputError
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.program import Program, Store
from attnrewrite.ir.rotation import rotated
from attnrewrite.ir.specs import ring_slots
from attnrewrite.passes.buckets import KeepVisible
from attnrewrite.passes.codecs import Encode
from attnrewrite.passes.kv import IntegerCache
from attnrewrite.passes.latent import CacheLatent
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.plan.planner import Planned

_TOKENS_AT_ONCE = 512
_LEAST_ERROR, _ROUNDINGS = 1e-4, 4
_ROUNDED_NOISE, _ROUNDED_ERROR = 2**-6, 0.25


def writer_of(planned: Planned, version: int, tensors: Mapping[str, Tensor]) -> Program:
    """The program that wrote a file of this version with these tensors, if the file belongs to this plan."""
    passes = [x for x in planned.passes if version > 4 or not isinstance(x, KeepVisible)]
    passes = [replace(x, widened=()) if isinstance(x, IntegerCache) and version < 4 else x for x in passes]
    expanded = [CacheLatent() if isinstance(x, CacheLatent) else x for x in passes]
    for candidate in (passes, expanded):
        kept = next((at for at, own in enumerate(planned.passes) if candidate[at : at + 1] != [own]), None)
        program = planned.program if kept is None else apply_passes([*planned.stages.values()][kept], candidate[kept:])
        shapes = ((f"{at}.{name}", (x.heads, size)) for at, x in enumerate(program.stores) for name, size, _ in x.parts)
        if all(name in tensors and tensors[name].shape[1::2] == shape for name, shape in shapes):
            return program
    return planned.program


@dataclass
class Migration:
    planned: Planned
    writer: Program
    saved: Sequence[Paged]
    lengths: Sequence[int]
    overwritten: bool
    """Then a ring is sure to hold only the tokens that the next query sees."""
    precision: float

    def stores(self) -> list[Paged]:
        """Those that the plan has now."""
        program, made = self.planned.program, dict[int, Paged]()
        if program.stores == self.writer.stores:
            return list(self.saved)
        for layer in dict.fromkeys(program.layers_in_order()):
            old, new = ([x for x in p.attentions() if ops.spec_of(x).layer == layer] for p in (self.writer, program))
            for place, node in enumerate(new):
                sources = [old[place]] if len(old) == len(new) else old
                for is_exact, index in enumerate(_stores_of(program, node)):
                    made[index] = made.get(index) or self._store(program.stores[index], bool(is_exact), node, sources)
        others, old_others = (_other_stores(p) for p in (program, self.writer))
        if [program.stores[at] for at in others] != [self.writer.stores[at] for at in old_others]:
            raise InputError("was saved under another plan, with another latent.mode. Use that plan.")
        made |= {new: self.saved[old] for new, old in zip(others, old_others, strict=True)}
        return [made[index] for index in range(len(made))]

    def _store(self, store: Store, is_exact: bool, attention: Node, sources: list[Node]) -> Paged:
        main = [_stores_of(self.writer, source)[0] for source in sources]
        held = max(self.saved[at].tables.ring.capacity for at in main)
        capacity = min(ring_slots(store.spec.sinks, store.spec.reach), held)
        tables = PageTables.tight(store.spec.sinks, capacity, self.lengths)
        rows, tokens = tables.tokens(self.lengths)
        old = self.writer.stores[main[0]]
        if len(main) == 1 and (old.heads, old.parts) == (store.heads, store.parts):
            return Paged(tuple(self._read(main[0], rows, tokens)[0]), tables)
        spec, old_spec = ops.spec_of(attention), ops.spec_of(sources[0])
        if spec.latent_size or spec.values_in_keys > old_spec.values_in_keys:
            vectors = self._as_latents(spec.layer, sources, rows, tokens, in_two_parts=spec.values_in_keys)
        else:
            vectors, _ = self._vectors(sources[0], rows, tokens)
        if not is_exact and (codec := ops.stored(Operands(attention).k).codec):
            (k, *k_rest), (v, *v_rest) = (codec.encode(x.float()) for x in vectors)
            vectors = [k, v, *k_rest, *v_rest]
        return Paged(tuple(x.to(dtype) for x, (*_, dtype) in zip(vectors, store.parts, strict=True)), tables)

    def _read(self, index: int, rows: Numbers, tokens: Numbers) -> tuple[list[Tensor], Tensor]:
        """A saved store's parts for these tokens, and which of the tokens it really holds."""
        retention, (tensors, tables) = self.writer.stores[index].spec, self.saved[index]
        lengths = np.array(self.lengths)[rows]
        is_whole = lengths <= tables.ring.capacity * (not self.overwritten)
        is_held = is_whole | (tokens < retention.sinks) | (tokens > lengths - retention.reach)
        return list(map(tables.slots_of(rows, tokens).read, tensors)), torch.from_numpy(is_held)

    def _vectors(self, attention: Node, rows: Numbers, tokens: Numbers) -> tuple[list[Tensor], Tensor]:
        """The keys and the values that a saved attention has of these tokens, as exact as it has them."""
        main, *exact = _stores_of(self.writer, attention)
        (k, v, *rest), is_held = self._read(main, rows, tokens)
        if codec := ops.stored(Operands(attention).k).codec:
            k, v = codec.decode(k, *rest[: len(rest) // 2]), codec.decode(v, *rest[len(rest) // 2 :])
        for unrounded, is_exact in (self._read(index, rows, tokens) for index in exact):
            k, v = (torch.where(is_exact[:, None], *pair) for pair in zip(unrounded, (k, v), strict=True))
        return [k, v], is_held

    def _as_latents(
        self, layer: int, sources: list[Node], rows: Numbers, tokens: Numbers, in_two_parts: bool
    ) -> list[Tensor]:
        """Heads are projections of a latent, so least squares finds one that gives them again, up to their rounding.

        Where the heads that still see a token leave several, any will do.
        """
        program = self.planned.stages[CacheLatent.name] if in_two_parts else self.planned.program
        attention = next(node for node in program.attentions() if ops.spec_of(node).layer == layer)
        spec, given, evaluate = ops.spec_of(attention), Operands(attention), Evaluator(program, 1)
        weights = torch.cat([evaluate(given.key_weight), evaluate(given.value_weight)], 1)
        rotates = any(isinstance(x, IntegerCache) or (isinstance(x, Encode) and x.rotate) for x in self.planned.passes)
        latents = torch.zeros(len(tokens), spec.absorbed.key_size, dtype=torch.float64)
        heads, vectors, holds = zip(*(self._heads(x, spec.model_heads, rows, tokens) for x in sources), strict=True)
        patterns, of_token = torch.stack(holds, 1).unique(dim=0, return_inverse=True)
        for number, pattern in enumerate(patterns):
            if not (used := pattern.nonzero()[:, 0].tolist()):
                continue
            weight = weights[[head for at in used for head in heads[at]]].flatten(0, 1).double()
            # Along a direction that the weights shrink to their rounding, the file holds nothing but noise.
            noise = _ROUNDED_NOISE if self.planned.rounds else torch.finfo(weights.dtype).eps
            inverse = torch.linalg.pinv(weight, rtol=noise)
            for some in (of_token == number).nonzero()[:, 0].split(_TOKENS_AT_ONCE):
                k, v = (torch.cat([vectors[at][side][0, :, some] for at in used]).double() for side in range(2))
                k, v = (rotated(x, back=True) if rotates else x for x in (k, v))
                outputs = torch.cat([k[..., spec.own_channels], v], -1).transpose(0, 1).flatten(1)
                solved = outputs @ inverse.T
                self._check_solved(solved @ weight.T, outputs)
                latents[some] = torch.cat([solved, k[..., spec.shared_channels].mean(0)], -1)
        if not in_two_parts:
            return [latents[None, None]]
        parts = latents[None, None].split([spec.latent_size, spec.shared_size], -1)[::-1]
        return [rotated(x) if rotates else x for x in parts]

    def _heads(
        self, attention: Node, all_heads: Sequence[int], rows: Numbers, tokens: Numbers
    ) -> tuple[list[int], list[Tensor], Tensor]:
        """Which of a layer's KV heads a saved attention has, and its `_vectors`."""
        spec = ops.spec_of(attention)
        heads = [all_heads.index(head) // spec.group for head in spec.model_heads[:: spec.group]]
        return heads, *self._vectors(attention, rows, tokens)

    def _check_solved(self, again: Tensor, saved: Tensor) -> None:
        allowed = _ROUNDED_ERROR if self.planned.rounds else max(_ROUNDINGS * self.precision, _LEAST_ERROR)
        if not (again - saved).norm() <= allowed * saved.norm():
            raise InputError(
                "holds expanded heads that this model's weights do not make from any latent. "
                'Open it with latent.mode = "expand", or feed the tokens again.'
            )


def _other_stores(program: Program) -> list[int]:
    """Such as an indexer's keys, which are the same in any form of the attention's own."""
    own = {index for node in program.attentions() for index in _stores_of(program, node)}
    return [index for index in range(len(program.stores)) if index not in own]


def _stores_of(program: Program, attention: Node) -> list[int]:
    """The number of an attention's store, and that of its exact store if it has one."""
    firsts, given = [Operands(append).stores[0] for append in program.calls(ops.append)], Operands(attention)
    return [firsts.index(x) for x in (ops.stored(given.k).parts[0], given.k_exact) if x is not None]
