"""What keeps an attention from Habana's kernels, in the words of the report."""

import math

import torch
from torch.fx import Node

from attnrewrite.expr.expressions import SCORE, Expr
from attnrewrite.expr.variants import split_bias
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, dtype_of


def why_not_sdpa(attention: Node) -> list[str]:
    """Empty where `FusedSDPA` or `fp8_fused_sdpa` computes this attention."""
    spec = ops.spec_of(attention)
    given = Operands(attention)
    rest, bias = split_bias(spec.for_all.score)
    mask_is_bfloat16 = spec.fp8_scores or spec.fp8_values or dtype_of(attention) != torch.float32
    one_scale_each = len(spec.shared_scales) == 3 and spec.probability_scale is not None
    score_name = "softcap" if spec.familiar.softcap else "a score function that is not a bias"
    bias_name = "ALiBi" if spec.familiar.slopes else "a bias"
    obstacles = {
        score_name: rest is not SCORE,
        "sink logits": given.sink_logits is not None,
        "sinks at cache positions": given.sink_query is not None,
        f"{bias_name}, which a bfloat16 mask would round": mask_is_bfloat16 and not _only_hides(bias),
        "FP8 in only one matmul": spec.fp8_scores != spec.fp8_values,
        "FP8 scales for each token or head": spec.fp8_scores and spec.fp8_values and not one_scale_each,
    }
    return [reason for reason, present in obstacles.items() if present]


def _only_hides(bias: Expr) -> bool:
    """Whether it is 0 or -inf everywhere, which leaves nothing to round."""
    if bias.op == "where":
        return all(map(_only_hides, bias.args[1:]))
    return bias.op == "number" and bias.value in (0, -math.inf)
