"""The package's source files, parsed, for the tests that read code instead of running it."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ("attnrewrite", "passes", "backends")


@cache
def parsed(*folders: str) -> dict[str, ast.Module]:
    """Each Python file under the folders, by its path from the root of the checkout."""
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    return {file.relative_to(ROOT).as_posix(): ast.parse(file.read_text()) for file in files}


def imported(tree: ast.AST) -> list[tuple[int, str]]:
    """The line and the full name of all that a file imports, inside functions and for type checking too."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(node.lineno, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"line {node.lineno}: write imports in full, from attnrewrite"
            found += [(node.lineno, f"{node.module}.{alias.name}") for alias in node.names]
    return found
