"""Weights of 8 or 4 bits, for linear layers and experts. `ir/packed.py` has the formats."""

import math
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from attnrewrite.analysis.products import Product, find_products, output_heads, routers
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, Varies, aten, dtype_of, module_of
from attnrewrite.ir.packed import Packed, pack_weight
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Silent, Unreported
from attnrewrite.plan import keys
from attnrewrite.support.limits import MOST_TOKENS, check_count

_BITS = {"int8": 8, "int4": 4, "fp8": 8}
_USUAL_GROUP = 32


@dataclass(frozen=True)
class Weights(Section, section="weights", phase=Phase.WEIGHTS):
    format: str | None = None
    group: int = _USUAL_GROUP
    skip: tuple[str, ...] = ()
    round_inputs: bool = False

    def __post_init__(self) -> None:
        self._check("format", keys.choice, _BITS)
        self._check("group", check_count, MOST_TOKENS, 2, PlanError)
        self._check("skip", _patterns)
        self._check("round_inputs", keys.flag)
        if self.format is None and (self.group != _USUAL_GROUP or self.skip or self.round_inputs):
            raise PlanError(f"weights.format is missing; choose one of {', '.join(_BITS)}")
        if self.format == "fp8" and self.group != _USUAL_GROUP:
            raise PlanError("FP8 weights have one scale for each output. Remove weights.group, or use int8.")
        if self.format == "int4" and self.group % 2:
            raise PlanError(f"weights.group is {self.group}, and int4 packs channels in pairs. Use an even number.")
        if self.round_inputs and self.format != "fp8":
            raise PlanError('weights.round_inputs goes with weights.format = "fp8"')

    def choose_passes(self, planning: Planning) -> list[Pass]:
        if self.format is None:
            return [KeepPacked()] if planning.found.calls(ops.unpack_weight) else []
        paths = [path for path, _ in planning.model.named_modules(remove_duplicate=False)]
        for pattern in (pattern for pattern in self.skip if not any(_matches(path, pattern) for path in paths)):
            close = get_close_matches(pattern, {path.rpartition(".")[2] for path in paths}, n=1)
            advice = f"Did you mean {close[0]}?" if close else "Give a path such as lm_head or layers.*.mlp."
            raise PlanError(f"weights.skip has {pattern!r}, which matches no module. {advice}")
        packing = PackWeights(self.format, self.group, self.skip, planning.fp8_max, _adapters(planning.model))

        return [packing, RoundInputs()] if self.round_inputs else [packing]


def _adapters(model: nn.Module) -> frozenset[str]:
    """The weights that learn in a model that is mostly frozen. Packed, they could not."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    learning = frozenset(name for name, weight in weights.items() if weight.requires_grad)
    is_few = 2 * sum(weights[name].numel() for name in learning) < sum(x.numel() for x in weights.values())
    return learning if is_few else frozenset()


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not all(isinstance(pattern, str) and pattern for pattern in listed):
        raise PlanError(f'{key} is {value!r}; use a list of module paths, such as ["lm_head"]')
    return tuple(listed)


def _matches(path: str, pattern: str) -> bool:
    """Whether the pattern names the module or one around it, by whole parts of the path."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


@dataclass(frozen=True)
class PackWeights(Unreported, name="weights", phase=Phase.WEIGHTS):
    format: str
    group: int
    skip: tuple[str, ...]
    fp8_max: float
    adapters: frozenset[str] = frozenset()

    makes = (ops.unpack_weight, *ops.PACKED_PRODUCTS)

    def fingerprint(self) -> Any:
        return [self.format, self.fp8_max if self.format == "fp8" else self.group, sorted(self.skip)]

    def pack(self, weight: Tensor, bits: int, is_transposed: bool) -> Packed:
        weight = weight.detach().mT if is_transposed else weight.detach()
        if self.format == "fp8":
            return pack_weight(weight, bits, weight.shape[-1], self.fp8_max)
        return pack_weight(weight, bits, self.group)

    def apply(self, program: Program) -> None:
        products = find_products(program)
        # A router is small, and an error in it changes which experts run.
        left, heads = routers(products), output_heads(program, products)
        chosen = [product for product in products if product not in left and self._takes(program, product)]
        if not chosen and not program.calls(ops.unpack_weight):
            raise PlanError("[weights] finds no linear layer that is neither skipped nor quantised already. Remove it.")
        self._check_group(chosen)
        program.packed = dict(program.packed)
        unpacked: dict[tuple[int, bool], Node] = {}
        # The head comes first, since it decides the bits of a weight that it shares.
        for product in sorted(chosen, key=lambda product: product not in heads):
            name, is_transposed = str(product.weight.target), product.is_transposed
            if (key := (id(program.attributes[name]), is_transposed)) not in unpacked:
                program.packed[name] = (8 if product in heads else _BITS[self.format], is_transposed)
                packed = self.pack(program.attributes[name], *program.packed[name])
                unpacked[key] = add_packed(program, product.weight, packed, is_transposed)
            _multiply_packed(product, unpacked[key])
        for node in program.calls(aten.embedding.default):
            table = Operands(node).weight
            tied = unpacked.get((id(program.attributes.get(table.target)), False))
            if tied and self.format != "fp8" and Operands(tied).bits == 8 and not self._skips(node):
                Operands(node).weight = tied
        _fold_unpacking(program)

    def _skips(self, node: Node) -> bool:
        return any(_matches(module_of(node), pattern) for pattern in self.skip)

    def _takes(self, program: Program, product: Product) -> bool:
        weight = program.attributes[str(product.weight.target)] if product.weight.op == "get_attr" else None
        return isinstance(weight, nn.Parameter) and not (
            self._skips(product.node) or product.weight.target in self.adapters
        )

    def _check_group(self, products: list[Product]) -> None:
        if self.format == "fp8":
            return
        for product in (product for product in products if product.inputs % self.group):
            fitting = math.gcd(_USUAL_GROUP, *(other.inputs for other in products))
            advice = f"Set it to {fitting}, or add" if fitting > 1 else "Add"
            raise PlanError(
                f"weights.group is {self.group}, which does not divide the {product.inputs} inputs of "
                f"{module_of(product.node) or 'the top module'}. {advice} that module to weights.skip."
            )


def add_packed(program: Program, weight: Node, packed: Packed, is_transposed: bool) -> Node:
    """Adds the codes to the graph. The result unpacks them into `weight`, or into its transpose."""
    first = program.length.next  # A tied weight may be read earlier, by another name.

    def add(part: str, tensor: Tensor) -> Node:
        path = f"{weight.target}_{part}" + "_t" * is_transposed
        program.attributes[path] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
        with program.graph.inserting_before(first):
            node = program.graph.create_node("get_attr", path)
        node.meta.update(val=tensor.new_empty(tensor.shape, device="meta"), varies=Varies.WITH_WEIGHTS)
        return node

    codes, scales = add("codes", packed.codes), add("scales", packed.scales)
    zeros = None if packed.zeros is None else add("zeros", packed.zeros)
    return Editor(program, first).emit(ops.unpack_weight, codes, scales, packed.bits, dtype_of(weight), zeros)


@dataclass(frozen=True)
class KeepPacked(Silent, name="packed", phase=Phase.WEIGHTS):
    """For a model whose weights come packed."""

    exact = True
    makes = ops.PACKED_PRODUCTS

    def apply(self, program: Program) -> None:
        _fold_unpacking(program)


@dataclass(frozen=True)
class RoundInputs(Unreported, name="round_inputs", phase=Phase.WEIGHTS):
    """Rounds what meets an FP8 weight to FP8 as well, so that hardware can multiply the two as they are."""

    rounds = True
    makes = (ops.round_to_fp8,)

    def apply(self, program: Program) -> None:
        for node in [node for node in program.graph.nodes if node.target in ops.PACKED_PRODUCTS]:
            given = Operands(node)
            if dtype_of(given.codes).is_floating_point:
                given.x = Editor(program, node).emit(ops.round_to_fp8, given.x)


def _fold_unpacking(program: Program) -> None:
    """Products read the codes themselves, and a lookup unpacks only the rows that it finds."""
    for product in find_products(program):
        if product.weight.target is ops.unpack_weight and not product.is_transposed:
            _multiply_packed(product, product.weight)
    for node in program.calls(aten.embedding.default):
        if (table := Operands(node).weight).target is ops.unpack_weight:
            editor, whole, ids = Editor(program, node), Operands(table), Operands(node).indices
            parts = (whole.codes, whole.scales, whole.zeros)
            codes, scales, zeros = (part and editor.emit(aten.embedding.default, part, ids) for part in parts)
            editor.replace(editor.emit(ops.unpack_weight, codes, scales, whole.bits, whole.dtype, zeros))


def _multiply_packed(product: Product, unpacked: Node) -> None:
    node, weight = product.node, Operands(unpacked)
    operands = product.x, weight.codes, weight.scales, weight.bits
    node.kwargs = {}
    if product.experts is None:
        node.target, node.args = ops.packed_linear, (*operands, weight.zeros, product.bias)
    else:
        node.target, node.args = ops.packed_routed_linear, (*operands, product.experts, weight.zeros)
