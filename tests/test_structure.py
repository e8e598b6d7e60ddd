"""Which part of the package may know of which."""

import ast

import pytest

from tests.sources import PACKAGE, parsed


@pytest.mark.parametrize(
    ("names", "folders", "owners", "instead"),
    [
        (
            {"_planned", "_runner", "_watch"},
            (*PACKAGE, "tests", "benchmarks", "examples"),
            ("attnrewrite/model.py",),
            "attnrewrite.model.engine_of(fast)",
        ),
        (
            {"_layout", "_state"},
            PACKAGE,
            ("attnrewrite/runtime/", "attnrewrite/hf/generation.py", "attnrewrite/cli/inspect.py"),
            "engine_of(fast).layout, or the cache's public methods",
        ),
    ],
    ids=["compiled model", "cache"],
)
def test_private_parts_stay_with_their_owner(names, folders, owners, instead):
    uses = [
        f"{path}:{node.lineno} .{node.attr}"
        for path, tree in parsed(*folders).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in names and ast.unparse(node.value) != "self"
        if not path.startswith(owners)
    ]
    assert not uses, f"use {instead} in place of {uses}"
