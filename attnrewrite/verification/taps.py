"""Checks each attention of a backend by itself: its outputs against the reference on its own inputs, with no cache."""

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.linalg import vector_norm

from attnrewrite.ir import ops, reference
from attnrewrite.ir.codecs import decode
from attnrewrite.ir.nodes import Operands, Varies, arguments, varies
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec


class Tap(nn.Module):
    """Keeps what one attention took and gave for the first row of the batch."""

    def __init__(self, spec: AttentionSpec, codecs: dict[str, str]) -> None:
        super().__init__()
        self.spec = spec
        self.codecs = codecs
        """Of the operands that it is given as parts, which are named as in `k 0` and `k 1`."""
        self.pieces: list[dict[str, Tensor]] = []
        self.fixed: dict[str, Tensor] = {}

    def forward(self, count: Tensor, by_token: dict[str, Tensor], fixed: dict[str, Tensor]) -> None:
        self.pieces.append({name: x[:, :, : int(count[0])].to("cpu", copy=True) for name, x in by_token.items()})
        self.fixed = {name: x.cpu() for name, x in fixed.items()}

    def errors(self) -> Tensor:
        """For each token, the error of the output as a share of its size."""
        seen = {name: torch.cat([piece[name] for piece in self.pieces], 2) for name in self.pieces[0]} | self.fixed
        for side, codec in self.codecs.items():
            seen[side] = decode([seen.pop(name) for name in list(seen) if name.startswith(f"{side} ")], codec)
        seen = {name: x.float() for name, x in seen.items()}
        got = seen.pop("out")
        wanted = torch.cat([reference.attention(**x, spec=self.spec.dumps()) for x in reference.query_blocks(seen)], 2)
        sizes = vector_norm(wanted, dim=(0, 1, 3))
        errors: Tensor = vector_norm(got - wanted, dim=(0, 1, 3)) / sizes.clamp(min=max(float(sizes.median()), 1e-30))
        return errors.nan_to_num(torch.inf, torch.inf)


def with_taps(program: Program) -> tuple[Program, list[Tap]]:
    program = program.copy()
    taps: list[Tap] = []
    written = program.new_tokens()
    # A tap runs the attention again without a cache, and must not write to what the real one does.
    left_out = ("start", "count", *ops.TRAITS[ops.attention].writes)
    # One that chooses its keys rests on more than its operands' new tokens.
    for node in (node for node in program.attentions() if not ops.spec_of(node).chooses):
        operands = arguments(node) | {"out": node}
        codecs = {side: Operands(operands[side]).codec for side in "kv" if operands[side].target is ops.decode}
        for side in codecs:
            operands |= {f"{side} {at}": part for at, part in enumerate(Operands(operands.pop(side)).parts)}
        given = {key: written.get(x, x) for key, x in operands.items() if isinstance(x, Node) and key not in left_out}
        by_token = {name: value for name, value in given.items() if varies(value) is Varies.WITH_TOKENS}
        fixed = {name: value for name, value in given.items() if name not in by_token}
        name = f"tap_{len(taps)}"
        taps.append(Tap(ops.spec_of(node), codecs))
        program.attributes[name] = taps[-1]
        with program.graph.inserting_after(node):
            call = program.graph.create_node("call_module", name, (operands["count"], by_token, fixed))
        call.meta.update(val=None, varies=Varies.WITH_TOKENS)
    return program, taps
