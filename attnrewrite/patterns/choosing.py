"""A mask that a model's indexer makes from its top keys, as the op `choose`."""

from dataclasses import replace

from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import TOKENS, aten, dtype_of, is_cast, operand, shape_of, value_of
from attnrewrite.ir.specs import ChoiceSpec
from attnrewrite.patterns.matcher import Pattern, activation, anything, named, one_of, op, scalar, tensor
from attnrewrite.patterns.rules import Match, Mismatch

_FACTORS = ("before relu", "after relu", "after the sum")


def _scaled(x: Pattern, name: str) -> Pattern:
    return one_of(x * scalar(name), x / scalar(name), x)


_dots = named("dots", activation("index_q") @ activation("index_keys"))
_rectified = _scaled(op.relu(_scaled(_dots, _FACTORS[0])), _FACTORS[1])
_summed = one_of(
    op.reshape(activation("row of weights") @ _rectified),
    op.sum(_rectified * activation("column of weights"), [-2]),
    op.sum(_rectified, [-2]),
)
_top = named("top", op.top_keys(one_of(named("summed", _scaled(_summed, _FACTORS[2])), _dots), anything("choice")))
_in_range = op.where(
    op.__and__(op.ge(tensor("top"), 0), op.lt(tensor("top"), anything("bound"))), _top, anything("spare")
)
TOP_KEYS_MASK = named("taken", op.slice(op.scatter(op.full(..., 0), -1, _in_range, True), -1, one_of(0, None), ..., 1))
"""True at the top keys. Those that are out of range go to a spare column, which is cut off."""


def chosen_keys(match: Match, of_pooled: bool = False) -> tuple[Node, ChoiceSpec]:
    """For a match of TOP_KEYS_MASK."""
    choice, q, keys = ChoiceSpec.loads(match["choice"]), match["index_q"], match["index_keys"]
    if choice.of_pooled != of_pooled:
        raise Mismatch(
            f"the indexer chooses among {'pooled keys' if choice.of_pooled else 'tokens'}, and attention does not"
        )
    if shape_of(match["taken"])[-2:] != (TOKENS, TOKENS) or {match["bound"], match["spare"]} != {match.program.length}:
        raise Mismatch("the top keys do not become a mask over all keys")
    if any(not match.number(match[name]) > 0 for name in _FACTORS if name in match):
        raise Mismatch("the indexer's scores have a factor that is not positive")
    is_summed, width = "summed" in match, shape_of(q)[-1]
    heads = shape_of(q)[-2 if is_summed else -3]
    shapes = {
        "index_q": (1, TOKENS, heads, width) if is_summed else (1, heads, TOKENS, width),
        "dots": (*shape_of(q)[:-1], TOKENS),
        "summed": (1, TOKENS, TOKENS),
        "row of weights": (1, TOKENS, 1, heads),
        "column of weights": (1, TOKENS, heads, 1),
    }
    if value_of(keys).numel() != width * TOKENS or any(shape_of(match[x]) != shapes[x] for x in shapes if x in match):
        raise Mismatch("the indexer's heads do not share one key for each token or group")
    choice = replace(choice, heads=heads, choosers=1 if is_summed else heads, width=width, relu=is_summed)
    summaries = match.reshape(match.transpose(keys), [1, 1, TOKENS, width])
    q = match.permute(q, [0, 2, 1, 3]) if is_summed else q
    weights = match.captures.get("row of weights", match.captures.get("column of weights"))
    by_head = (
        {}
        if weights is None
        else {"weights": match.permute(match.reshape(weights, [1, TOKENS, heads, 1]), [0, 2, 1, 3])}
    )
    return match.emit(ops.choose, q, _before_widening(match, summaries), choice.dumps(), [], **by_head), choice


def _before_widening(editor: Editor, x: Node) -> Node:
    """Models widen an indexer's keys for the product. `choose` does that itself, and the cache stays narrow."""
    source = x
    while source.target in (aten.reshape.default, aten.permute.default):
        source = operand(source)
    is_widened = is_cast(source) and dtype_of(operand(source)).itemsize < dtype_of(source).itemsize
    return editor.cast(x, dtype_of(operand(source))) if is_widened else x
