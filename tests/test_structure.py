"""Which part of the package may know of which."""

import ast
from collections import Counter

import networkx
import pytest

from tests.sources import PACKAGE, imported, parsed

ORDER = """
    errors
    support
    hf  expr
    ir  markup
    capture
    patterns
    analysis
    plan
    passes  backends
    plan.plan
    plan.planner
    cache
    runtime
    vision
    generation  report
    training
    model

    compiler
    calibration  verification  exporting  bench  dynamo  engine
    search  serve  chat
    __init__
    cli
    __main__
"""
"""Every part of `attnrewrite`. Each may import from the lines above its own, and from no other."""

LEVELS = {name: level for level, line in enumerate(ORDER.splitlines()) for name in line.split()}


def part_of(path):
    """Of a file, or of a dotted name. A name such as `attnrewrite.compile` comes from `__init__`."""
    names = path.removesuffix(".py").replace("/", ".").removeprefix("attnrewrite").strip(".").split(".")
    return next((part for part in (".".join(names[:2]), names[0]) if part in LEVELS), "__init__")


def imports_between_parts():
    """The importing part, the imported one, and where."""
    for path, tree in parsed(*PACKAGE).items():
        for line, name in imported(tree):
            package = name.partition(".")[0]
            assert package not in ("passes", "backends"), f"{path}:{line}: it is installed as attnrewrite.{package}"
            if package == "attnrewrite" and part_of(name) != part_of(path):
                yield part_of(path), part_of(name), f"{path}:{line} imports {name}"


def test_the_order_names_every_part():
    assert set(map(part_of, parsed(*PACKAGE))) == set(LEVELS)
    assert [path for path in parsed(*PACKAGE) if part_of(path) == "__init__"] == ["attnrewrite/__init__.py"]


def test_imports_follow_the_order():
    wrong = [where for user, used, where in imports_between_parts() if LEVELS[used] >= LEVELS[user]]
    assert not wrong, "\n".join(wrong)


def test_a_class_name_is_used_once():
    classes = (node for tree in parsed(*PACKAGE).values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(x.name.lstrip("_") for x in classes).items() if count > 1] == []


def test_no_two_packages_import_each_other():
    """The order says nothing of the packages inside a part, such as the backends."""
    packages = {path.rpartition("/")[0] for path in parsed(*PACKAGE)} - {"attnrewrite"}
    names = {"attnrewrite." + folder.removeprefix("attnrewrite/").replace("/", "."): folder for folder in packages}
    graph = networkx.DiGraph((user, used) for user, used, _ in imports_between_parts())
    for path, tree in parsed(*PACKAGE).items():
        user = path.rpartition("/")[0]
        for _, name in imported(tree):
            used = max((folder for known, folder in names.items() if f"{name}.".startswith(f"{known}.")), default=user)
            if user.count("/") and used.count("/") and used != user:
                graph.add_edge(user, used)
    assert not next(networkx.simple_cycles(graph), None)


@pytest.mark.parametrize(
    ("names", "folders", "owners", "instead"),
    [
        (
            {"_planned", "_runner", "_watch"},
            (*PACKAGE, "tests", "benchmarks", "examples"),
            ("attnrewrite/model.py",),
            "attnrewrite.model.parts_of(fast)",
        ),
        (
            {"_layout", "_state"},
            PACKAGE,
            # The generator is the compiled model's base class, and inspect reads a report's layout.
            (
                "attnrewrite/cache/",
                "attnrewrite/runtime/",
                "attnrewrite/generation/generator.py",
                "attnrewrite/cli/inspect.py",
            ),
            "parts_of(fast).layout, or the cache's public methods",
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
