"""Refusing what the diffusion cannot do."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from .. import _checks as checks
from .._experiment.audit import audit
from .._experiment.experiment import Experiment
from .._experiment.times import count_times, counted
from .._interrupt import stoppable
from .._results.simulation import Simulation
from .._sgd.request import checked_dimension, count_rows
from .intervals import MAX_INTERVALS
from .runs import Runs, diffuse


def checked_diffusion(
    experiment: Experiment,
    times: Array | None,
    N: Any,
    seed: Array,
    dtau: Any,
    runs: int,
    independent: bool,
) -> Callable[[], Simulation]:
    """What makes the runs."""
    audit(experiment, "diffusion")
    N = checked_dimension(experiment, N)
    if dtau is not None:
        dtau = checks.real("dtau", dtau, checks.POSITIVE)
        for index, stage in enumerate(experiment.stages):
            least = stage.duration / MAX_INTERVALS
            if not checks.is_traced((dtau, least)) and dtau < least:
                raise ValueError(
                    f"dtau must be at least {least:.3g}, which cuts stage {index} into "
                    f"{MAX_INTERVALS:,} steps; got {dtau:.3g}."
                )
    K, rows, count = (
        experiment.start.K,
        count_rows(experiment),
        count_times(times, experiment),
    )
    saved, integrals = 6 * (count + len(experiment.stages)), min(K**2, 2**22 // rows**2)
    checks.require_memory(
        runs * rows**2 * (saved + integrals + 100),
        f"Simulating runs={runs} with K={K} at {count} times",
        "Pass fewer runs or times.",
    )

    def run() -> Simulation:
        with stoppable() as stop:
            how = N, seed, dtau, Runs(runs, independent), stop.flags
            return diffuse(experiment, counted(times, experiment), *how)

    return run
