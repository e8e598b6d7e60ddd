"""Runs the Python files of --rules and --passes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.passes.base import Pass, Section
from attnrewrite.passes.pipeline import checked_passes
from attnrewrite.patterns import Rule
from attnrewrite.support.files import read_text


def run_user_code(rule_files: Sequence[Path], pass_files: Sequence[Path]) -> tuple[list[Rule], list[Pass]]:
    """A file that is named twice runs once, since a section can be defined only once."""
    modules: dict[Path, dict[str, Any]] = {}

    def names_in(path: Path, content: str) -> dict[str, Any]:
        if path.absolute() not in modules:
            modules[path.absolute()] = _run(path, content)
        return modules[path.absolute()]

    rules = [rule for path in rule_files for rule in _rules_in(path, names_in(path, "rules"))]
    return rules, [each for path in pass_files for each in _passes_in(path, names_in(path, "passes"))]


def _rules_in(path: Path, names: dict[str, Any]) -> list[Rule]:
    if not (found := [value for value in names.values() if isinstance(value, Rule)]):
        raise InputError(f"{path} defines no rule. Decorate a function with attnrewrite.patterns.rule.")
    return found


def _passes_in(path: Path, names: dict[str, Any]) -> list[Pass]:
    sections = (value for value in names.values() if isinstance(value, type) and issubclass(value, Section))
    if "passes" not in names and all(section.__module__.startswith("attnrewrite.") for section in sections):
        raise InputError(
            f"{path} defines no `passes` and no Section. End it with a line such as passes = [MaskMod(function)]."
        )
    return checked_passes(names.get("passes", []))


def _run(path: Path, content: str) -> dict[str, Any]:
    """The names that a Python file defines."""
    # Python reads its source only as UTF-8, and would report null bytes.
    module = ModuleType(f"attnrewrite_{content}_{len(sys.modules)}")
    module.__file__, source = str(path), read_text(path, f"the {content} file")
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"cannot run the {content} file {path}: {type(error).__name__}: {error}") from None
    return vars(module)
