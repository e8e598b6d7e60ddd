"""Renders kernels from the templates. Only numbers and our own names ever enter their source."""

import hashlib
import linecache
import math
import re
from functools import cache
from types import ModuleType
from typing import Any

import jinja2

from attnrewrite.ir.specs import FULL, PAGE


def stride_unit(size: int) -> int:
    """Kernels take a chunk's strides in this unit, which tells the compiler how wide their loads can be."""
    return math.gcd(size, 16)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["entry_of"] = "{}_entry".format
_TEMPLATES.globals.update(FULL=FULL, PAGE=PAGE, LOG2_E=math.log2(math.e), stride_unit=stride_unit)


def render(template: str, **options: Any) -> str:
    body = _TEMPLATES.get_template(f"{template}.jinja").render(options).strip()
    body = re.sub(r"\n\s*\n(?=\s)", "\n\n", body)
    extra = "from triton.language.extra import libdevice\n" if "libdevice." in body else ""
    return f"import triton\nimport triton.language as tl\n{extra}\n\n{body}\n"


@cache
def load(source: str) -> ModuleType:
    """Layers with equal specs get equal source, and so share one kernel."""
    name = f"attnrewrite_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # triton.jit reads a function's source. With no modification time, linecache keeps the entry for good.
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(True), f"<{name}>")
    module = ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), module.__dict__)
    return module
