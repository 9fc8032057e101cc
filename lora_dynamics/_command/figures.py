"""The `figures` command: list the papers' figures, or make them."""

from collections.abc import Sequence

from .. import _checks as checks
from .._figures.recipe import make, require_writable
from .._figures.table import FIGURES


def run(names: Sequence[str], out: str, listing: bool, quick: bool) -> int:
    chosen = [checks.choice("A figure's name", name, FIGURES) for name in names]
    recipes = {name: FIGURES[name] for name in chosen or FIGURES}
    if listing:
        for name, recipe in recipes.items():
            print(f"{name:<22}{recipe.source:<20}{recipe.summary}")
        return 0
    folder = checks.output_folder("out", out)
    for name in recipes:
        require_writable(folder / name)
    for name, recipe in recipes.items():
        print(make(recipe, folder / name, quick), flush=True)
    return 0
