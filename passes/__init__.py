"""Passes: values that each make one visible change to the attention graph.

The names here are the public pass API; docs/passes.md is its tutorial.
"""

from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.ops import spec_of
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase
from attnrewrite.passes.mods import MaskMod, ScoreMod

__all__ = ["Editor", "MaskMod", "Operands", "Pass", "Phase", "Program", "ScoreMod", "spec_of"]
