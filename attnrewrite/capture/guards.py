"""What a trace took the length to be, and where in the model's code it did."""

import inspect
import re
from collections import Counter
from pathlib import Path

import sympy
import torch
from torch.fx import Node

from attnrewrite.capture.formulas import Assumption, shown
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.nodes import arguments, descendants, op_name, operand, shape_of, value_of
from attnrewrite.support.torch_private import shape_guards, symbol_of, tree_leaves


def length_guards(length: torch.SymInt) -> list[Assumption]:
    """What the model's Python, and torch's own, took the length to be."""
    found = {}
    for formula, place in shape_guards(length):
        if formula.free_symbols == {symbol_of(length)}:
            in_torch = isinstance(place, str) or Path(place.filename).is_relative_to(Path(torch.__file__).parent)
            code = "the model's code" if in_torch else f"{Path(place.filename).name}, line {place.lineno}"
            what = f"{code} (it assumed {shown(formula)})"
            found[formula] = Assumption(formula, what, in_torch and isinstance(formula, sympy.Ne))
    return list(found.values())


def one_length_only(source: Node, length: int) -> UnsupportedModel:
    """The refusal for a trace, with the token input `source`, in which the length is no longer a symbol."""

    def takes_one_token(node: Node) -> bool:
        is_cut = op_name(node) in ("select", "slice", "unbind", "split", "chunk")
        if not is_cut or shape_of(operand(node))[-2:] == (length, length):  # A cut of the scores takes no token.
            return False
        axis, result = arguments(node)["dim"], tree_leaves(value_of(node))[0]
        return bool(
            shape_of(operand(node))[axis] == length and result.numel() * length == value_of(operand(node)).numel()
        )

    def takes_only_a_shape(node: Node) -> bool:
        return op_name(node) == "sym_size" or op_name(node).startswith("new_") or op_name(node).endswith("_like")

    picks = list(filter(takes_one_token, descendants([source], stop=takes_only_a_shape)))
    if sum(len(tree_leaves(value_of(node))) for node in picks) >= length:
        return UnsupportedModel(
            f"{Counter(map(module_path, picks)).most_common(1)[0][0] or 'the model'} takes the tokens one by one in "
            "a Python loop. docs/hybrids.md shows how to add a recurrence to the catalogue."
        )
    places = (place for formula, place in shape_guards(value_of(source)) if isinstance(formula, sympy.Eq))
    code = next(
        (f"{Path(at.filename).name}, line {at.lineno}" for at in places if not isinstance(at, str)), "the model"
    )
    return UnsupportedModel(
        f"{code} turns the length into a plain number, as int() and range() do, so the trace holds for one length "
        "only. Compute it with tensor ops, such as torch.arange(length), and with the size as torch gives it."
    )


def calling_site() -> str:
    """`file:line:instruction` of the code outside torch and this package that led here."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "attnrewrite"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}" if frame else ""


def module_path(node: Node) -> str:
    """The module in which an exported node was traced."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = str(paths[-1]).removeprefix("model").lstrip(".") if paths else ""
    return re.sub(r"\.slice\(None, \w+, None\)", "", path)  # Left by `layers[:count]`.
