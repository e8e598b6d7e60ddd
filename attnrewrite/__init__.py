"""A compiler for the attention in language models: `fast = attnrewrite.compile(model, plan)`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnrewrite.errors import BackendUnavailable, ContextOverflow, Error, InputError, PlanError, UnsupportedModel

if TYPE_CHECKING:
    from attnrewrite.calibration import calibrate
    from attnrewrite.compiler import compile
    from attnrewrite.engine.engine import Engine
    from attnrewrite.engine.requests import Request
    from attnrewrite.exporting import export
    from attnrewrite.plan.plan import Plan
    from attnrewrite.verification.checks import verify

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailable",
    "ContextOverflow",
    "Engine",
    "Error",
    "InputError",
    "Plan",
    "PlanError",
    "Request",
    "UnsupportedModel",
    "calibrate",
    "compile",
    "export",
    "verify",
]

# In a checkout, passes/ and backends/ lie beside this folder. An installed package has them inside.
if not (Path(__file__).parent / "passes").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# torch takes seconds to import, which `attnrewrite --help` should not wait for.
_LAZY = {
    "Engine": "engine.engine",
    "Plan": "plan.plan",
    "Request": "engine.requests",
    "calibrate": "calibration",
    "compile": "compiler",
    "export": "exporting",
    "verify": "verification.checks",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'attnrewrite' has no attribute {name!r}")
    return getattr(import_module(f"attnrewrite.{_LAZY[name]}"), name)
