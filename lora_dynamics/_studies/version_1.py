"""What can be kept of a sweep that was begun in format version 1."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._entries.renewal import NewAdapter
from .._experiment.experiment import Experiment
from .._experiment.paths import put
from .._experiment.rounding import as_typed
from .._state.draw import Draw
from .._status import Status
from .plan import Plan

_SINCE_THE_SWITCH = {
    *("forgetting", "transfer", "log_forgetting", "log_transfer", "forgetting_matrix")
}


class Version1:
    """Each reason that it gives completes "The sweep cannot be resumed: "."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def obstacle(self, stored: Any, chunks: Iterable[np.ndarray]) -> str | None:
        """Why no sweep at all could go on from this configuration and these chunks."""
        if "{ lambda " in json.dumps(
            stored
        ):  # Such code was stored as a printed jaxpr.
            return (
                "it was made with a function or an activation of your own, of which "
                "format version 1 kept too little to show that it is the same"
            )
        if any(map(_computed_in_float32, chunks)):
            return (
                "it was computed in float32, in which format version 1 drew other starts "
                "from the same seeds"
            )
        return None

    def translated(self, stored: Any, ours: Any) -> Any:
        """The configuration as it would be written now."""
        fields = stored["dict"] | {"precision": "float64"}
        then, now = fields["tolerances"], ours["dict"]["tolerances"]
        # The default has grown, and only the points that ran out of steps can tell.
        if then and now and then[-1] <= now[-1]:
            fields["tolerances"] = [*then[:-1], now[-1]]
        return {"dict": fields}

    def correction(self) -> str | None:
        """Why this sweep's numbers are no longer those that were written."""
        for experiment in self._experiments():
            if corrected := self._corrected_in(experiment):
                return (
                    f"it is in format version 1, and {corrected} has been corrected "
                    "since, so old and new chunks must not be mixed"
                )
        return None

    def upgraded(self, rows: np.ndarray) -> np.ndarray | None:
        """A chunk as it would be written now; None if it must be computed again."""
        rows = np.pad(rows, [(0, 0), (0, self._plan.columns.width - rows.shape[1])])
        parts = self._plan.columns.split(rows)
        if (parts["status"] == Status.TOO_MANY_STEPS).any():
            return None
        parts["elapsed"][...] = as_typed(jnp.asarray(parts["elapsed"]))
        return rows

    def _experiments(self) -> Iterator[Experiment]:
        """At each corner of the grid, as far as a correction can depend on it."""
        grid = self._plan.grid
        names = [name for name in grid.real if np.ndim(grid.axes[name]) == 1]
        # What is corrected needs a duration of 0, and other numbers that are not 0.
        corner = {
            name: values.min() if "duration" in name else values[abs(values).argmax()]
            for name in names
            for values in [grid.axes[name]]
        }
        for variant in self._plan.variants:
            yield put(variant, corner).experiment(self._plan.start)

    def _corrected_in(self, experiment: Experiment) -> str | None:
        tasks = {stage.task for stage in experiment.stages}
        if (
            len(tasks) == 1
            and tasks != {0}
            and _SINCE_THE_SWITCH & set(self._plan.keep)
        ):
            return (
                "the forgetting and transfer of a student that starts on a later task"
            )
        # While D or A is zero, beta changes nothing that a sweep keeps.
        blank = isinstance(experiment.start, Draw) and experiment.start.D is None
        for stage in experiment.stages:
            changes = stage.on_entry or (stage.beta is not None and not blank)
            if stage.duration == 0 and changes:
                return "the state that is shown at a stage of no length"
            blank = blank and not (stage.on_entry or stage.eta_A or stage.eta_D)
            if not self._plan.runs and any(map(_draws_overlaps, stage.on_entry)):
                return "the theory of a NewAdapter with a std and no overlap"
        return None


def _draws_overlaps(entry: Any) -> bool:
    return isinstance(entry, NewAdapter) and entry.overlap is None and bool(entry.std)


def _computed_in_float32(rows: np.ndarray) -> bool:
    """Nothing recorded it, and a worker thread may have had another precision anyway."""
    mantissas, _ = np.frexp(rows[np.isfinite(rows)])

    def fit(bits: int) -> bool:
        return not np.any(mantissas * 2**bits % 1)

    return fit(24) and not fit(16)  # Round numbers fit in any precision.
