"""The portable backend follows the definition, and each op of an expression keeps its values in an exported file."""

import math

import pytest
import torch
from torch import nn

from attnrewrite.backends.portable.functions import portable_formula
from attnrewrite.exporting.formats import format_named
from attnrewrite.exporting.manifest import Interface, Port
from attnrewrite.expr import expressions as ex
from attnrewrite.expr.expressions import SCORE, H, K, Q, apply, cast, lookup, where
from attnrewrite.expr.formula import Formula
from tests.hard_variants import HARD_VARIANTS, check_variant
from tests.portable import PortableBackend

INTEGERS = [0, 1, -1, 7, -7, 3, 2**24 + 1, -(2**24) - 3, 2**31 + 5, -(2**31) - 9, 2**32 - 1, 2**40 + 1, 2**53 + 1]
ODD = [0.0, 1.0, -1.0, 0.3, -2.7, 1e-9, 1 + 2**-8, 1 + 3 * 2**-11, -30.0, 65520.0, math.inf, -math.inf, math.nan]
ROUND = [*(2.0**n for n in range(-3, 31)), *(2.0**n - 1 for n in range(2, 20)), *(n**2 for n in range(3, 4000, 97))]
UNARY = ("abs", *(op for op in ex.ON_FLOATS if op not in ("div", "fmod")))
BINARY = ("add", "sub", "mul", "minimum", "maximum", *ex.COMPARISONS)
OTHER = lookup(ODD, H)
FINITE = where(apply("abs", SCORE) < 1e10, SCORE, 0.1)
EXACT = {
    **{f"{op} of integers": apply(op, Q, K) for op in (*BINARY, *ex.ON_INTEGERS)},
    **{f"{op} of floats": apply(op, SCORE, OTHER) for op in (*BINARY, "div", "fmod")},
    **{op: apply(op, SCORE) for op in ("abs", "floor", "round_bfloat16", "round_float16")},
    "abs of integers": apply("abs", Q),
    "by a number": Q // -3 + Q % 5,
    "truth": ((Q < 0) & (K < 3)) | ~Q.equals(K),
    "where of integers": where(Q < K, Q, 2**40 + 3),
    "where of floats": where(H < 4, SCORE, 0.1),
    "where of truth": where(Q < K, Q < 3, K < 0),
    "table of truth": lookup([True, False, True], H % 3),
    "table of integers": lookup(INTEGERS, H),
    "table at one index": lookup([0.1, 0.2, 0.3], cast(apply("exp", 0.5), "int")) + SCORE,
    "casts": cast(FINITE, "int") + cast(SCORE < 0, "int"),
    "casts to float": cast(Q, "float") + cast(K < 0, "float"),
    # Buckets of distances are made like this, and one bit too little would choose another.
    "whole logarithms": apply("floor", apply("log2", SCORE)),
    "whole roots": apply("floor", apply("sqrt", SCORE)),
    "whole powers": apply("exp2", cast(H - 3, "float")),
}
ROUNDED = {op: apply(op, SCORE) for op in UNARY if op not in EXACT}
CASES = {(name, torch.float32): x for name, x in (EXACT | ROUNDED).items()}
CASES |= {(name, torch.float64): x for (name, _), x in CASES.items() if "score" in x.variables}


class Every(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formulas = {key: formula(x, key[1]) for key, x in CASES.items()}

    def forward(self, inputs):
        scores = {torch.float32: inputs["score"].float(), torch.float64: inputs["score"]}
        places = inputs["h"], inputs["q"], inputs["k"]
        return {f"{name}, {dtype}": run(*places, scores[dtype]) for (name, dtype), run in self.formulas.items()}


def ports(tensors):
    return [Port(name, list(x.shape), "") for name, x in tensors.items()]


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_every_op_keeps_its_values(format, tmp_path):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    assert {step.op for step in ex.steps(*CASES.values())} == set(ex.OPS)
    inputs = {
        "h": torch.arange(len(ODD))[:, None],
        "q": torch.tensor(INTEGERS)[:, None],
        "k": torch.tensor(INTEGERS),
        "score": torch.tensor(ODD + ROUND, dtype=torch.float64),
    }
    expected = Every(lambda x, dtype: Formula(x, torch.device("cpu"), dtype))(inputs)
    target = format_named(format, None)
    traced = torch.export.export(Every(portable_formula), (inputs,), strict=False)
    target.write(traced, Interface(ports(inputs), ports(expected), [], [], None), tmp_path)
    outputs = target.load(tmp_path)(inputs)
    for name, wanted in expected.items():
        op = name.partition(",")[0]
        error = 0 if op in EXACT else 4 * torch.finfo(wanted.dtype).eps
        near_zero = error if op in ("sin", "cos") else 0
        torch.testing.assert_close({name: outputs[name]}, {name: wanted}, rtol=error, atol=near_zero, equal_nan=True)


@pytest.mark.parametrize("name", HARD_VARIANTS)
def test_hard_variants(name):
    check_variant(name, PortableBackend())


def test_a_query_that_sees_only_its_sink_logit():
    check_variant("queries that see no key", PortableBackend(), sink_logits=torch.tensor([0.5, -1, 2, 0]))
