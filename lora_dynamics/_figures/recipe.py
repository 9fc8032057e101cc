"""What a figure is, and how one is made and stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import xarray
from matplotlib.figure import Figure

import lora_dynamics as ld

from .. import _checks as checks
from .._interrupt import stoppable
from .._storage.files import write_picture
from .._storage.netcdf import write_dataset

Data = dict[str, Any]
"""All that a figure shows: datasets, solutions and simulations, by name."""


class Recipe(NamedTuple):
    source: str
    """Where the figure is published."""
    summary: str
    compute: Callable[[bool], Data]
    """Its argument is `quick`: take as little time, and as few shapes, as possible."""
    draw: Callable[[Data], Figure]


def require_writable(folder: Path) -> None:
    """Refuse a `folder` for which `make` would fail after the work."""
    checks.output_folder("out", folder)
    for file in _picture(folder), *folder.glob("*.nc"), *folder.glob("*.npz"):
        checks.output_file("out", file)


def make(recipe: Recipe, folder: Path, quick: bool) -> Path:
    """Write the data into `folder`, and draw the picture beside it from those files."""
    with stoppable() as stop:
        computed = recipe.compute(quick)
    stop.check()  # An interrupted tuning returns, but makes no figure.
    data = {name: _stored(item, folder, name) for name, item in computed.items()}
    figure, picture = recipe.draw(data), _picture(folder)
    note = " (quick mode: not the published settings)" if quick else ""
    figure.suptitle(f"{recipe.source}: {recipe.summary}{note}")
    write_picture(picture, figure, dpi=80 if quick else 130)
    plt.close(figure)
    return picture


def _picture(folder: Path) -> Path:
    return folder.with_suffix(".png")


def _stored(item: Any, folder: Path, name: str) -> Any:
    """Write `item`, and read it back."""
    if isinstance(item, xarray.Dataset):
        write_dataset(path := folder / f"{name}.nc", item)
        return xarray.load_dataset(path, engine="scipy")
    ld.save(path := folder / f"{name}.npz", item)
    return ld.load(path)


def panels(rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, in panels of one size."""
    size = (max(4.6 * columns, 6), 3.2 * rows + 0.3)
    return plt.subplots(rows, columns, figsize=size, layout="constrained", **options)


def theory_and_sgd(model: Any, runs: int, **options: Any) -> Data:
    """The ODE, and runs of SGD from the same start."""
    return {
        "theory": ld.solve(model, **options),
        "sgd": ld.simulate(model, runs=runs, **options),
    }
