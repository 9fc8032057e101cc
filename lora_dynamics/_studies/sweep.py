"""A grid of solves or simulations, as one labelled dataset."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray

from .. import _checks as checks
from .._experiment.experiment import Experiment, Model
from .._experiment.lora import LoRAParams
from .._experiment.paths import differentiable
from .._experiment.times import checked_times, count_times
from .._simulation.request import MAX_RUNS
from .._solution.solve import MAX_STEPS, checked_accuracy, require_room
from .._state.order_parameters import OrderParameters
from .._status import Status
from .._storage.encoding import describe, encode
from .._storage.files import stamp
from .._storage.sweep_folder import SweepFolder
from . import points
from .chunks import default_chunk_size, fill
from .columns import DIMENSIONS, Columns
from .grid import Grid
from .sharing import plan_sharing
from .workers import on_cpu


def sweep(
    model: Model,
    axes: Mapping[str, Any],
    *,
    times: Any = None,
    keep: Sequence[str] = ("error", "forgetting", "transfer"),
    gradient: Sequence[str] = (),
    runs: int | None = None,
    engine: str | None = None,
    start: OrderParameters | None = None,
    rtol: Any = None,
    atol: Any = None,
    max_steps: int = MAX_STEPS,
    out: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> xarray.Dataset:
    """Solve or simulate `model` at every combination of the values on `axes`.

    The work is spread over all cores or local GPUs, and under `jax.distributed` over
    all processes. A point that fails gets NaN and a `status`, and is counted in a warning.

    Args:
        model: `LoRAParams` or an `Experiment`.
        axes: The values of each parameter, by name: `{"beta": [0.5, 1, 2]}`. In an
            `Experiment` a name is a path, such as `"stages[1].beta"` or `"start.seed"`.
        times: Where to save, as in `solve`.
        keep: The attributes of each solution to keep.
        gradient: Parameters in which to differentiate all that is kept. The variables
            are named like `dforgetting_dbeta`.
        runs, engine: Simulate this many runs at each point, in place of solving.
        start, rtol, atol, max_steps: As in `solve`.
        out: A folder for the finished chunks and `result.nc`. The same call resumes.
        chunk_size: The points in one unit of work; on a GPU, in one batch.
        progress: Show a bar on stderr.

    Returns:
        A dataset with a dimension for each axis, and then `run`, `tau` and `task`.
    """
    checks.require_type("model", model, Experiment, LoRAParams)
    grid = Grid(model, axes, "axes")
    keep = [checks.choice("keep", x, DIMENSIONS) for x in checks.names("keep", keep)]
    gradient = list(differentiable(model, gradient, "gradient"))
    _require_compatible(grid, keep, gradient, runs, engine)
    runs = None if runs is None else checks.integer("runs", runs, 1, MAX_RUNS)
    out = None if out is None else checks.output_path("out", out)
    accuracy = checked_accuracy(rtol, atol, max_steps)

    variants = grid.variants()
    experiments = [variant.experiment(start) for variant in variants]
    times = checked_times(times, experiments[0])
    columns = Columns(
        keep, gradient, experiments, count_times(times, experiments[0]), runs
    )
    checks.require_memory(
        grid.size * columns.width,
        f"Keeping {', '.join(keep)} at {grid.size} points"
        + (f" and runs={runs}" if runs else ""),
        "Pass fewer times, keep less, or split the axes.",
    )
    shared, early = plan_sharing(grid, variants, gradient, start, times)
    if chunk_size is None:
        chunk_size = default_chunk_size(grid, experiments, times, len(gradient), runs)
    chunk_size = checks.integer("chunk_size", chunk_size, 1, 2**16)

    configuration = {
        "model": model,
        "axes": grid.axes,
        "times": times,
        "keep": keep,
        "gradient": gradient,
        "start": start,
        "simulation": runs and {"runs": runs, "engine": engine},
        "tolerances": None if runs else [accuracy.rtol, accuracy.atol, max_steps],
    }
    folder = None if out is None else SweepFolder(out, configuration, chunk_size)
    size = min(folder.chunk_size if folder else chunk_size, grid.size // len(variants))
    if runs:
        options = {"runs": runs, "engine": engine, "times": times, "start": start}
        compute = partial(points.simulated, keep=keep, **options)
    else:
        for experiment in experiments:
            require_room(experiment, times)
        lanes = 1 if on_cpu() else size
        compute = points.Solver(
            start, times, accuracy, keep, gradient, shared, early, lanes
        )

    # Points that share their first stages come together.
    order = early + [name for name in grid.real if name not in early]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\d+ of \d+ runs failed")  # Counted below.
        rows = fill(grid, variants, order, compute, columns, size, folder, progress)
    dataset = columns.dataset(rows, grid.axes)
    description = json.dumps(encode(configuration, np.ndarray.tolist, describe))
    dataset.attrs = stamp() | {"configuration": description}
    if folder and jax.process_index() == 0:
        folder.finish(dataset)
    _warn_of_failures(dataset.status.values, "runs" if runs else "points")
    return dataset


def _require_compatible(
    grid: Grid,
    keep: list[str],
    gradient: list[str],
    runs: int | None,
    engine: str | None,
) -> None:
    if gradient and runs is not None:
        raise ValueError(f"gradient needs the theory, but runs={runs} simulates.")
    if engine is not None and runs is None:
        raise ValueError(f"engine={engine!r} needs runs as well, to simulate.")
    if both := set(keep) & set(grid.axes):
        raise ValueError(f"keep must not name an axis, got {both.pop()!r}.")


def _warn_of_failures(status: np.ndarray, unit: str) -> None:
    if failed := np.count_nonzero(status):
        causes = " ".join(Status(code).message for code in np.unique(status) if code)
        message = f"{failed} of {status.size} {unit} failed, and are NaN. {causes}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
