"""Rules that restate an op in the terms that the other rules know."""

from torch.fx import Node

from attnrewrite.ir.nodes import aten, dtype_of, shape_of, token_axes
from attnrewrite.patterns.matcher import activation, anything, named, op, scalar, tensor
from attnrewrite.patterns.rules import Match, Mismatch, rule


@rule(op.baddbmm(tensor("bias"), activation("a"), activation("b"), beta=scalar("beta"), alpha=scalar("alpha")))
def scaled_product(match: Match) -> Node:
    product = match.emit(aten.mul.Tensor, match.emit(aten.matmul.default, match["a"], match["b"]), match["alpha"])
    if match["beta"] == 0:
        return product
    return match.emit(aten.add.Tensor, product, match.emit(aten.mul.Tensor, match["bias"], match["beta"]))


@rule(op.einsum(anything("equation"), [activation("a"), activation("b")]))
def einsum_product(match: Match) -> Node:
    """An einsum over a query axis and a key axis, as a matmul with the queries as its rows."""
    inputs, arrow, output = match["equation"].replace(" ", "").partition("->")
    if not arrow or "." in inputs:
        raise Mismatch("the equation must name its output and every axis")
    a, b = zip(inputs.split(","), (match["a"], match["b"]), strict=True)
    sizes = {letter: size for letters, node in (a, b) for letter, size in zip(letters, shape_of(node), strict=True)}
    tokens = [letter for letter in output if token_axes([sizes[letter]])]
    summed = set(inputs) - set(output) - {","}
    if len(summed) != 1 or len(token_axes(sizes.values())) != 2:
        raise Mismatch("it is not a product over queries and keys")
    (inner,), rows = summed, tokens[0]
    a, b = (a, b) if rows in a[0] else (b, a)
    columns = [letter for letter in b[0] if letter not in a[0]]
    if len(columns) != 1 or rows in b[0] or inner not in a[0] or inner not in b[0]:
        raise Mismatch("it is not a matrix product")
    batch = [letter for letter in output if letter not in (rows, *columns)]

    def arranged(letters: str, node: Node, order: list[str]) -> Node:
        moved = match.permute(node, [letters.index(letter) for letter in order if letter in letters])
        own = dict(zip(letters, shape_of(node), strict=True))
        return match.reshape(moved, [own.get(letter, 1) for letter in order])

    product = match.emit(
        aten.matmul.default, arranged(*a, [*batch, rows, inner]), arranged(*b, [*batch, inner, *columns])
    )
    return match.permute(product, [[*batch, rows, *columns].index(letter) for letter in output])


@rule(op.cumsum(op.to(named("real", op.ne(tensor("ids"), scalar("padding")))), -1))
def positions_from_padding(match: Match) -> Node:
    """RoBERTa numbers its tokens by counting those that are not padding, and padding never reaches our graph."""
    if match["ids"] is not match.program.tokens:
        raise Mismatch("it counts something other than the input tokens")
    real, padding = match["real"], int(match.number(match["padding"]))
    if match.program.padding_id not in (None, padding):
        raise Mismatch("the model leaves a second token out of a count")
    ones = match.full(shape_of(real), True, dtype_of(real))
    real.prepend(ones)
    real.replace_all_uses_with(ones)
    match.program.padding_id = padding
    match.program.notes.append(f"The model does not count token {padding}, so the mask must hide it.")
    return match.emit(aten.cumsum.default, *match.anchor.args, **match.anchor.kwargs)
