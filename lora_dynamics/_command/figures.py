"""The `figures` command: list the papers' figures, or make them."""

from collections.abc import Sequence
from pathlib import Path

from .. import _checks as checks
from .._figures.recipe import make
from .._figures.table import FIGURES


def run(names: Sequence[str], out: Path, listing: bool, quick: bool) -> int:
    chosen = [checks.choice("A figure's name", name, FIGURES) for name in names]
    for name in chosen or FIGURES:
        recipe = FIGURES[name]
        if listing:
            print(f"{name:<22}{recipe.source:<20}{recipe.summary}")
        else:
            print(make(recipe, out / name, quick), flush=True)
    return 0
