"""Passes: values that each make one visible change to the attention graph.

The names here are the public pass API; docs/passes.md describes it.
"""

from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.eviction import Seen
from attnrewrite.ir.nodes import Operands
from attnrewrite.ir.ops import spec_of
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Section
from attnrewrite.passes.codecs import Encode
from attnrewrite.passes.evict import Evict
from attnrewrite.passes.mods import MaskMod, ScoreMod, masked_copy
from attnrewrite.passes.select import Select

__all__ = [
    "Codec",
    "Editor",
    "Encode",
    "Evict",
    "MaskMod",
    "Operands",
    "Pass",
    "Phase",
    "Program",
    "ScoreMod",
    "Section",
    "Seen",
    "Select",
    "masked_copy",
    "spec_of",
]
