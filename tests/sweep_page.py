"""Writes docs/families.md from the outcomes of `tests/sweep.py`."""

import re
from dataclasses import dataclass

import torch
import transformers

from tests.helpers import ROOT

PATH = ROOT / "docs" / "families.md"


@dataclass
class Outcome:
    status: str
    """right, refused or unbuilt. One in capitals is a failure."""
    detail: str = ""
    error: float = 0.0
    positions: str = ""
    window: str = ""
    gradient: float | str = ""
    """Its error, or why training is refused."""


PAGE = """\
# Families

A *family* is the `model_type` in a model's `config.json`. This page has a row for each one in transformers' lists of
[causal](#causal-language-models) and [vision-language](#vision-language-models) models. A family is *right* if it
matches its original within 2e-3, and *refused* if attnrewrite raises an error with the reason. It is *unbuilt* if
transformers itself cannot build it.

| list | families | right | refused | unbuilt |
|---|---|---|---|---|
{counts}

`make families` wrote this page, on a CPU with torch {torch} and transformers {transformers}. Each family ran as a tiny
float32 model with random weights, through [these checks](contributing/testing.md#families). It has each kind of layer
that the default config has, and those that we know published checkpoints to add. A tower from timm has a stand-in.
*Gradient* is the error in [training mode](usage.md#training), which must be under 1e-4.

## Causal language models

*Positions* says which kind of positions [a window](plans.md#window) has in that family.

| family | outcome | what was found, or the reason | error | positions | gradient |
|---|---|---|---|---|---|
{causal}

## Vision-language models

| family | outcome | what was found, or the reason | error | gradient |
|---|---|---|---|---|
{vision}
"""


def _row(family, outcome, kind):
    gradient = outcome.gradient
    gradient = f"{gradient:.0e}" if isinstance(gradient, float) else gradient and f"refused: {gradient}"
    error = f"{outcome.error:.0e}" if outcome.status == "right" else ""
    cells = [family, outcome.status, outcome.detail, error, *[outcome.positions] * (kind == "causal"), gradient]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def listed():
    """The page's rows, by names such as `causal:llama`. Each has the outcome and the cell for the gradient."""
    tables = zip(("causal", "vision"), PATH.read_text().split("\n## ")[1:], strict=True)
    row = re.compile(r"^\| (\S+) \| (right|refused|unbuilt) .*\| (.*) \|$", re.MULTILINE)
    return {f"{kind}:{family}": cells for kind, table in tables for family, *cells in row.findall(table)}


def worse_than_listed(outcomes):
    """The families that the page lists as right, or as training, and that no longer are or do."""

    def rank(status, trains):
        return (status == "right") + trains

    before = {name: rank(status, gradient[:1].isdigit()) for name, (status, gradient) in listed().items()}
    return [name for name, x in outcomes.items() if rank(x.status, isinstance(x.gradient, float)) < before.get(name, 0)]


def write_page(outcomes):
    rows = {kind: "\n".join(_row(*pair, kind) for pair in own.items()) for kind, own in outcomes.items()}
    counts = []
    for kind, title in (("causal", "Causal"), ("vision", "Vision-language")):
        statuses = [outcome.status for outcome in outcomes[kind].values()]
        numbers = len(statuses), *map(statuses.count, ("right", "refused", "unbuilt"))
        counts.append(f"| {title} | {' | '.join(map(str, numbers))} |")
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    PATH.write_text(PAGE.format(counts="\n".join(counts), **versions, **rows))
