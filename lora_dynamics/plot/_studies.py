"""Pictures of sweeps, fronts and tunings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from .. import _checks as checks
from .._studies.objectives import MISSED
from .._studies.tune import Tuning
from . import _style as style

_REPEATS = ("seed", "run", "start.seed")


def against(
    grid: xarray.Dataset,
    axis: str = "similarity",
    variables: str | Sequence[str] = ("forgetting", "transfer"),
    *,
    tau: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Forgetting and transfer, or other `variables`, against one `axis` of a sweep.

    It shows the last time, or those nearest to `tau`, a number or a list. Seeds and runs
    become a mean and a band of one standard deviation; any other axis, separate lines.
    """
    variables = [variables] if isinstance(variables, str) else list(variables)
    arrays = [_at(grid, variable, tau, [axis]) for variable in variables]
    ax, number = style.axes(ax), len(ax.lines) if ax else 0
    for variable, array in zip(variables, arrays, strict=True):
        repeats = [each for each in array.dims if each in _REPEATS and each != axis]
        others = [each for each in array.dims if each != axis and each not in repeats]
        for index in np.ndindex(*(array.sizes[each] for each in others)):
            curve = array.isel(dict(zip(others, index, strict=True)))
            words = [style.label(variable)] * (len(variables) > 1)
            words += [_setting(each, curve[each].item()) for each in others]
            x, mean = curve[axis].values, curve.mean(repeats).values
            colour, marker = style.colour(number), style.marker(number)
            ax.plot(
                x,
                mean,
                color=colour,
                marker=marker,
                markersize=4,
                markevery=max(1, len(x) // 15),
                label=", ".join(words),
            )
            if repeats:
                spread = curve.std(repeats).values
                ax.fill_between(
                    x,
                    mean - spread,
                    mean + spread,
                    color=colour,
                    alpha=0.2,
                    linewidth=0,
                )
            number += 1
    ax.set(xlabel=style.label(axis), ylabel=", ".join(map(style.label, variables)))
    style.legend(ax)
    return ax


def heat_map(
    grid: xarray.Dataset,
    variable: str = "forgetting",
    *,
    x: str = "similarity",
    y: str = "beta",
    tau: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One `variable` over two axes of a sweep, at the last time or that nearest `tau`.

    Seeds and runs are averaged; select any other axis first. Failed points are blank.
    """
    array = _at(grid, variable, tau, [x, y])
    array = array.mean(
        [each for each in array.dims if each in _REPEATS and each not in (x, y)]
    )
    array = array.squeeze(
        [each for each in array.dims if array.sizes[each] == 1 and each not in (x, y)]
    )
    if others := set(array.dims) - {x, y}:
        raise ValueError(
            f"A heat map shows {x} and {y} alone; choose one value of "
            f"{', '.join(sorted(map(str, others)))} with grid.sel(...)."
        )
    array, ax = array.sortby([x, y]).transpose(y, x), style.axes(ax)
    signed = array.min() < -0.1 * array.max() and array.max() > -0.1 * array.min()
    colours: dict[str, Any] = (
        {"cmap": "RdBu_r", "norm": CenteredNorm()} if signed else {"cmap": "viridis"}
    )
    mesh = ax.pcolormesh(
        array[x].values, array[y].values, array.values, shading="nearest", **colours
    )
    ax.figure.colorbar(mesh, ax=ax, label=style.label(variable))
    ax.set(xlabel=style.label(x), ylabel=style.label(y))
    return ax


def front(points: xarray.Dataset, *, ax: Axes | None = None, **line: Any) -> Axes:
    """The result of `front`: forgetting against transfer, at the targets it reached."""
    checks.require_type("points", points, xarray.Dataset)
    checks.choice("A variable of points", "reached", list(points))
    ax, met = style.axes(ax), points.isel(target_error=points.reached.values)
    number = len(ax.lines)
    look: Any = {"color": style.colour(number), "marker": style.marker(number)}
    ax.plot(met.transfer, met.forgetting, **look | line)
    ax.set(xlabel="transfer", ylabel="forgetting")
    return ax


def history(tuning: Tuning, *, ax: Axes | None = None) -> Axes:
    """The objective at each step, and the best so far.

    Crosses along the top are steps that failed, or that missed a target error.
    """
    checks.require_type("tuning", tuning, Tuning)
    ax, steps, values = style.axes(ax), np.arange(len(tuning.history)), tuning.history
    if tuning.value < MISSED / 2:
        values = np.where(values < MISSED / 2, values, np.nan)
    ax.plot(steps, values, "o", color=style.colour(0), markersize=3, label="each step")
    best = np.fmin.accumulate(values)
    ax.step(steps, best, where="post", color=style.colour(1), label="best so far")
    if (lost := steps[np.isnan(values)]).size:
        top = np.full(len(lost), 0.98)
        ax.plot(
            lost,
            top,
            "kx",
            markersize=4,
            transform=ax.get_xaxis_transform(),
            label="failed or off target",
        )
    ax.set(xlabel="step", ylabel="objective")
    style.legend(ax)
    return ax


def _at(
    grid: xarray.Dataset, variable: str, tau: Any, axes: list[str]
) -> xarray.DataArray:
    checks.require_type("grid", grid, xarray.Dataset)
    array = grid[checks.choice("variable", variable, list(grid))]
    for axis in axes:
        checks.choice("The axis", axis, array.dims)
    if "tau" not in array.dims or "tau" in axes:
        return array
    if tau is None:
        return array.isel(tau=-1)
    if "tau" not in array.coords:
        raise ValueError("tau needs times that all points share; pass times= to sweep.")
    return array.drop_duplicates("tau").sel(tau=tau, method="nearest")


def _setting(name: object, value: Any) -> str:
    if isinstance(value, str):
        return style.label(value)
    return f"{style.label(name)} = {value:.4g}"
