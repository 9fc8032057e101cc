"""Adaptive integration of one ODE, by whichever back end can run."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import plain, private
from .fast import taped
from .problem import Accuracy, Outcome, Problem, System
from .stepping import as_float


def integrate(
    system: System,
    problem: Problem,
    accuracy: Accuracy,
    varied: Array,
    knots: Float[Array, " edge"] | None = None,
) -> Outcome:
    """Solve `problem`. If that fails, the saved states are finite and meaningless.

    Its times must be in order. Where `varied` is 0, no derivative depends on this
    solve. The field may jump at `knots`, which stand still.
    """
    solve = (taped if private.usable() else plain).solver(system)
    inputs = jax.tree.map(as_float, (problem, accuracy, varied, knots))
    saved, status, steps = solve(inputs)
    return Outcome(saved, status.astype(int), steps.astype(int))


@jax.custom_jvp
def varies(tree: Any) -> Array:
    """1 if a derivative is being taken with respect to any of `tree`, and otherwise 0."""
    return jnp.zeros(())


varies.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))
