"""Pattern rules, which turn each spelling of attention into our ops.

The names here are the public rule API; docs/guides/adding-a-family.md is its tutorial.
"""

from attnrewrite.patterns.matcher import Pattern, named, one_of, op, scalar, tensor
from attnrewrite.patterns.mixers import mixer, scan
from attnrewrite.patterns.rules import Match, Mismatch, Rule, rule

__all__ = ["Match", "Mismatch", "Pattern", "Rule", "mixer", "named", "one_of", "op", "rule", "scalar", "scan", "tensor"]
