"""A sweep's points in chunks, each of which is computed once and may be stored."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from .. import _checks as checks
from .._experiment.experiment import Experiment, Model
from .._experiment.times import count_times
from .._solution.solve import MAX_STEPS
from .._state.draw import count_rows
from .._storage.sweep_folder import SweepFolder
from .columns import Columns
from .grid import Grid
from .points import Values
from .workers import across_machines, on_cpu, wait_for_all_machines


def default_chunk_size(
    grid: Grid,
    experiments: list[Experiment],
    times: Array | None,
    slopes: int,
    runs: int | None,
) -> int:
    if runs:
        return 1
    if on_cpu():
        return max(1, min(16, grid.size // 16))
    # As many lanes as fit in the memory limit, by a rough count of the largest arrays.
    rows = max(count_rows(each.start) for each in experiments)
    states = 8 * count_times(times, experiments[0]) * (1 + slopes)
    tape = MAX_STEPS // 4 if slopes else 0
    return max(1, min(4096, checks.MAX_BYTES // (8 * rows**2 * (states + tape + rows))))


def fill(
    grid: Grid,
    variants: list[Model],
    order: list[str],
    compute: Callable[[Model, Values, int], Values],
    columns: Columns,
    size: int,
    folder: SweepFolder | None,
    progress: bool,
) -> np.ndarray:
    """A row for each point, with a dimension for each axis."""
    per_variant = grid.size // len(variants)
    chunks = math.ceil(per_variant / size)

    def place(chunk: int) -> tuple[int, np.ndarray]:
        variant, part = divmod(chunk, chunks)
        return variant, np.arange(part * size, min((part + 1) * size, per_variant))

    def work(chunk: int) -> np.ndarray:
        variant, flat = place(chunk)
        rows = folder.read(chunk) if folder else None
        if rows is None:
            rows = columns.pack(
                compute(variants[variant], grid.at(order, flat), len(flat))
            )
            if folder:
                folder.write(chunk, rows)
        return np.pad(rows, [(0, size - len(rows)), (0, 0)])

    if folder:
        wait_for_all_machines("folder checked")
    table = np.empty((len(variants), per_variant, columns.width))
    finished = across_machines(work, len(variants) * chunks, (size, columns.width))
    quiet = not progress or jax.process_index() > 0
    with tqdm(total=grid.size, unit="point", delay=1, disable=quiet) as bar:
        for chunk, rows in enumerate(finished):
            variant, flat = place(chunk)
            table[variant, flat] = rows[: len(flat)]
            bar.update(len(flat))
    names = grid.static + order
    table = table.reshape(*(len(grid.axes[name]) for name in names), columns.width)
    return table.transpose(*map(names.index, grid.axes), len(names))
