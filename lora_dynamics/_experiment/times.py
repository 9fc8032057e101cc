"""Save times, and where each falls among the stages."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .. import _checks as checks
from .experiment import Experiment

POINTS_PER_STAGE = 100


class Clock(NamedTuple):
    """Each save time as a stage, and a fraction of that stage."""

    tau: Float[Array, " time"]
    stage: Int[Array, " time"]
    fraction: Float[Array, " time"]
    valid: Bool[Array, ""]

    def fractions_in(self, stage: Array) -> Float[Array, " time"]:
        """The fractions, with earlier and later times moved to this stage's ends."""
        outside = (self.stage > stage).astype(self.fraction.dtype)
        return jnp.where(self.stage == stage, self.fraction, outside)


def checked_times(times: Any, experiment: Experiment) -> Array | None:
    if times is None:
        return None
    tau = checks.real("times", times, checks.NON_NEGATIVE, shape=None)
    if tau.ndim != 1 or tau.size == 0:
        raise ValueError(f"times must be a non-empty list, got shape {tau.shape}.")
    durations = [stage.duration for stage in experiment.stages]
    if not checks.is_traced(tau):
        if (back := np.flatnonzero(np.diff(tau) < 0)).size:
            raise ValueError(
                f"times must not decrease, got {tau[back[0]]} before {tau[back[0] + 1]}."
            )
        if not checks.is_traced(durations) and _nudged(tau[-1]) > sum(durations):
            raise ValueError(
                f"times must be from 0 to the total duration, {sum(durations)}, "
                f"got {tau[-1]}."
            )
    return tau


def count_times(times: Array | None, experiment: Experiment) -> int:
    return (
        1 + POINTS_PER_STAGE * len(experiment.stages) if times is None else len(times)
    )


def clock_of(times: Array | None, experiment: Experiment) -> Clock:
    """A time at a switch belongs to the stage that ends there."""
    durations = jnp.stack([stage.duration for stage in experiment.stages])
    ends = jnp.cumsum(durations)
    starts = jnp.concatenate([jnp.zeros(1), ends[:-1]])
    if times is None:
        points = np.arange(count_times(None, experiment))
        stage = np.maximum(points - 1, 0) // POINTS_PER_STAGE
        elapsed = jnp.asarray(points - stage * POINTS_PER_STAGE, float)
        fraction = elapsed / POINTS_PER_STAGE
        tau = starts[stage] + durations[stage] * fraction
        return Clock(tau, jnp.asarray(stage), fraction, jnp.array(True))

    valid = jnp.all(jnp.diff(times) >= 0) & (_nudged(times[-1]) <= ends[-1])
    stage = jnp.sum(_nudged(times)[:, None] > ends[None, :-1], axis=1)
    stage = jnp.where(valid, stage, 0)  # Even bad times must reach the solver in order.
    length = jnp.where(durations[stage] > 0, durations[stage], 1)
    fraction = jnp.where(valid, (times - starts[stage]) / length, 0)
    # Only rounding is clipped, and the derivative must not see it.
    exact = jax.lax.stop_gradient(fraction)
    return Clock(times, stage, jnp.clip(exact, 0, 1) + (fraction - exact), valid)


def _nudged(tau: Any) -> Any:
    """A little earlier, so that a time that rounding put past an end counts as on it."""
    return tau * (1 - 16 * float(np.finfo(tau.dtype).eps))
