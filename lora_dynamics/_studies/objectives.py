"""Ready objectives for `tune`. Each is a function of a solution, to be made small."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .. import _checks as checks
from .._results.result import ERROR_FLOOR
from .._results.solution import Solution

Objective = Callable[[Solution], Any]

MISSED = 1000.0
"""What `least_forgetting` adds when the target is missed: more than any forgetting."""


def least_forgetting(target_error: float, *, penalty: float = 1.0) -> Objective:
    """The final forgetting, provided that task B's final error is at most `target_error`.

    Above the target it adds `penalty` × log(ε_B / target), which leads back, and 1000,
    so that any point that meets the target beats any that does not.
    """
    target = _number("target_error", target_error, checks.POSITIVE)
    weight = _number("penalty", penalty, checks.POSITIVE)

    def objective(solution: Solution) -> Array:
        excess = jnp.log(jnp.maximum(solution.error[-1, 1], ERROR_FLOOR) / target)
        return solution.forgetting[-1] + jnp.where(
            excess > 0, MISSED + weight * excess, 0
        )

    return _needing_two_tasks(objective)


def trade_off(weight: float = 0.5) -> Objective:
    """`weight` × final forgetting − (1 − `weight`) × final transfer."""
    w = _number("weight", weight, checks.PROBABILITY)
    return _needing_two_tasks(lambda s: w * s.forgetting[-1] - (1 - w) * s.transfer[-1])


def _number(name: str, value: Any, domain: checks.Domain) -> Any:
    """A Python float, which takes the precision in which the objective is used."""
    checked = checks.real(name, value, domain)
    return checked if checks.is_traced(value) else float(value)


def _needing_two_tasks(objective: Objective) -> Objective:
    def checked(solution: Solution) -> Array:
        checks.integer("The number of tasks for this objective", solution.tasks, 2)
        return objective(solution)

    return checked
