"""The least forgetting that each level of transfer allows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray

from .. import _checks as checks
from .._experiment.experiment import Experiment, Model
from .._experiment.lora import LoRAParams
from .._experiment.paths import get, put
from .._solution.result import ERROR_FLOOR
from .._solution.solve import solve
from .._status import Status
from .grid import Grid
from .objectives import least_forgetting
from .tune import require_solved, tune

_SOLVE_OPTIONS = ("times", "start", "rtol", "atol", "max_steps")
_MOST_TARGETS = 2**16


def front(
    model: Model,
    names: Sequence[str],
    targets: Any = 6,
    *,
    steps: int = 30,
    **tune_options: Any,
) -> xarray.Dataset:
    """Trace the forgetting-transfer front, by tuning `names` for each target error on B.

    Each tuning starts where that of the next stricter target ended. It finds a local
    optimum, so the true front lies on or below the one returned.

    Args:
        model, names, steps, **tune_options: As in `tune`.
        targets: The errors on task B, or how many to spread geometrically between the
            model's own final error and its error at the switch.

    Returns:
        Along `target_error`: the final `forgetting`, `transfer` and `error`, averaged if
        `over` is given; whether the target was `reached`; and each tuned parameter.
    """
    checks.require_type("model", model, Experiment, LoRAParams)
    checks.integer("The model's number of tasks", model.experiment().start.tasks, 2)
    options = {
        name: tune_options[name] for name in _SOLVE_OPTIONS if name in tune_options
    }
    over = tune_options.get("over")
    grid = Grid(model, {} if over is None else over, "over")

    def finals(model: Model) -> dict[str, np.ndarray]:
        solutions = [
            solve(put(model, x), **options) for x in grid.points(list(grid.axes))
        ]
        require_solved(Status(max(int(each.status) for each in solutions)))
        return {
            name: np.array([getattr(solution, name)[-1] for solution in solutions])
            for name in ("forgetting", "transfer", "error")
        }

    if not checks.is_list(targets):
        count = checks.integer("targets", targets, 1, _MOST_TARGETS)
        own = finals(model)
        last, switch = own["error"][:, 1], own["error"][:, 1] + own["transfer"]
        ends = np.maximum([1.01 * last.max(), switch.max()], ERROR_FLOOR)
        targets = np.geomspace(ends[0], ends[1], count, endpoint=False)
    targets = np.unique(checks.real("targets", targets, checks.POSITIVE, shape=None))
    checks.integer("The number of targets", len(targets), 1, _MOST_TARGETS)

    rows = []
    for target in targets:
        tuning = tune(
            model, names, least_forgetting(target), steps=steps, **tune_options
        )
        model, final = tuning.params, finals(tuning.params)
        row = xarray.Dataset({"reached": (final["error"][:, 1] <= target).all()})
        for name, values in final.items():
            row[name] = ("task",) * (name == "error"), values.mean(axis=0)
        for name in tuning.path:
            value = np.asarray(get(model, name))
            row[name] = (
                [f"{name}_{axis}" for axis in ("row", "column")[: value.ndim]],
                value,
            )
        rows.append(row)
    return xarray.concat(rows, "target_error").assign_coords(target_error=targets)
